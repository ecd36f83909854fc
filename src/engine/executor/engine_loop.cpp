#include "engine/executor/engine_loop.h"

#include <utility>

namespace shunter {
namespace {

/// How often the loop wakes while all requests wait for masks or KV transfers, to check their deadlines.
constexpr Seconds kDeadlineCheckInterval{0.1};

/// While the loop waits for a step it cannot forward masks, so it first waits this long for both at once.
constexpr Seconds kMaskForwardingTime{1};

void serve(RequestQueue& queue, DpScheduler& scheduler, std::unique_ptr<Executor> executor) {
  try {
    for (LoopTurns turns(queue, scheduler, *executor); turns.take_turn();) {
    }
    // The device must be done with its memory before that is freed.
    std::vector<Output> dropped;
    while (scheduler.steps_in_flight() > 0) scheduler.update_from_output(executor->collect(), dropped);
  } catch (const std::exception& error) {
    executor->abort(std::current_exception());
    queue.fail(error.what());
  }
  executor.reset();
}

}  // namespace

bool LoopTurns::take_turn() {
  if (!queue_.receive(inputs_, scheduler_.idle() ? Seconds::max() : pause_)) return false;
  const bool changed = apply_inputs();

  // Finished tokens go first, and free their slots for the next plan.
  const int in_flight = scheduler_.steps_in_flight();
  const bool must_collect =
      in_flight == executor_.depth() ||
      (in_flight > 0 && (executor_.oldest_is_done() || scheduler_.needs_output_first()));
  const Seconds mask_wait = scheduler_.wait_for_masks();
  const bool may_plan = !must_collect && mask_wait == Seconds(0) && queue_.has_room_for_outputs();
  const auto plans = may_plan ? scheduler_.schedule() : std::span<const StepPlan* const>();
  send_copies();
  for (const TransferCommand& transfer_command : scheduler_.take_transfer_commands())
    executor_.run_transfer_command(transfer_command);

  const bool waits = plans.empty() && in_flight > 0;
  const bool forwards_masks = waits && scheduler_.expects_late_masks() && !executor_.oldest_is_done() &&
                              !forwards_masks_until_.passed();
  const bool collects = waits && !forwards_masks;
  if (collects) {
    scheduler_.update_from_output(executor_.collect(), outputs_);
    send_copies();
  }
  if (changed || may_plan || collects) queue_.publish(outputs_, scheduler_.stats());
  if (!plans.empty()) executor_.launch(plans);
  answer_resets();

  if (collects || !plans.empty()) {
    forwards_masks_until_ = Deadline(kMaskForwardingTime);
    pause_ = Seconds(0);
  } else {
    pause_ = mask_wait > Seconds(0) ? mask_wait : kDeadlineCheckInterval;
  }
  return true;
}

bool LoopTurns::apply_inputs() {
  std::vector<LateMasks> late_masks;
  for (Guidance& guidance : inputs_.guidance) {
    if (std::optional<LateMasks> late = scheduler_.guide(std::move(guidance)))
      late_masks.push_back(std::move(*late));
  }
  if (!late_masks.empty()) executor_.send_masks(std::move(late_masks));
  inputs_.guidance.clear();

  for (const CopyProgress& progress : inputs_.copy_progress) scheduler_.on_copies(progress);
  for (Sequence& sequence : inputs_.arrivals) scheduler_.add(std::move(sequence));
  for (const FinishedTransfer& finished : inputs_.finished_transfers) scheduler_.finish_transfer(finished);
  for (const RequestId request : inputs_.reorders) scheduler_.reorder(request);
  for (const RequestId request : inputs_.cancellations) scheduler_.cancel(request);
  for (const PauseChange& change : inputs_.pause_changes)
    scheduler_.set_paused(change.request, change.paused);
  for (const std::shared_ptr<CacheReset>& reset : inputs_.resets) {
    scheduler_.reset_prefix_cache(reset->keeps_host_tier) ? resets_.push_back(reset)
                                                          : queue_.answer(*reset, false);
  }
  const bool changed = !inputs_.empty();
  inputs_ = {};
  return changed;
}

void LoopTurns::send_copies() {
  scheduler_.take_copy_commands(copy_commands_);
  for (const CopyCommand& command : copy_commands_) executor_.run_copies(command);
  copy_commands_.clear();
}

void LoopTurns::answer_resets() {
  // New requests could keep copies under way for ever.
  if (resets_.empty() || (scheduler_.has_open_copies() && scheduler_.idle())) return;
  for (const std::shared_ptr<CacheReset>& reset : std::exchange(resets_, {})) queue_.answer(*reset, true);
}

EngineLoop::EngineLoop(std::shared_ptr<RequestQueue> queue, std::unique_ptr<DpScheduler> scheduler,
                       std::unique_ptr<Executor> executor, Seconds timeout)
    : queue_(std::move(queue)),
      thread_(timeout,
              [queue = queue_, scheduler = std::move(scheduler), executor = std::move(executor)]() mutable {
                serve(*queue, *scheduler, std::move(executor));
              }) {}

}  // namespace shunter
