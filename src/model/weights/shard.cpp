#include "model/weights/shard.h"

#include <algorithm>

#include "base/check.h"
#include "base/integers.h"
#include "base/numbers.h"
#include "shunter/all_reduce.h"

namespace shunter {
namespace {

/// Heads are split, and the `shared` ones that serve them are split or replicated.
bool heads_split(int64_t heads, int64_t shared, int64_t head_dim, int64_t ways) {
  return heads % ways == 0 && (shared % ways == 0 || ways % shared == 0) &&
         heads / ways * head_dim % kWidthMultiple == 0;
}

bool splits(const DecoderConfig& config, int64_t ways) {
  const AttentionConfig& attention = config.attention;
  return heads_split(attention.heads, attention.kv_heads, attention.head_dim, ways) &&
         heads_split(config.gdn.value_heads, config.gdn.key_heads, config.gdn.value_dim, ways) &&
         heads_split(attention.heads, config.compressed.output_groups, attention.head_dim, ways) &&
         (config.dense_width == 0 || config.dense_width >= ways * kWidthMultiple) &&
         (config.experts.shared_width == 0 || config.experts.shared_width >= ways * kWidthMultiple) &&
         (config.experts.count == 0 || config.experts.count >= ways) &&
         (ways == 1 || (ways <= comm::kMaxReduceSize && config.hidden <= comm::kMaxReduceHidden));
}

}  // namespace

Share Shard::heads(int64_t total) const {
  return {rank % layout.tensor * total / layout.tensor, std::max<int64_t>(total / layout.tensor, 1), total};
}

Share Shard::channels(int64_t total) const {
  const int64_t unit = total >= kScaleBlock * layout.tensor ? kScaleBlock : kWidthMultiple;
  const auto start_of = [&](int part) {
    return std::min(ceil_div(total, unit) * part / layout.tensor * unit, total);
  };
  const int part = rank % layout.tensor;
  return {start_of(part), start_of(part + 1) - start_of(part), total};
}

Share Shard::experts(int64_t total) const {
  const int64_t each = ceil_div(total, layout.ranks());
  return {rank * each, each, total};
}

void require_fit(const Layout& layout, const DecoderConfig& config) {
  const int64_t experts = config.experts.count;
  std::string sizes;
  for (int ways = 1; ways <= comm::kMaxReduceSize; ++ways) {
    if (splits(config, ways)) sizes += text(sizes.empty() ? "" : ", ", ways);
  }
  require<InvalidInput>(
      splits(config, layout.tensor), "tensor_parallel_size is ", layout.tensor, ", but for this model, with ",
      config.attention.heads, " heads",
      config.gdn.value_heads > 0 ? text(", ", config.gdn.value_heads, " linear-attention heads on ",
                                        config.gdn.key_heads, " key heads")
                                 : "",
      config.compressed.window > 0 ? text(" in ", config.compressed.output_groups, " output groups") : "",
      experts > 0 ? text(", ", experts, " experts") : "", " and ",
      config.mla.rank > 0 ? "latent attention" : text(config.attention.kv_heads, " KV heads"),
      ", it must be one of ", sizes);
  require<InvalidInput>(experts == 0 || layout.ranks() <= experts, layout.ranks(), " ranks cannot share ",
                        experts, " experts: with tensor_parallel_size ", layout.tensor,
                        ", data_parallel_size must be from 1 to ", experts / layout.tensor);
  require<InvalidInput>(layout.ranks() == 1 || config.experts.top_k <= comm::kMaxTopK,
                        "a model that chooses ", config.experts.top_k,
                        " experts a token runs on one rank only; the limit for more is ", comm::kMaxTopK);
}

}  // namespace shunter
