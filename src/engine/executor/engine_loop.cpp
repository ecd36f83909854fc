#include "engine/executor/engine_loop.h"

#include <utility>

namespace shunter {
namespace {

/// How often the loop wakes while all requests wait for masks or KV transfers, to check their deadlines.
constexpr Seconds kDeadlineCheckInterval{0.1};

/// Each turn either launches a step or collects one.
void run_steps(RequestQueue& queue, DpScheduler& scheduler, Executor& executor) {
  EngineInputs inputs;
  std::vector<Output> outputs;
  for (Seconds pause{0}; queue.receive(inputs, scheduler.idle() ? Seconds::max() : pause);) {
    for (Sequence& sequence : inputs.arrivals) scheduler.add(std::move(sequence));
    for (const FinishedTransfer& finished : inputs.finished_transfers) scheduler.finish_transfer(finished);
    for (const RequestId request : inputs.reorders) scheduler.reorder(request);
    for (const RequestId request : inputs.cancellations) scheduler.cancel(request);
    for (const PauseChange& change : inputs.pause_changes)
      scheduler.set_paused(change.request, change.paused);
    for (Guidance& guidance : inputs.guidance) scheduler.guide(guidance);

    // Finished tokens go first, and free their slots for the next plan.
    const int in_flight = scheduler.steps_in_flight();
    const bool must_collect =
        in_flight == executor.depth() ||
        (in_flight > 0 && (executor.oldest_is_done() || scheduler.needs_output_first()));
    const Seconds mask_wait = scheduler.wait_for_masks();
    const auto plans = must_collect || mask_wait > Seconds(0) || !queue.has_room_for_outputs()
                           ? std::span<const StepPlan* const>()
                           : scheduler.schedule();
    for (const TransferCommand& transfer_command : scheduler.take_transfer_commands())
      executor.run_transfer_command(transfer_command);
    if (plans.empty() && in_flight > 0) scheduler.update_from_output(executor.collect(), outputs);
    queue.publish(outputs, scheduler.stats());
    if (!plans.empty()) executor.launch(plans);
    const Seconds idle_pause = mask_wait > Seconds(0) ? mask_wait : kDeadlineCheckInterval;
    pause = plans.empty() && in_flight == 0 ? idle_pause : Seconds(0);
  }
  // The device must be done with its memory before that is freed.
  while (scheduler.steps_in_flight() > 0) scheduler.update_from_output(executor.collect(), outputs);
}

void serve(RequestQueue& queue, DpScheduler& scheduler, std::unique_ptr<Executor> executor) {
  try {
    run_steps(queue, scheduler, *executor);
  } catch (const std::exception& error) {
    executor->abort(std::current_exception());
    queue.fail(error.what());
  }
  executor.reset();
}

}  // namespace

EngineLoop::EngineLoop(std::shared_ptr<RequestQueue> queue, std::unique_ptr<DpScheduler> scheduler,
                       std::unique_ptr<Executor> executor, Seconds timeout)
    : queue_(std::move(queue)),
      thread_(timeout,
              [queue = queue_, scheduler = std::move(scheduler), executor = std::move(executor)]() mutable {
                serve(*queue, *scheduler, std::move(executor));
              }) {}

}  // namespace shunter
