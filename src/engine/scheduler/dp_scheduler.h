#pragma once

#include <algorithm>
#include <deque>

#include "engine/scheduler/scheduler.h"

namespace shunter {

/// Holds one Scheduler for each DP rank. It gives each request to one of them for good, and joins their plans
/// into steps that all take together. A method without a comment does what Scheduler's does.
class DpScheduler {
 public:
  DpScheduler(int count, const Capacity& capacity, const CacheSettings& cache = {},
              const KvTransferSettings& kv_transfer = {}, const HostTierShape& host_tier = {});

  void add(Sequence sequence);
  void cancel(RequestId id);
  void set_paused(RequestId id, bool paused);
  void reorder(RequestId id);
  void finish_transfer(const FinishedTransfer& finished);
  std::vector<TransferCommand> take_transfer_commands();
  std::optional<LateMasks> guide(Guidance guidance);

  /// Appends the host tier's new copies. The caller must run them before it launches the next step.
  void take_copy_commands(std::vector<CopyCommand>& commands);
  void on_copies(const CopyProgress& progress);
  [[nodiscard]] bool has_open_copies() const;
  /// See `Engine::reset_prefix_cache`. Its stores may still be open.
  bool reset_prefix_cache(bool keeps_host_tier);

  /// Whether a step in flight was launched before some of its masks had come.
  [[nodiscard]] bool expects_late_masks() const;
  // Sequences that cannot run ahead of their masks would each get only every other step. If there are no
  // others to be slowed, these two have a step end, and its masks come, before the next is planned.
  [[nodiscard]] bool needs_output_first() const;
  [[nodiscard]] Seconds wait_for_masks() const;

  /// Plans the next step, which the caller must launch. A DP rank with nothing to run has a null plan, and
  /// the result is empty if all have.
  std::span<const StepPlan* const> schedule();
  void update_from_output(StepResult result, std::vector<Output>& outputs);

  [[nodiscard]] int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  [[nodiscard]] bool idle() const {
    return in_flight_.empty() && std::ranges::all_of(schedulers_, &Scheduler::idle);
  }
  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] SchedulerWork work() const;

 private:
  struct InFlightStep {
    std::vector<const StepPlan*> plans;
    bool has_masks = false;
    bool has_late_masks = false;
  };

  /// Returns null if the request is unknown or has ended.
  Scheduler* owner_of(RequestId id);
  [[nodiscard]] bool steps_follow_masks() const;

  Capacity capacity_;
  std::shared_ptr<SequenceDirectory> directory_ = std::make_shared<SequenceDirectory>();
  std::vector<std::shared_ptr<HostTier>> pools_;  // Consecutive DP ranks share each.
  std::deque<Scheduler> schedulers_;
  DraftPolicy draft_policy_{capacity_};
  std::vector<int64_t> requests_;  // How many requests each has been given.
  std::deque<InFlightStep> in_flight_;
  int64_t steps_ = 0;
  int64_t experts_touched_ = 0;
};

}  // namespace shunter
