#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/common/capacity.h"

namespace shunter {

/// The work that one DP rank could put into its next step.
struct Demand {
  int decoding = 0;  // Sequences.
  int prompts = 0;   // Those that have room in the cache, or would get it.
  int64_t prompt_tokens = 0;
  int64_t first_arrival = INT64_MAX;  // The earliest of their `Sequence::arrival_step`.
};

/// Returns the most prompt tokens that each DP rank may put into step number `step`.
///
/// In every layer, all DP ranks wait for the one with the longest chunk, and so do all sequences that decode.
/// Two rules make the chunks of different ranks share steps:
/// - If N sequences decode for each prompt that waits, a step takes 1 / N of the longest backlog.
/// - A prompt that needs several steps waits a few, until most DP ranks have one.
///
/// Neither limits a step when there is one DP rank, when N is below 2, or with `has_fixed_exchange_cost`.
std::vector<int> prompt_budgets(std::span<const Demand> demands, int64_t step, const Capacity& capacity);

}  // namespace shunter
