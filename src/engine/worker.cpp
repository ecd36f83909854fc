#include "engine/worker.h"

#include <utility>

namespace shunter {
namespace {

/// Each turn either queues a step or lands one.
void run_steps(Mailbox& mailbox, Scheduler& scheduler, Executor& executor) {
  Commands commands;
  std::vector<Output> outputs;
  while (mailbox.receive(commands, scheduler.idle())) {
    for (auto& sequence : commands.arrivals) scheduler.add(std::move(sequence));
    for (const RequestId request : commands.cancellations) scheduler.cancel(request);

    // Finished tokens never wait behind a launch, which on the CPU lasts as long as its step.
    const bool in_flight = scheduler.steps_in_flight() > 0;
    const StepPlan* plan = in_flight && executor.oldest_is_done() ? nullptr : scheduler.schedule();
    if (plan == nullptr && in_flight) scheduler.land(executor.collect(), outputs);
    mailbox.publish(outputs, scheduler.stats());
    if (plan != nullptr) executor.launch(*plan);
  }
  // The device must be done with its memory before that is freed.
  while (scheduler.steps_in_flight() > 0) scheduler.land(executor.collect(), outputs);
}

void serve(const std::shared_ptr<Mailbox>& mailbox, std::unique_ptr<Scheduler> scheduler,
           std::unique_ptr<Executor> executor) {
  try {
    run_steps(*mailbox, *scheduler, *executor);
  } catch (const std::exception& error) {
    mailbox->fail(error.what());
  }
  executor.reset();
}

}  // namespace

Worker::Worker(std::shared_ptr<Mailbox> mailbox, std::unique_ptr<Scheduler> scheduler,
               std::unique_ptr<Executor> executor, Seconds patience)
    : mailbox_(std::move(mailbox)), patience_(patience) {
  std::packaged_task task(serve);
  ended_ = task.get_future();
  thread_ = std::thread(std::move(task), mailbox_, std::move(scheduler), std::move(executor));
}

Worker::~Worker() {
  mailbox_->close();
  if (ended_.wait_for(patience_) == std::future_status::ready) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

}  // namespace shunter
