#pragma once

#include <condition_variable>
#include <deque>

#include "engine/common/capacity.h"
#include "engine/common/shutdown_state.h"
#include "engine/worker/runner_output.h"
#include "model/weights/shard.h"

namespace shunter {

/// Gathers each step's RunnerOutputs from all ranks for the engine loop, and adds up their load.
class OutputAggregator {
 public:
  OutputAggregator(const Layout& layout, int64_t layers, int64_t experts);

  // Any thread may call these.
  /// Returns whether the oldest step is complete.
  bool add(RunnerOutput output);
  [[nodiscard]] EngineLoad load() const;

  // The engine loop calls these.
  [[nodiscard]] bool oldest_is_complete() const;
  /// Waits for every rank's output of the oldest step. Throws if the engine shuts down, or after `timeout`
  /// with the names of the late ranks.
  std::vector<RunnerOutput> take(const ShutdownState& shutdown, Seconds timeout);

 private:
  [[nodiscard]] bool is_complete() const;

  Layout layout_;
  int64_t layers_;
  int64_t experts_;
  mutable std::mutex mutex_;
  std::condition_variable completed_;
  std::vector<std::deque<RunnerOutput>> queues_;  // There is one for each rank.
  std::vector<RankLoad> loads_;
};

/// Joins every rank's output of one step. A row has missed its masks if it has on any of its TP ranks. Throws
/// if those ranks sampled different tokens in any other row.
StepResult join_outputs(std::vector<RunnerOutput> outputs, const Layout& layout, const Capacity& capacity);

}  // namespace shunter
