#include "engine/worker.h"

#include <utility>

namespace shunter {
namespace {

/// Each turn either queues a step or lands one.
void run_steps(Mailbox& mailbox, Replicas& replicas, Executor& executor) {
  Commands commands;
  std::vector<Output> outputs;
  while (mailbox.receive(commands, replicas.idle())) {
    for (auto& sequence : commands.arrivals) replicas.add(std::move(sequence));
    for (const RequestId request : commands.cancellations) replicas.cancel(request);

    // Finished tokens go first, and free their slots for the next plan.
    const int in_flight = replicas.steps_in_flight();
    const bool must_land = in_flight == executor.depth() || (in_flight > 0 && executor.oldest_is_done());
    const auto plans = must_land ? std::span<const StepPlan* const>() : replicas.schedule();
    if (plans.empty() && in_flight > 0) replicas.land(executor.collect(), outputs);
    mailbox.publish(outputs, replicas.stats());
    if (!plans.empty()) executor.launch(plans);
  }
  // The device must be done with its memory before that is freed.
  while (replicas.steps_in_flight() > 0) replicas.land(executor.collect(), outputs);
}

void serve(const std::shared_ptr<Mailbox>& mailbox, std::unique_ptr<Replicas> replicas,
           std::unique_ptr<Executor> executor) {
  try {
    run_steps(*mailbox, *replicas, *executor);
  } catch (const std::exception& error) {
    mailbox->fail(error.what());
  }
  executor.reset();
}

}  // namespace

Worker::Worker(std::shared_ptr<Mailbox> mailbox, std::unique_ptr<Replicas> replicas,
               std::unique_ptr<Executor> executor, Seconds patience)
    : mailbox_(std::move(mailbox)), patience_(patience) {
  std::packaged_task task(serve);
  ended_ = task.get_future();
  thread_ = std::thread(std::move(task), mailbox_, std::move(replicas), std::move(executor));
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
