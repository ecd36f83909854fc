#include <set>

#include "model/families/families.h"
#include "model/layers/gqa.h"
#include "model/moe/moe_layer.h"

namespace shunter {
namespace {

std::set<int64_t> read_dense_layers(const Json& json, int64_t layers) {
  // A wrong default cannot pass unseen here: the checkpoint would hold other tensors.
  const Json stated_period = json["decoder_sparse_step"];
  const int64_t period = stated_period ? stated_period.integer(1, kMostLayers) : 1;
  std::set<int64_t> dense;
  for (int64_t index = 0; index < layers; ++index) {
    if ((index + 1) % period != 0) dense.insert(index);
  }
  for (const Json& index : json["mlp_only_layers"].items()) dense.insert(index.integer(0, kMostLayers));
  return dense;
}

}  // namespace

Decoder qwen3_moe(const Json& json, const Tree& tree) {
  DecoderConfig config = read_decoder_config(json);
  config.attention.head_norms = true;
  config.experts = read_experts_config(json, json["moe_intermediate_size"]);
  config.experts.renormalize = json["norm_topk_prob"].boolean();
  const std::set<int64_t> dense_layers = read_dense_layers(json, config.layers);
  if (!dense_layers.empty() && *dense_layers.begin() < config.layers)
    config.dense_width = read_width(json["intermediate_size"]);

  const auto feed_forward = [&](const Module& mlp, int64_t index) -> std::unique_ptr<Block> {
    // An MTP layer has the same kind of MLP as the model's last layer.
    if (dense_layers.contains(std::min(index, config.layers - 1))) return std::make_unique<Mlp>(mlp, config);
    return std::make_unique<MoeLayer>(read_moe(mlp["gate"], mlp["experts"], config));
  };
  return {tree, config, [&](const Module& layer, int64_t index) {
            return LayerBlocks{std::make_unique<GqaAttention>(layer["self_attn"], config),
                               feed_forward(layer["mlp"], index)};
          }};
}

}  // namespace shunter
