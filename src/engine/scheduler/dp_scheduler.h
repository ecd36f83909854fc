#pragma once

#include <algorithm>

#include "engine/scheduler/scheduler.h"

namespace shunter {

/// One scheduler for each replica. It gives each request to one of them for good, and joins their plans into
/// steps that all take together.
class DpScheduler {
 public:
  DpScheduler(int count, const Capacity& capacity, bool reuse_prefixes);

  void add(std::unique_ptr<Sequence> sequence);
  void cancel(RequestId id);
  void reorder(RequestId id);
  void finish_transfer(const FinishedTransfer& finished);
  /// As in Scheduler.
  std::vector<TransferCommand> take_transfer_commands();
  void guide(Guidance& guidance);
  [[nodiscard]] bool needs_output_first() const;
  [[nodiscard]] Seconds wait_for_masks() const;

  /// The next step, which the caller must launch: a plan for each replica, or null for one with nothing to
  /// run. Empty if none has anything.
  std::span<const StepPlan* const> schedule();
  /// As in Scheduler.
  void update_from_output(StepResult result, std::vector<Output>& outputs);

  [[nodiscard]] int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  [[nodiscard]] bool idle() const {
    return in_flight_.empty() && std::ranges::all_of(schedulers_, &Scheduler::idle);
  }
  [[nodiscard]] EngineStats stats() const;

 private:
  std::deque<Scheduler> schedulers_;
  std::vector<int64_t> requests_;  // That each has been given.
  std::deque<std::vector<const StepPlan*>> in_flight_;
  int64_t steps_ = 0;
  int64_t experts_touched_ = 0;
};

}  // namespace shunter
