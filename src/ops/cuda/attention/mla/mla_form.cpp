#include "ops/cuda/attention/mla/mla_form.h"

#include <algorithm>

#include "ops/cuda_limits.h"

namespace shunter::cuda {
namespace {

/// The absorbed kernel's pairs of tokens, for one head.
double absorbed_pairs(const MlaQuery& query) {
  const auto pairs_below = [&](double length) {
    const double seen = query.top_k > 0 ? std::min(length, static_cast<double>(query.top_k)) : length;
    return seen * (length - seen / 2);
  };
  const double pairs =
      pairs_below(query.span.length) - pairs_below(query.span.length - query.span.token_count);
  // The sparse kernel cannot fill its 64 rows with the heads of other tokens.
  const int64_t heads_paid = query.top_k > 0 ? round_up(query.heads, 64) : query.heads;
  return pairs * static_cast<double>(heads_paid) / static_cast<double>(query.heads);
}

}  // namespace

bool has_expanded_kernel(int64_t nope_dim, int64_t value_dim) {
  return (nope_dim == kMlaExpandedDim && value_dim == kMlaExpandedDim) ||
         (nope_dim == kGlmNopeDim && value_dim == kGlmValueDim);
}

bool expanding_is_faster(const MlaQuery& query, int sm_count, bool has_sm90_kernels) {
  const bool is_masked = query.top_k > 0 && query.span.length > query.top_k;
  if (!has_expanded_kernel(query.nope_dim, query.value_dim)) return false;
  if (!has_sm90_kernels && (is_masked || query.value_dim != kMlaExpandedDim)) return false;
  // Costs are in the time of one multiply-add of the expanded kernel, for one head.
  constexpr double kMasking = 1.05;
  constexpr double kAbsorbedPair = 2 * kMlaLatentDim + kMlaRopeDim;
  const auto head_channels = static_cast<double>(query.nope_dim + query.value_dim);
  const double expanded_pair = (head_channels + kMlaRopeDim) * (is_masked ? kMasking : 1);
  const double projected_row = 0.9 * head_channels * kMlaLatentDim;
  constexpr double kChangeOfFormPerSm = 6e7;  // About 25 us, for the launches and a pass over the weights.
  constexpr int kQueryTile = 128;

  const double tokens = query.span.token_count;
  const double mean_keys = query.span.length - tokens / 2;
  const auto heads = static_cast<double>(query.heads);
  // An SM takes a whole tile of one head, so few heads and tokens leave some SMs idle.
  const double tiles = ceil_div(query.span.token_count, kQueryTile);
  const double tiles_paid = query.span.length > 16 * kQueryTile ? std::max(tiles, sm_count / heads) : tiles;
  const double expanded = round_up(query.span.length, kContextAlignment) * projected_row +
                          tiles_paid * kQueryTile * (mean_keys + kQueryTile / 2.0) * expanded_pair;
  const double absorbed = 2 * tokens * projected_row + absorbed_pairs(query) * kAbsorbedPair;
  const double change = kChangeOfFormPerSm * sm_count / heads;
  return expanded + (query.follows_expanded ? -change : change) < absorbed;
}

}  // namespace shunter::cuda
