#pragma once

#include <memory>

#include "engine/common/timed_join_thread.h"
#include "engine/executor/executor.h"
#include "engine/executor/request_queue.h"
#include "engine/scheduler/dp_scheduler.h"

namespace shunter {

/// What the engine loop does, one turn at a time. A turn takes the inputs that have come, and then launches a
/// step, collects one, or does neither.
class LoopTurns {
 public:
  /// The arguments must outlive it.
  LoopTurns(RequestQueue& queue, DpScheduler& scheduler, Executor& executor)
      : queue_(queue), scheduler_(scheduler), executor_(executor) {}

  /// If the last turn had nothing to do, this one first waits for inputs. Returns false if the loop must
  /// stop.
  bool take_turn();

 private:
  /// Returns whether the inputs can have changed the statistics.
  bool apply_inputs();
  void send_copies();
  void answer_resets();

  RequestQueue& queue_;
  DpScheduler& scheduler_;
  Executor& executor_;
  EngineInputs inputs_;
  std::vector<Output> outputs_;
  std::vector<CopyCommand> copy_commands_;
  std::vector<std::shared_ptr<CacheReset>> resets_;  // They have been done, but for their stores.
  Seconds pause_{0};
  Deadline forwards_masks_until_{Seconds(0)};
};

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
