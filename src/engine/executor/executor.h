#pragma once

#include <exception>
#include <span>

#include "engine/kv_transfer/transfer_command.h"
#include "engine/scheduler/step_plan.h"

namespace shunter {

/// Runs steps in the order of their launch.
class Executor {
 public:
  virtual ~Executor() = default;

  /// How many may be launched and not yet collected. At most kStepsInFlight.
  [[nodiscard]] virtual int depth() const = 0;
  /// One plan for each replica, or null for one that has nothing. Reads all it needs before it returns.
  virtual void launch(std::span<const StepPlan* const> plans) = 0;
  [[nodiscard]] virtual bool oldest_is_done() const = 0;
  /// Waits for the oldest step. Throws if a rank fails or takes too long.
  virtual StepResult collect() = 0;
  /// Its settlement, if it opens a hand-off, comes through the mailbox.
  virtual void run_transfer_command(const TransferCommand& /*transfer_command*/) {}
  /// No more steps will come, because of `cause`.
  virtual void abort(const std::exception_ptr& /*cause*/) {}
};

}  // namespace shunter
