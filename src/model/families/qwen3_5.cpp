#include "model/families/families.h"
#include "model/layers/gated_delta_net.h"
#include "model/layers/gqa.h"
#include "model/moe/moe_layer.h"

namespace shunter {
namespace {

/// Whether each layer is a Gated DeltaNet. The last entry is the MTP layer's, which never is.
std::vector<bool> read_linear_layers(const Json& json, int64_t layers) {
  const std::vector<Json> types = json["layer_types"].items();
  json["layer_types"].expect(!json["layer_types"] || std::ssize(types) == layers, "must name all ", layers,
                             " layers");
  const Json stated = json["full_attention_interval"];
  const int64_t interval = stated ? stated.integer(1, kMostLayers) : 4;
  std::vector<bool> linear(layers + 1);
  for (int64_t index = 0; index < layers; ++index)
    linear[index] = types.empty() ? (index + 1) % interval != 0 : types[index].string() == "linear_attention";
  return linear;
}

DecoderConfig read_sizes(const Json& json, bool sparse) {
  DecoderConfig config = read_decoder_config(json, {.rope = {.rotated_share = 0.25},
                                                    .head_dim = 256,
                                                    .layer_types = {"full_attention", "linear_attention"}});
  const Json taps = json["linear_conv_kernel_dim"];
  taps.expect(taps.integer(1, 64) == kConvWidth, "Shunter supports only ", kConvWidth);
  json["attn_output_gate"].expect(json["attn_output_gate"].boolean_or(true),
                                  "Qwen3.5's attention is always gated");
  const Json gate = json["output_gate_type"];
  gate.expect(!gate || gate.string() == "swish" || gate.string() == "silu",
              "Shunter gates linear attention only by swish");
  json.pass_over({"mamba_ssm_dtype"});  // The state is float32, which is the most that it can ask for.
  config.attention.head_norms = config.attention.gated = true;
  config.gdn = read_gdn_config(json);
  config.norm_offset = 1;
  if (sparse) {
    json["mlp_only_layers"].expect(json["mlp_only_layers"].items().empty(),
                                   "all of Qwen3.5's layers have experts");
    json["norm_topk_prob"].expect(json["norm_topk_prob"].boolean_or(true),
                                  "Qwen3.5's routing weights always sum to 1");
    config.experts = read_experts_config(json, json["moe_intermediate_size"]);
    config.experts.shared_width = read_width(json["shared_expert_intermediate_size"]);
  } else {
    config.dense_width = read_width(json["intermediate_size"]);
    json.pass_over({"mlp_only_layers"});  // No layer has experts, whatever it lists.
  }
  return config;
}

/// AutoModelForCausalLM saves a text-only config, but leaves the tensors under their multimodal names.
Tree language_model_of(Tree tree, bool text_only) {
  const auto has_model = [](const Module& module) { return module["embed_tokens.weight"].is_stored(); };
  tree.model["visual"].pass_over();
  if (has_model(tree.model["language_model"]) || (!text_only && !has_model(tree.model)))
    tree.model = tree.model["language_model"];
  tree.root["mtp"].pass_over();
  if (tree.lacks_draft() && tree.root["mtp.fc.weight"].is_stored())
    tree.draft = DraftModules::of_mtp(tree.root);
  return tree;
}

}  // namespace

Decoder qwen3_5(const Json& json, const Tree& tree) {
  const std::string type = json["model_type"].string();
  const bool text_only = type.ends_with("_text");
  const Json text = text_only ? json : json["text_config"];
  DecoderConfig config = read_sizes(text, type.starts_with("qwen3_5_moe"));
  config.tied_embeddings = json["tie_word_embeddings"].boolean_or(config.tied_embeddings);
  const Json own_embeddings = text["mtp_use_dedicated_embeddings"];
  own_embeddings.expect(!tree.lacks_draft() || !own_embeddings.boolean_or(false),
                        "Shunter drafts with the model's embeddings");
  text.pass_over({"mtp_num_hidden_layers"});  // The first of them makes every draft.
  const std::vector<bool> linear = read_linear_layers(text, config.layers);

  const auto attention = [&](const Module& layer, int64_t index) -> std::unique_ptr<Block> {
    if (linear[index]) return std::make_unique<GatedDeltaNet>(layer["linear_attn"], config);
    return std::make_unique<GqaAttention>(layer["self_attn"], config);
  };
  const auto feed_forward = [&](const Module& mlp) -> std::unique_ptr<Block> {
    if (config.experts.count == 0) return std::make_unique<Mlp>(mlp, config);
    Moe moe = read_moe(mlp["gate"], mlp["experts"], config);
    add_shared_expert(moe, mlp["shared_expert"], config, mlp["shared_expert_gate"]);
    return std::make_unique<MoeLayer>(moe);
  };
  return {language_model_of(tree, text_only), config, [&](const Module& layer, int64_t index) {
            return LayerBlocks{attention(layer, index), feed_forward(layer["mlp"])};
            // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the aggregate owns both blocks.
          }};
}

}  // namespace shunter
