#pragma once

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/scoring.h"
#include "base/tensor.h"
#include "checkpoint/json.h"
#include "checkpoint/rope.h"

// The parts of config.json that families share. A missing, conflicting or unsupported value throws
// InvalidInput.
namespace shunter {

/// These limits are far above any published model, and low enough that no size in bytes overflows.
inline constexpr int64_t kMostLayers = 512;
inline constexpr int64_t kMostExperts = 2048;
/// Every linear layer's input width (the GEMM's K) is a multiple of this.
inline constexpr int64_t kWidthMultiple = 16;

/// `overrides` is empty, or a JSON object whose members replace those of the file.
Json read_config(const std::filesystem::path& folder, std::string_view overrides = {});
/// Returns `text_config`, where a multimodal model keeps its language model's settings, or else `config`
/// itself.
Json text_config(const Json& config);

/// Values that a family's published checkpoints leave out. Any other missing value is an error.
struct Defaults {
  RopeDefaults rope;
  std::optional<int64_t> head_dim;  // If it is unset, the default is hidden_size / num_attention_heads.
  bool kv_heads_match_heads = false;
  std::vector<std::string> layer_types{"full_attention"};  // What that list may name.
  bool ignores_head_dim = false;  // Whether `head_dim` above holds whatever the config says.
  bool reads_rope = true;         // If not, the family fills in `DecoderConfig::rope`.
};

struct AttentionConfig {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float scale = 1;          // The softmax scale of the attention scores.
  bool head_norms = false;  // Whether each query and key head has an RMS norm (QK norm).
  bool gated = false;       // Each head's rows of q_proj are followed by as many for a gate on its result.
};

/// The sizes of Gated DeltaNet's linear attention. All are 0 in a model without it.
struct GdnConfig {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
};

/// The widths of multi-head latent attention (MLA).
struct MlaConfig {
  int64_t rank = 0;        // kv_lora_rank, the width of a token's latent. It is 0 in a model without MLA.
  int64_t query_rank = 0;  // q_lora_rank, or 0 if the queries are not compressed.
  int64_t nope = 0;        // The channels of a head's query and key that RoPE leaves alone.
  int64_t rope = 0;
  int64_t value = 0;
};

/// The indexer of sparse attention. The sizes are 0 in a model without one.
struct IndexerConfig {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t top_k = 0;
  bool interleaved = false;  // Whether its RoPE turns neighbouring channels.
  // Whether the MTP layer chooses only for a step's first draft, and attends to the same for the others.
  bool drafts_share_choice = false;
};

/// The sizes of DeepSeek-V4's attention to a sliding window and to compressed entries.
struct CompressedConfig {
  int64_t window = 0;  // It is 0 in a model without it.
  int64_t query_rank = 0;
  int64_t output_groups = 0;  // The heads' results are projected in this many groups, each to `output_rank`.
  int64_t output_rank = 0;
};

struct ExpertsConfig {
  int64_t count = 0;
  int64_t top_k = 0;
  int64_t width = 0;
  bool renormalize = true;  // Whether the weights of a token's chosen experts are made to sum to 1.
  float scale = 1;          // The factor on those weights (routed_scaling_factor).
  Scoring scoring =
      Scoring::kSoftmax;  // With any other, routing is DeepSeek's, with its bias and its groups.
  int64_t groups = 1;
  int64_t kept_groups = 1;
  int64_t shared_width = 0;  // The width of the shared expert, or 0 if there is none.
  float swiglu_limit = INFINITY;
  int64_t hashed_layers = 0;  // In this many first layers, a table gives each token id's experts.
};

/// Hyper-connections, which give a token several residual streams.
struct HyperConfig {
  int64_t streams = 1;     // hc_mult. It is 1 in a model without them.
  int64_t iterations = 0;  // Of Sinkhorn's normalisation.
  float epsilon = 0;
};

/// The parts of tensor names that differ between publishers.
struct TensorNames {
  const char* embeddings = "embed_tokens";
  const char* head = "lm_head";
  const char* attention_norm = "input_layernorm";
  const char* feed_forward_norm = "post_attention_layernorm";
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
  const char* router_bias = "e_score_correction_bias";
};

struct DecoderConfig {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t layers = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  AttentionConfig attention;
  Rope rope;
  // A family fills in whichever of the fields below it has.
  MlaConfig mla;
  IndexerConfig indexer;
  GdnConfig gdn;
  CompressedConfig compressed;
  ExpertsConfig experts;
  int64_t dense_width = 0;  // The width of the dense MLPs.
  float norm_offset = 0;    // This is added to the stored weights of the norms.
  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  HyperConfig hyper;
  TensorNames names;
};

DecoderConfig read_decoder_config(const Json& config, const Defaults& defaults = {});

MlaConfig read_mla_config(const Json& config);

/// Reads only the sizes.
IndexerConfig read_indexer_config(const Json& config);

GdnConfig read_gdn_config(const Json& config);

/// Families keep the width of an expert under different keys.
ExpertsConfig read_experts_config(const Json& config, const Json& width);

/// Reads a linear layer's input width, which must be a multiple of kWidthMultiple.
int64_t read_width(const Json& width);

}  // namespace shunter
