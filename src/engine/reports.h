#pragma once

#include <condition_variable>
#include <deque>

#include "engine/ending.h"
#include "engine/step_order.h"
#include "model/weights/shard.h"

namespace shunter {

/// The ranks' reports on their way to the engine's thread, and the load that they add up to.
class Reports {
 public:
  Reports(const Layout& layout, int64_t layers, int64_t experts);

  // Any thread may call these.
  void file(StepReport report);
  [[nodiscard]] EngineLoad load() const;

  // For the engine's thread.
  [[nodiscard]] bool oldest_is_complete() const;
  /// Every rank's report on the oldest step, by rank. Throws if the engine ends, or names the late ranks.
  std::vector<StepReport> take(const Ending& ending, Seconds timeout);

 private:
  [[nodiscard]] bool is_complete() const;

  Layout layout_;
  int64_t layers_;
  int64_t experts_;
  mutable std::mutex mutex_;
  std::condition_variable completed_;
  std::vector<std::deque<StepReport>> queues_;  // By rank.
  std::vector<RankLoad> loads_;
};

}  // namespace shunter
