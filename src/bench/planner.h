#pragma once

#include <cstdint>

namespace shunter::bench {

/// Steady agent traffic on full DP ranks. Each prompt is one cached system prompt and a few tokens of its
/// own.
struct PlannerCase {
  int dp_ranks = 0;
  int requests_each = 0;
  int arrivals = 0;  // In each step. As many requests end.
  int system_tokens = 0;
  double guided_share = 0;
  int vocabulary = 0;
  int steps = 0;  // The steps that are timed, once the ranks are full.
};

/// Means over the timed steps. Times are CPU seconds.
struct PlannerFigures {
  /// All that the engine loop does: arrivals, masks, planning, making and encoding the scheduler outputs,
  /// joining the ranks' outputs, and making and publishing an Output of each token.
  double loop_seconds = 0;
  /// What the links' threads do, without their system calls: encoding and freeing late masks, and decoding
  /// runner outputs.
  double link_seconds = 0;
  double tokens = 0;
  double masks = 0;
  double cached_share = 0;  // The share of the new prompts' tokens that came from the prefix cache.
};

/// Runs the engine loop against ranks that answer at once. Throws InvalidInput if the case makes no sense.
PlannerFigures measure_planner(const PlannerCase& shape);

}  // namespace shunter::bench
