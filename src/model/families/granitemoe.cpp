#include "model/families/families.h"
#include "model/layers/gqa.h"
#include "model/moe/moe_layer.h"

namespace shunter {
namespace {

/// IBM's releases have names of their own, and transformers can also save under its usual ones.
std::unique_ptr<Block> read_granite_moe(const Module& moe, const DecoderConfig& config) {
  if (moe["router.weight"].is_stored())
    return std::make_unique<MoeLayer>(read_moe(moe["router"], moe["experts"], config));
  return std::make_unique<MoeLayer>(
      read_moe(moe["router.layer"], moe["input_linear.weight"], moe["output_linear.weight"], config));
}

}  // namespace

Decoder granitemoe(const Json& json, const Tree& tree) {
  DecoderConfig config = read_decoder_config(json);
  config.experts = read_experts_config(json, json["intermediate_size"]);
  config.attention.scale = static_cast<float>(json["attention_multiplier"].positive());
  config.embedding_scale = static_cast<float>(json["embedding_multiplier"].positive());
  config.residual_scale = static_cast<float>(json["residual_multiplier"].positive());
  config.logit_scale = static_cast<float>(1 / json["logits_scaling"].positive());

  return {tree, config, [&](const Module& layer, int64_t /*index*/) {
            return LayerBlocks{std::make_unique<GqaAttention>(layer["self_attn"], config),
                               read_granite_moe(layer["block_sparse_moe"], config)};
          }};
}

}  // namespace shunter
