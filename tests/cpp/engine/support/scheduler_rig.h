#pragma once

#include "engine/scheduler/scheduler.h"
#include "engine/support/toy_executor.h"

namespace shunter {

/// A scheduler with its device.
struct SchedulerRig {
  explicit SchedulerRig(const Capacity& capacity, bool reuse = true, EngineRole role = EngineRole::kBoth)
      : scheduler(capacity, {.prefix_caching = reuse}, {.role = role}), device(capacity) {}

  /// Returns the token counts of the step that it launched, if any.
  std::vector<int> launch(bool with_drafts = true) {
    const StepPlan* plan = scheduler.schedule(INT_MAX, with_drafts);
    if (plan == nullptr) return {};
    device.launch(*plan);
    std::vector<int> counts;
    for (const Chunk& chunk : plan->chunks) counts.push_back(chunk.token_count);
    return counts;
  }

  std::vector<Output> collect() {
    std::vector<Output> outputs;
    if (scheduler.steps_in_flight() > 0) scheduler.update_from_output(device.collect(), outputs);
    return outputs;
  }

  void guide(Guidance guidance) {
    if (const std::optional<LateMasks> late = scheduler.guide(std::move(guidance))) device.send(late->row);
  }

  Scheduler scheduler;
  ToyDevice device;
};

}  // namespace shunter
