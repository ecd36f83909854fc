#include "checkpoint/config.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <system_error>

namespace shunter {
namespace {

constexpr int64_t kLargestConfig = int64_t{16} << 20;
constexpr int64_t kMostTokens = int64_t{1} << 22;
constexpr int64_t kMostChannels = int64_t{1} << 17;
constexpr int64_t kMostHeads = 1024;

void refuse_unsupported_layers(const Json& config, const std::vector<std::string>& types) {
  for (const Json& bias : {config["attention_bias"], config["mlp_bias"]}) {
    bias.expect(!bias.boolean_or(false), "Shunter's projections have no biases");
  }
  const Json activation = config["hidden_act"];
  activation.expect(activation.string() == "silu" || activation.string() == "swish",
                    "Shunter supports only silu");
  std::string known;
  for (const std::string& type : types) known += (known.empty() ? "" : " and ") + type;
  for (const Json& type : config["layer_types"].items())
    type.expect(std::ranges::count(types, type.string()) > 0, "Shunter supports only ", known);
}

int64_t read_head_dim(const Json& config, int64_t heads, const Defaults& defaults) {
  const Json stated = config["head_dim"];
  if ((!stated || defaults.ignores_head_dim) && defaults.head_dim) return *defaults.head_dim;
  const int64_t hidden = read_width(config["hidden_size"]);
  const int64_t head_dim = stated || hidden % heads != 0 ? stated.integer(2, 1024) : hidden / heads;
  stated.expect(head_dim % 2 == 0 && heads * head_dim % kWidthMultiple == 0,
                "a head's size must be even and the heads' total a multiple of ", kWidthMultiple,
                ", and here there are ", heads, " of ", head_dim);
  return head_dim;
}

AttentionConfig read_attention(const Json& config, const Defaults& defaults) {
  const int64_t heads = config["num_attention_heads"].integer(1, kMostHeads);
  const Json stated = config["num_key_value_heads"];
  const int64_t kv_heads = !stated && defaults.kv_heads_match_heads ? heads : stated.integer(1, heads);
  stated.expect(heads % kv_heads == 0, "must divide num_attention_heads, which is ", heads);
  const int64_t head_dim = read_head_dim(config, heads, defaults);
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .scale = 1 / std::sqrt(static_cast<float>(head_dim))};
}

}  // namespace

Json read_config(const std::filesystem::path& folder, std::string_view overrides) {
  std::error_code ignored;
  require<InvalidInput>(std::filesystem::is_directory(folder, ignored), "the model ", folder,
                        " is not a folder");
  return Json::read(folder / "config.json", kLargestConfig, overrides);
}

Json text_config(const Json& config) { return config["text_config"] ? config["text_config"] : config; }

int64_t read_width(const Json& width) {
  const int64_t channels = width.integer(1, kMostChannels);
  width.expect(channels % kWidthMultiple == 0, "must be a multiple of ", kWidthMultiple);
  return channels;
}

DecoderConfig read_decoder_config(const Json& config, const Defaults& defaults) {
  refuse_unsupported_layers(config, defaults.layer_types);
  const AttentionConfig attention = read_attention(config, defaults);
  return {.vocabulary = config["vocab_size"].integer(1, kMostTokens),
          .hidden = read_width(config["hidden_size"]),
          .layers = config["num_hidden_layers"].integer(1, kMostLayers),
          .norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive()),
          // A wrong guess cannot pass unseen: lm_head.weight would be missing.
          .tied_embeddings = config["tie_word_embeddings"].boolean_or(false),
          .attention = attention,
          .rope = defaults.reads_rope ? read_rope(config, attention.head_dim, defaults.rope) : Rope{}};
}

MlaConfig read_mla_config(const Json& config) {
  config["rope_interleave"].expect(config.true_by_default("rope_interleave"),
                                   "Shunter's latent attention rotates neighbouring channels");
  return {.rank = read_width(config["kv_lora_rank"]),
          .query_rank = config["q_lora_rank"] ? read_width(config["q_lora_rank"]) : 0,
          .nope = read_width(config["qk_nope_head_dim"]),
          .rope = read_width(config["qk_rope_head_dim"]),
          .value = read_width(config["v_head_dim"])};
}

IndexerConfig read_indexer_config(const Json& config) {
  const Json head_dim = config["index_head_dim"];
  head_dim.expect(std::has_single_bit(static_cast<uint64_t>(head_dim.integer(kWidthMultiple, 1024))),
                  "must be a power of two");
  return {.heads = config["index_n_heads"].integer(1, kMostHeads),
          .head_dim = read_width(head_dim),
          .top_k = config["index_topk"].integer(1, kMostChannels)};
}

GdnConfig read_gdn_config(const Json& config) {
  const Json value_heads = config["linear_num_value_heads"];
  const GdnConfig delta{.key_heads = config["linear_num_key_heads"].integer(1, kMostHeads),
                        .value_heads = value_heads.integer(1, kMostHeads),
                        .key_dim = config["linear_key_head_dim"].integer(1, 1024),
                        .value_dim = config["linear_value_head_dim"].integer(1, 1024)};
  value_heads.expect(delta.value_heads % delta.key_heads == 0,
                     "must be a multiple of linear_num_key_heads, which is ", delta.key_heads);
  value_heads.expect(delta.value_heads * delta.value_dim % kWidthMultiple == 0,
                     "the heads' total must be a multiple of ", kWidthMultiple, ", and here each has ",
                     delta.value_dim, " channels");
  return delta;
}

ExpertsConfig read_experts_config(const Json& config, const Json& width) {
  const int64_t count = config["num_experts"]
                            .or_else(config["num_local_experts"])
                            .or_else(config["n_routed_experts"])
                            .integer(1, kMostExperts);
  return {
      .count = count, .top_k = config["num_experts_per_tok"].integer(1, count), .width = read_width(width)};
}

}  // namespace shunter
