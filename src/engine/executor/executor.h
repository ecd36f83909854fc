#pragma once

#include <exception>
#include <span>

#include "engine/kv_cache/copy_job.h"
#include "engine/kv_transfer/transfer_command.h"
#include "engine/scheduler/step_plan.h"

namespace shunter {

/// Runs steps in the order of their launch.
class Executor {
 public:
  virtual ~Executor() = default;

  /// How many steps may be launched and not yet collected. It is at most kStepsInFlight.
  [[nodiscard]] virtual int depth() const = 0;
  /// Takes one plan for each DP rank, or null for one that is idle. It reads all it needs before it returns.
  virtual void launch(std::span<const StepPlan* const> plans) = 0;
  /// Hands masks to steps that are in flight. It does not wait for them to be copied or sent.
  virtual void send_masks(std::vector<LateMasks> masks) = 0;
  /// When this becomes true, the executor wakes the engine loop through its RequestQueue.
  [[nodiscard]] virtual bool oldest_is_done() const = 0;
  /// Waits for the oldest step. Throws if a rank fails or takes too long.
  virtual StepResult collect() = 0;
  /// If the command opens a KV transfer, a FinishedTransfer later comes through the request queue.
  virtual void run_transfer_command(const TransferCommand& /*transfer_command*/) {}
  /// A CopyProgress later comes through the request queue for each of the command's jobs.
  virtual void run_copies(const CopyCommand& /*command*/) {}
  /// No more steps will come, because of `cause`.
  virtual void abort(const std::exception_ptr& /*cause*/) {}
};

}  // namespace shunter
