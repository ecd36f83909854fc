#include "engine/scheduler/prompt_budget.h"

#include <algorithm>

#include "base/integers.h"
#include "engine/scheduler/graph_shapes.h"

namespace shunter {
namespace {

/// A prompt waits for other DP ranks' prompts only in this many steps after it arrives.
constexpr int64_t kMostHeldSteps = 16;
/// A step takes at least one part in this many of the longest backlog that remains.
constexpr int64_t kMostSteps = 32;
/// GEMMs take rows in tiles of this many.
constexpr int64_t kTileTokens = 128;

}  // namespace

std::vector<int> prompt_budgets(std::span<const Demand> demands, int64_t step, const Capacity& capacity) {
  int64_t decoding = 0;
  int64_t prompts = 0;
  int64_t ranks_with_prompts = 0;
  int64_t longest = 0;
  int64_t shortest = INT64_MAX;
  int64_t first_arrival = step;
  int most_beside = 0;
  for (const Demand& demand : demands) {
    decoding += demand.decoding;
    most_beside = std::max(most_beside, tokens_beside_chunk(demand.decoding, capacity));
    if (demand.prompts == 0) continue;
    prompts += demand.prompts;
    ++ranks_with_prompts;
    longest = std::max(longest, demand.prompt_tokens);
    shortest = std::min(shortest, demand.prompt_tokens);
    first_arrival = std::min(first_arrival, demand.first_arrival);
  }
  std::vector<int> budgets(demands.size(), capacity.step_tokens);
  if (demands.size() == 1 || capacity.has_fixed_exchange_cost || prompts == 0 || decoding < 2 * prompts)
    return budgets;

  const int64_t steps = std::min(decoding / prompts, kMostSteps);
  // Shorter steps would read the experts' weights more often, and take little less time each.
  const int64_t tokens = std::max<int64_t>(
      round_up(most_beside + std::max(longest / steps, kTileTokens), kTileTokens), kMostGraphTokens);
  const bool holds = 4 * ranks_with_prompts < 3 * std::ssize(demands) && most_beside + shortest > tokens &&
                     step - first_arrival < std::min(steps, kMostHeldSteps);
  // The step lasts as long as its fullest DP rank, so each may fill up to that.
  std::ranges::transform(demands, budgets.begin(), [&](const Demand& demand) {
    const int64_t room = holds ? 0 : tokens - tokens_beside_chunk(demand.decoding, capacity);
    return static_cast<int>(std::min<int64_t>(room, capacity.step_tokens));
  });
  return budgets;
}

}  // namespace shunter
