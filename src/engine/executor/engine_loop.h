#pragma once

#include <memory>

#include "engine/common/timed_join_thread.h"
#include "engine/executor/executor.h"
#include "engine/executor/request_queue.h"
#include "engine/scheduler/dp_scheduler.h"

namespace shunter {

/// The thread that plans steps and collects their results. It owns the scheduler and the executor, and frees
/// them itself.
class EngineLoop {
 public:
  /// The destructor waits for the thread no longer than `timeout`.
  EngineLoop(std::shared_ptr<RequestQueue> queue, std::unique_ptr<DpScheduler> scheduler,
             std::unique_ptr<Executor> executor, Seconds timeout);
  ~EngineLoop() { queue_->close(); }
  EngineLoop(const EngineLoop&) = delete;
  EngineLoop& operator=(const EngineLoop&) = delete;

 private:
  std::shared_ptr<RequestQueue> queue_;
  TimedJoinThread thread_;
};

}  // namespace shunter
