#include "checkpoint/config_keys.h"

#include <algorithm>
#include <array>
#include <utility>

#include "checkpoint/config.h"

namespace shunter {
namespace {

/// Any value of these changes the result, in transformers or in the engine that the checkpoint was made for.
constexpr std::array<std::pair<const char*, const char*>, 9> kUnsupported{{
    {"attention_chunk_size", "Shunter has no chunked attention"},
    {"dual_chunk_attention_config", "Shunter has no dual chunk attention"},
    {"sparse_attention_config", "Shunter has no sparse attention of this kind"},
    {"index_topk", "this model_type has no sparse attention"},
    {"llama_4_scaling", "Shunter does not scale queries by their position"},
    {"attn_logit_softcapping", "Shunter does not cap attention scores"},
    {"final_logit_softcapping", "Shunter does not cap logits"},
    {"clip_qkv", "Shunter does not clip queries, keys and values"},
    {"swiglu_limit", "Shunter does not clamp SwiGLU"},
}};

/// Older versions of transformers wrote these defaults into every config. Other values are reported.
constexpr const char* kHarmlessValues = R"({
  "add_cross_attention": false, "is_encoder_decoder": false, "tie_encoder_decoder": false, "pruned_heads": {},
  "rope_interleaved": false, "do_sample": false, "temperature": 1, "top_k": 50, "top_p": 1, "typical_p": 1,
  "repetition_penalty": 1, "length_penalty": 1, "diversity_penalty": 0, "min_length": 0, "max_length": 20,
  "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "num_beams": 1, "num_beam_groups": 1,
  "num_return_sequences": 1, "early_stopping": false, "remove_invalid_values": false
})";

void refuse_sliding_window(const Json& config) {
  constexpr const char* kReason = "Shunter has no sliding-window attention";
  const Json enabled = config["use_sliding_window"];
  enabled.expect(!enabled.boolean_or(false), kReason);
  // Qwen3's window is off unless that key turns it on. In other families, a window is enough.
  const Json window = config["sliding_window"];
  const Json type = config["model_type"];
  if (!window || enabled || (type && (type.string() == "qwen3" || type.string() == "qwen3_moe"))) return;
  const Json positions = config["max_position_embeddings"];
  window.expect(positions && window.positive() >= positions.positive(), kReason);
}

}  // namespace

void refuse_unsupported_keys(const Json& config, const std::vector<std::string>& applied) {
  const auto is_applied = [&](const char* key) { return std::ranges::count(applied, key) > 0; };
  for (const Json& level : {config, text_config(config)}) {
    for (const auto& [key, reason] : kUnsupported) level[key].expect(!level[key] || is_applied(key), reason);
    level["is_causal"].expect(level["is_causal"].boolean_or(true), "Shunter's attention is always causal");
    level["logit_scale"].expect(level["logit_scale"].positive_or(1) == 1, "Shunter supports only 1");
    const Json by_layer = level["per_layer_config"];
    by_layer.expect(!by_layer || by_layer.members().empty(),
                    "Shunter takes one set of settings for all layers");
    const Json sharing = level["num_kv_shared_layers"];
    sharing.expect(!sharing || sharing.integer(0, kMostLayers) == 0,
                   "each of Shunter's layers has its own KV");
    if (!is_applied("sliding_window")) refuse_sliding_window(level);
  }
}

void pass_over_harmless_keys(const Json& config) {
  const Json harmless_values = Json::parse(kHarmlessValues, "");
  for (const Json& level : {config, text_config(config)}) {
    level.pass_over_same_as(harmless_values);
    // These describe the file and the code that wrote it.
    level.pass_over({"_name_or_path", "_commit_hash", "architectures", "auto_map", "model_type", "dtype",
                     "torch_dtype", "tokenizer_class", "transformers_version", "transformers.js_config",
                     "is_llama_config", "unsloth_fixed", "unsloth_version"});
    // Only training, or another head than a language model's, uses these.
    level.pass_over({"initializer_range", "attention_dropout", "router_aux_loss_coef", "aux_loss_alpha",
                     "seq_aux", "gradient_checkpointing", "id2label", "label2id", "num_labels",
                     "problem_type", "finetuning_task", "tf_legacy_loss", "is_decoder"});
    // These choose how transformers computes, and what it returns.
    level.pass_over({"_attn_implementation", "_attn_implementation_autoset", "attn_implementation",
                     "experts_implementation", "use_cache", "pretraining_tp", "ep_size",
                     "chunk_size_feed_forward", "torchscript", "use_bfloat16", "return_dict",
                     "return_dict_in_generate", "output_attentions", "output_hidden_states",
                     "output_router_logits", "output_scores"});
    // The tokenizer adds special tokens, and the Python package reads the end tokens.
    level.pass_over({"bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id"});
    // Only images and videos need these.
    level.pass_over({"vision_config", "image_token_id", "video_token_id", "vision_start_token_id",
                     "vision_end_token_id", "language_model_only"});
    // These size parts that a model need not have.
    level.pass_over({"intermediate_size", "max_window_layers"});
  }
  // A setting that stands at both levels is applied, or reported, from the inner one.
  config.pass_over_same_as(config["text_config"]);
}

}  // namespace shunter
