#include "ops/cuda/attention/mla/mla_form.h"

#include <algorithm>

#include "ops/cuda_limits.h"

namespace shunter::cuda {

bool expanding_is_faster(const MlaQuery& query, int sm_count) {
  if (query.nope_dim != kMlaExpandedDim || query.value_dim != kMlaExpandedDim) return false;
  // Costs are in the time of one multiply-add of the expanded kernel, for one head.
  constexpr double kExpandedPair = 2 * kMlaExpandedDim + kMlaRopeDim;
  constexpr double kAbsorbedPair = 2 * kMlaLatentDim + kMlaRopeDim;
  constexpr double kProjectedRow = 0.9 * 2 * kMlaExpandedDim * kMlaLatentDim;
  constexpr double kChangeOfFormPerSm = 6e7;  // About 25 us, for the launches and a pass over the weights.
  constexpr int kQueryTile = 128;

  const double tokens = query.span.token_count;
  const double mean_keys = query.span.length - tokens / 2;
  const auto heads = static_cast<double>(query.heads);
  // An SM takes a whole tile of one head, so few heads and tokens leave some SMs idle.
  const double tiles = ceil_div(query.span.token_count, kQueryTile);
  const double tiles_paid = query.span.length > 16 * kQueryTile ? std::max(tiles, sm_count / heads) : tiles;
  const double expanded = round_up(query.span.length, kContextAlignment) * kProjectedRow +
                          tiles_paid * kQueryTile * (mean_keys + kQueryTile / 2.0) * kExpandedPair;
  const double absorbed = 2 * tokens * kProjectedRow + tokens * mean_keys * kAbsorbedPair;
  const double change = kChangeOfFormPerSm * sm_count / heads;
  return expanded + (query.follows_expanded ? -change : change) < absorbed;
}

}  // namespace shunter::cuda
