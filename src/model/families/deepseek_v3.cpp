#include <cmath>

#include "model/families/deepseek.h"
#include "model/layers/mla.h"
#include "model/moe/moe_layer.h"

namespace shunter {
namespace {

void expect_if_stated(const Json& setting, const std::string& value) {
  setting.expect(!setting || setting.string() == value, "Shunter supports only ", value);
}

ExpertsConfig read_routing(const Json& json) {
  expect_if_stated(json["scoring_func"], "sigmoid");
  expect_if_stated(json["topk_method"], "noaux_tc");
  const Json period = json["moe_layer_freq"];
  period.expect(!period || period.integer(1, kMostLayers) == 1, "Shunter supports only 1");

  ExpertsConfig experts = read_experts_config(json, json["moe_intermediate_size"]);
  experts.renormalize = json["norm_topk_prob"].boolean();
  experts.scale = static_cast<float>(json["routed_scaling_factor"].positive());
  experts.shared_width = experts.width * json["n_shared_experts"].integer(0, 16);
  experts.scoring = Scoring::kSigmoid;
  experts.groups = json["n_group"].integer(1, kMostExpertGroups);
  const int64_t each = experts.count / experts.groups;
  json["n_group"].expect(each * experts.groups == experts.count && each >= 2, "must divide the ",
                         experts.count, " experts into groups of 2 or more");
  experts.kept_groups = json["topk_group"].integer(ceil_div(experts.top_k, each), experts.groups);
  return experts;
}

/// The drafting (MTP) layers are stored after the model's own. The first makes every draft. Its embeddings
/// and head are copies of the model's, and are not read.
Tree with_own_draft(Tree tree, const Json& count, int64_t layers) {
  for (int64_t index = 0; count && index < count.integer(0, kMostLayers); ++index) {
    const Module layer = tree.model[tree.layers][layers + index];
    layer.pass_over();
    if (tree.lacks_draft())
      tree.draft = {layer["enorm"], layer["hnorm"], layer["eh_proj"], layer, layer["shared_head.norm"]};
  }
  return tree;
}

}  // namespace

DecoderConfig read_deepseek_config(const Json& json, Defaults defaults) {
  const MlaConfig latent = read_mla_config(json);
  defaults.head_dim = latent.rope;
  DecoderConfig config = read_decoder_config(json, defaults);
  json["head_dim"].expect(config.attention.head_dim == latent.rope, "must equal qk_rope_head_dim");
  json.pass_over({"qk_head_dim"});  // transformers writes the sum of a head's two widths here.
  config.mla = latent;
  config.attention.kv_heads = 1;
  config.attention.scale = config.rope.score_scale / std::sqrt(static_cast<float>(latent.nope + latent.rope));
  config.experts = read_routing(json);
  return config;
}

Decoder deepseek_decoder(const Json& json, const Tree& tree, DecoderConfig config,
                         const DeepseekLayers& layers) {
  for (int64_t index = 0; index < config.layers; ++index) {
    if (layers.is_dense(index)) config.dense_width = read_width(json["intermediate_size"]);
  }
  const auto feed_forward = [&](const Module& mlp, int64_t index) -> std::unique_ptr<Block> {
    if (layers.is_dense(index)) return std::make_unique<Mlp>(mlp, config);
    Moe moe = read_moe(mlp["gate"], mlp["experts"], config);
    if (config.experts.shared_width > 0) add_shared_expert(moe, mlp["shared_experts"], config);
    return std::make_unique<MoeLayer>(moe);
  };
  // transformers writes its own name, with a default of 1, beside the publishers'.
  const Json published = json["num_nextn_predict_layers"];
  const Json resaved = json["num_mtp_layers"];
  return {with_own_draft(tree, published ? published : resaved, config.layers), config,
          [&](const Module& layer, int64_t index) {
            return LayerBlocks{
                std::make_unique<MlaAttention>(layer["self_attn"], config, layers.has_indexer(index)),
                feed_forward(layer["mlp"], index)};
          }};
}

Decoder deepseek_v3(const Json& json, const Tree& tree) {
  const DecoderConfig config = read_deepseek_config(json);
  const int64_t dense_layers = json["first_k_dense_replace"].integer(0, kMostLayers);
  return deepseek_decoder(json, tree, config,
                          {.is_dense = [=](int64_t index) { return index < dense_layers; }});
}

}  // namespace shunter
