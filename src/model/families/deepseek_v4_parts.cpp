#include "model/families/deepseek_v4_parts.h"

#include "model/moe/moe_layer.h"
#include "ops/hyper_connections.h"

namespace shunter {
namespace {

/// The publisher states a count, and transformers saves each layer's type.
int64_t read_hashed_layers(const Json& json) {
  const Json count = json["num_hash_layers"];
  const std::vector<Json> types = json["mlp_layer_types"].items();
  if (types.empty()) return count.integer(0, kMostLayers);
  const auto is_hashed = [](const Json& type) { return type.string() == "hash_moe"; };
  const int64_t hashed = std::ranges::find_if_not(types, is_hashed) - types.begin();
  for (int64_t layer = hashed; layer < std::ssize(types); ++layer)
    types[layer].expect(types[layer].string() == "moe", "Shunter supports only hash_moe layers and then moe");
  count.expect(!count || std::min(count.integer(0, kMostLayers), std::ssize(types)) == hashed,
               "mlp_layer_types starts with ", hashed, " hash_moe layers");
  return hashed;
}

}  // namespace

void read_v4_feed_forward(const Json& json, DecoderConfig& config) {
  const auto expect_only = [](const Json& setting, const char* value) {
    setting.expect(!setting || setting.string() == value, "Shunter supports only ", value);
  };
  expect_only(json["scoring_func"], "sqrtsoftplus");
  expect_only(json["topk_method"], "noaux_tc");
  json["norm_topk_prob"].expect(json["norm_topk_prob"].boolean_or(true), "Shunter supports only true");
  ExpertsConfig& experts = config.experts = read_experts_config(json, json["moe_intermediate_size"]);
  experts.scoring = Scoring::kSqrtSoftplus;
  experts.scale = static_cast<float>(json["routed_scaling_factor"].positive());
  experts.shared_width = experts.width * json["n_shared_experts"].integer(1, 1);
  experts.swiglu_limit = static_cast<float>(json["swiglu_limit"].positive());
  experts.hashed_layers = std::min(read_hashed_layers(json), config.layers);

  config.hyper = {.streams = json["hc_mult"].integer(2, kMaxStreams),
                  .iterations = json["hc_sinkhorn_iters"].integer(1, 1000),
                  .epsilon = static_cast<float>(json["hc_eps"].positive())};
  config.names = {.embeddings = "embed",
                  .head = "head",
                  .attention_norm = "attn_norm",
                  .feed_forward_norm = "ffn_norm",
                  .gate = "w1",
                  .up = "w3",
                  .down = "w2",
                  .router_bias = "bias"};
}

Tree v4_tree(Tree tree, const Json& json) {
  tree.model = tree.root;
  const Json count = json["num_nextn_predict_layers"];
  for (int64_t index = 0; count && index < count.integer(0, kMostLayers); ++index) {
    const Module mtp = tree.root["mtp"][index];
    mtp.pass_over();
    if (tree.lacks_draft())
      tree.draft = {mtp["enorm"], mtp["hnorm"], mtp["e_proj"], mtp, mtp["norm"], mtp["h_proj"]};
  }
  return tree;
}

std::unique_ptr<Block> v4_feed_forward(const Module& ffn, const DecoderConfig& config, int64_t index) {
  Moe moe = read_moe(ffn["gate"], ffn["experts"], config, index < config.experts.hashed_layers);
  add_shared_expert(moe, ffn["shared_experts"], config);
  return std::make_unique<MoeLayer>(moe);
}

}  // namespace shunter
