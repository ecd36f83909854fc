// DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer that chooses the tokens that MLA attends to.

#include "model/families/deepseek.h"

namespace shunter {
namespace {

/// Reads a list of two kinds of layer. It may be longer than a model that is cut to its first layers.
std::vector<bool> layers_of_kind(const Json& list, int64_t layers, const char* kind, const char* other) {
  std::vector<bool> matches;
  for (const Json& item : list.items()) {
    item.expect(item.string() == kind || item.string() == other, "must be ", kind, " or ", other);
    matches.push_back(item.string() == kind);
  }
  list.expect(std::ssize(matches) >= layers, "must have an item for each of the ", layers, " layers");
  return matches;
}

/// Which layers run an indexer. The others attend to the last choice. As in transformers, a list comes before
/// a pattern, and that before a period.
std::vector<bool> layers_with_indexer(const Json& json, int64_t layers) {
  const Json list = json["indexer_types"];
  const Json pattern = json["index_topk_pattern"];
  const Json period = json["index_topk_freq"];
  const Json offset = json["index_skip_topk_offset"];
  std::vector<bool> runs;
  if (list || (pattern && !pattern.is_string())) {
    runs = layers_of_kind(list ? list : pattern, layers, "full", "shared");
  } else if (pattern) {
    const std::string letters = pattern.string();
    pattern.expect(std::ssize(letters) >= layers && letters.find_first_not_of("FS") == std::string::npos,
                   "must have an F or an S for each of the ", layers, " layers");
    for (const char letter : letters) runs.push_back(letter == 'F');
  } else {
    const int64_t every = period ? std::max<int64_t>(period.integer(0, kMostLayers), 1) : 1;
    const int64_t first = offset ? offset.integer(0, kMostLayers) : 2;
    for (int64_t index = 0; index < layers; ++index)
      runs.push_back(index < first || (index + 1 - first) % every == 0);
  }
  const Json& source = list ? list : pattern ? pattern : offset;
  source.expect(runs.front(), "the first layer has no earlier choice of tokens to share");
  json.pass_over({"indexer_types", "index_topk_pattern"});
  return runs;
}

Decoder sparse_deepseek(const Json& json, const Tree& tree, bool interleaved) {
  // GLM's head_dim is a head's nope channels, and transformers overwrites it.
  DecoderConfig config =
      read_deepseek_config(json, {.layer_types = {"deepseek_sparse_attention"}, .ignores_head_dim = true});
  json["q_lora_rank"].expect(config.mla.query_rank > 0,
                             "the indexer's queries come from the compressed ones");
  config.indexer = read_indexer_config(json);
  json["index_head_dim"].expect(config.indexer.head_dim >= config.mla.rope,
                                "must be at least qk_rope_head_dim");
  config.indexer.interleaved = json["indexer_rope_interleave"].boolean_or(interleaved);
  config.indexer.drafts_share_choice = json["index_share_for_mtp_iteration"].boolean_or(false);
  const Json router_type = json["moe_router_dtype"];
  router_type.expect(!router_type || router_type.string() == "float32",
                     "Shunter's router logits are float32");

  const int64_t layers = config.layers;
  const std::vector<bool> indexers = layers_with_indexer(json, layers);
  const Json first_sparse = json["first_k_dense_replace"];
  const Json listed = json["mlp_layer_types"];
  const std::vector<bool> dense = listed ? layers_of_kind(listed, layers, "dense", "sparse")
                                         : std::vector<bool>(first_sparse.integer(0, kMostLayers), true);
  // The MTP layer has experts and an indexer of its own.
  return deepseek_decoder(
      json, tree, config,
      {.is_dense = [&](int64_t index) { return index < std::min(layers, std::ssize(dense)) && dense[index]; },
       .has_indexer = [&](int64_t index) { return index == layers || indexers[index]; }});
}

}  // namespace

Decoder deepseek_v32(const Json& json, const Tree& tree) {
  return sparse_deepseek(json, tree, /*interleaved=*/false);
}

Decoder glm_moe_dsa(const Json& json, const Tree& tree) {
  return sparse_deepseek(json, tree, /*interleaved=*/true);
}

}  // namespace shunter
