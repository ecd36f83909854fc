#include "model/families/deepseek_v4_config.h"
#include "model/families/families.h"
#include "model/layers/compressed_attention.h"
#include "model/moe/moe_layer.h"

namespace shunter {
namespace {

constexpr TensorNames kV4Names{.embeddings = "embed",
                               .head = "head",
                               .attention_norm = "attn_norm",
                               .feed_forward_norm = "ffn_norm",
                               .gate = "w1",
                               .up = "w3",
                               .down = "w2",
                               .router_bias = "bias"};

/// Later releases ship DSpark's drafter under the MTP layers' names. It changes nothing in the model itself.
void pass_over_dspark(const Json& json, const Tree& tree) {
  const Json layers = json["dspark_target_layer_ids"];
  if (!layers) return;
  layers.expect(!tree.lacks_draft(), "Shunter drafts with an MTP layer or with ngram, not with DSpark");
  json.pass_over(
      {"dspark_target_layer_ids", "dspark_block_size", "dspark_markov_rank", "dspark_noise_token_id"});
  tree.root["mtp"].pass_over();
}

/// The MTP layers are `mtp.N`. The first makes every draft.
Tree v4_tree(Tree tree, const Json& json) {
  const Json count = json["num_nextn_predict_layers"];
  for (int64_t index = 0; count && index < count.integer(0, kMostLayers); ++index) {
    const Module mtp = tree.root["mtp"][index];
    mtp.pass_over();
    if (tree.lacks_draft())
      tree.draft = {mtp["enorm"], mtp["hnorm"], mtp["e_proj"], mtp, mtp["norm"], mtp["h_proj"]};
  }
  return tree;
}

}  // namespace

Decoder deepseek_v4(const Json& json, const Tree& stored) {
  V4Config v4 = read_v4_config(json);
  DecoderConfig& config = v4.decoder;
  config.names = kV4Names;
  // The publisher's names have no `model.` prefix. transformers saves a mixture of them and its own.
  Tree tree = stored;
  if (tree.model["embed_tokens.weight"].is_stored()) {
    config.names.embeddings = "embed_tokens";
  } else {
    tree.model = tree.root;
  }
  pass_over_dspark(json, tree);
  return {v4_tree(tree, json), config, [&](const Module& layer, int64_t index) {
            auto attention = std::make_unique<CompressedAttention>(layer["attn"], config, v4.ratios[index],
                                                                   v4.ropes.window);
            const Module ffn = layer["ffn"];
            Moe moe = read_moe(ffn["gate"], ffn["experts"], config, index < config.experts.hashed_layers);
            add_shared_expert(moe, ffn["shared_experts"], config);
            return LayerBlocks{std::move(attention), std::make_unique<MoeLayer>(moe)};
          }};
}

}  // namespace shunter
