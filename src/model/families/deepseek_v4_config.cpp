#include "model/families/deepseek_v4_config.h"

#include <algorithm>
#include <array>

#include "ops/compressor.h"
#include "ops/hyper_connections.h"

namespace shunter {
namespace {

/// transformers' name for each kind of layer, and its ratio of tokens to compressed entries.
constexpr std::array<std::pair<const char*, int>, 3> kLayerTypes{
    {{"sliding_attention", 0},
     {"compressed_sparse_attention", kSparseRatio},
     {"heavily_compressed_attention", kDenseRatio}}};
constexpr int64_t kLongestWindow = 4096;

/// Each layer's ratio, and then the MTP layer's. The publisher lists them, and transformers their types.
std::vector<int> read_ratios(const Json& json, int64_t layers) {
  const auto expect_only = [](const Json& rate, int ratio) {
    rate.expect(!rate || rate.integer(0, kLongestWindow) == ratio, "Shunter supports only ", ratio);
  };
  expect_only(json["compress_rate_csa"], kSparseRatio);
  expect_only(json["compress_rate_hca"], kDenseRatio);
  for (const auto& [type, ratio] : kLayerTypes) expect_only(json["compress_rates"][type], ratio);

  std::vector<int> ratios;
  const std::vector<Json> types = json["layer_types"].items();
  for (const Json& type : types) {
    const auto is_named = [&](const auto& known) { return known.first == type.string(); };
    ratios.push_back(std::ranges::find_if(kLayerTypes, is_named)->second);
  }
  const std::vector<Json> listed = json["compress_ratios"].items();
  for (size_t layer = 0; layer < listed.size(); ++layer) {
    const auto ratio = static_cast<int>(listed[layer].integer(0, kLongestWindow));
    listed[layer].expect(ratio == 0 || ratio == kSparseRatio || ratio == kDenseRatio,
                         "Shunter supports only 0, ", kSparseRatio, " and ", kDenseRatio);
    if (layer >= types.size()) ratios.push_back(ratio);
    listed[layer].expect(ratio == ratios[layer], "layer_types makes it ", ratios[layer]);
  }
  json[types.empty() ? "compress_ratios" : "layer_types"].expect(
      std::ssize(ratios) >= layers, "must have an item for each of the ", layers, " layers");
  ratios.resize(layers);
  ratios.push_back(0);  // An MTP layer has only the window, also in a model that is cut to its first layers.
  return ratios;
}

CompressedConfig read_compressed_config(const Json& json, const AttentionConfig& attention) {
  json["num_key_value_heads"].expect(attention.kv_heads == 1, "Shunter supports only 1");
  const Json groups = json["o_groups"];
  groups.expect(attention.heads % groups.integer(1, attention.heads) == 0,
                "must divide num_attention_heads, which is ", attention.heads);
  read_width(json["head_dim"]);
  return {.window = json["sliding_window"].integer(1, kLongestWindow),
          .query_rank = read_width(json["q_lora_rank"]),
          .output_groups = groups.integer(1, attention.heads),
          .output_rank = read_width(json["o_lora_rank"])};
}

/// DeepSeek-V4.1 has these.
void refuse_later_arithmetic(const Json& json) {
  for (const char* key : {"kv_source_layer_ids", "index_source_layer_ids"})
    json[key].expect(!json[key], "each of this family's layers has its own entries and makes its own choice");
  for (const char* key : {"candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size"})
    json[key].expect(!json[key], "Shunter's indexer has no stage that picks candidate blocks");
  json["engram_layer_ids"].expect(json["engram_layer_ids"].items().empty(), "Shunter has no Engram layers");
}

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

void read_streams_and_experts(const Json& json, DecoderConfig& config) {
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
}

}  // namespace

V4Config read_v4_config(const Json& json) {
  refuse_later_arithmetic(json);
  Defaults defaults{.layer_types = {}, .reads_rope = false};
  for (const auto& [type, ratio] : kLayerTypes) defaults.layer_types.emplace_back(type);
  DecoderConfig config = read_decoder_config(json, defaults);
  config.compressed = read_compressed_config(json, config.attention);
  const std::vector<int> ratios = read_ratios(json, config.layers);
  const CompressedRopes ropes = read_compressed_ropes(json, config.attention.head_dim);
  config.rope = ropes.compressed;
  config.indexer = read_indexer_config(json);
  json["index_head_dim"].expect(config.indexer.head_dim >= 2 * std::ssize(config.rope.frequencies),
                                "must be at least qk_rope_head_dim");
  read_streams_and_experts(json, config);
  json.pass_over({"router_jitter_noise"});  // Only training uses it.
  return {config, ratios, ropes};
}

}  // namespace shunter
