#include "model/families/families.h"

namespace shunter {

ModelBuilder deepseek_v3;

namespace {

/// Moonshot keeps the whole language model under language_model. transformers can also save the names that
/// it has in memory, with the head outside.
Tree kimi_language_model(Tree tree) {
  for (const Module& parent : {tree.root, tree.model}) {
    for (const char* vision : {"vision_tower", "mm_projector"}) parent[vision].pass_over();
  }
  if (tree.model["language_model.embed_tokens.weight"].is_stored()) {
    tree.model = tree.model["language_model"];
  } else {
    tree.root = tree.root["language_model"];
    tree.model = tree.root["model"];
  }
  // When transformers restores Moonshot's names, it gives these layers the name of the vision tower's.
  if (tree.model["blocks.0.input_layernorm.weight"].is_stored()) tree.layers = "blocks";
  return tree;
}

}  // namespace

/// Kimi-K2.5 to K2.7 are Kimi-K2 with a vision tower, which Shunter leaves out.
Decoder kimi_k25(const Json& json, const Tree& tree) {
  const Json text = json["text_config"];
  text.expect(static_cast<bool>(text), "must describe the language model");
  const Json type = text["model_type"];
  type.expect(!type || type.string() == "kimi_k2" || type.string() == "deepseek_v3",
              "Shunter supports only kimi_k2 and deepseek_v3 here");
  // Only images and videos need these, and only training the last.
  json.pass_over({"media_placeholder_token_id", "use_unified_vision_chunk", "video_placeholder",
                  "projection_hidden_size", "projection_layer_norm_eps", "ignore_index"});
  return deepseek_v3(text, kimi_language_model(tree));
}

}  // namespace shunter
