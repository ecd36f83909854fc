#pragma once

#include <condition_variable>
#include <deque>

#include "engine/common/shutdown_state.h"
#include "engine/worker/runner_output.h"
#include "model/weights/shard.h"

namespace shunter {

/// The ranks' reports on their way to the engine's thread, and the load that they add up to.
class OutputAggregator {
 public:
  OutputAggregator(const Layout& layout, int64_t layers, int64_t experts);

  // Any thread may call these.
  void add(RunnerOutput output);
  [[nodiscard]] EngineLoad load() const;

  // For the engine's thread.
  [[nodiscard]] bool oldest_is_complete() const;
  /// Every rank's report on the oldest step, by rank. Throws if the engine ends, or names the late ranks.
  std::vector<RunnerOutput> take(const ShutdownState& shutdown, Seconds timeout);

 private:
  [[nodiscard]] bool is_complete() const;

  Layout layout_;
  int64_t layers_;
  int64_t experts_;
  mutable std::mutex mutex_;
  std::condition_variable completed_;
  std::vector<std::deque<RunnerOutput>> queues_;  // By rank.
  std::vector<RankLoad> loads_;
};

}  // namespace shunter
