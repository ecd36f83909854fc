#include "engine/executor/request_queue.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/check.h"

namespace shunter {
namespace {

constexpr Seconds kLongestWait{1e9};  // A longer wait would overflow the clock.

}  // namespace

std::vector<RequestId> RequestQueue::submit(std::vector<Sequence> sequences) {
  require<InvalidInput>(std::ssize(sequences) <= max_waiting_, sequences.size(),
                        " requests came at once, but the queue holds at most ", max_waiting_);
  const std::scoped_lock lock(mutex_);
  require_health();
  const int64_t waiting = stats_.waiting + std::ssize(inputs_.arrivals);
  require<Overloaded>(waiting + std::ssize(sequences) <= max_waiting_, "the queue has no room for ",
                      sequences.size(), " more: ", waiting, " requests are waiting, and the limit is ",
                      max_waiting_);
  std::vector<RequestId> ids;
  for (Sequence& sequence : sequences) {
    sequence.id = next_id_++;
    ids.push_back(sequence.id);
    inputs_.arrivals.push_back(std::move(sequence));
  }
  inputs_came_.notify_one();
  return ids;
}

void RequestQueue::cancel(RequestId request) {
  const std::scoped_lock lock(mutex_);
  // An id that is yet to be given out must not cancel the request that will get it.
  if (failure_ || request >= next_id_) return;
  inputs_.cancellations.push_back(request);
  inputs_came_.notify_one();
}

void RequestQueue::reorder(RequestId request) {
  const std::scoped_lock lock(mutex_);
  if (failure_ || request >= next_id_) return;
  inputs_.reorders.push_back(request);
  inputs_came_.notify_one();
}

void RequestQueue::guide(Guidance guidance) {
  const std::scoped_lock lock(mutex_);
  if (failure_ || closed_) return;
  inputs_.guidance.push_back(std::move(guidance));
  inputs_came_.notify_one();
}

std::vector<HandoffEvent> RequestQueue::poll_handoffs(Seconds timeout) {
  std::unique_lock lock(mutex_);
  await(events_came_, lock, timeout, [&] { return !events_.empty(); });
  if (events_.empty()) require_health();
  return std::exchange(events_, {});
}

void RequestQueue::announce(HandoffEvent event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(std::move(event));
  events_came_.notify_all();
}

void RequestQueue::finish_transfer(const FinishedTransfer& finished) {
  const std::scoped_lock lock(mutex_);
  inputs_.finished_transfers.push_back(finished);
  inputs_came_.notify_one();
}

std::vector<Output> RequestQueue::poll(Seconds timeout) {
  std::unique_lock lock(mutex_);
  await(outputs_came_, lock, timeout, [&] { return !outputs_.empty(); });
  if (outputs_.empty()) require_health();
  return std::exchange(outputs_, {});
}

bool RequestQueue::wait_until_closed(Seconds timeout) {
  std::unique_lock lock(mutex_);
  await(outputs_came_, lock, timeout, [] { return false; });
  if (failure_) require_health();
  return closed_;
}

void RequestQueue::await(std::condition_variable& change, std::unique_lock<std::mutex>& lock, Seconds timeout,
                         const std::function<bool()>& happened) {
  if (!(timeout > Seconds(0))) return;  // The negation makes a NaN end the wait too.
  change.wait_for(lock, std::min(timeout, kLongestWait), [&] { return happened() || failure_ || closed_; });
}

EngineStats RequestQueue::stats() const {
  const std::scoped_lock lock(mutex_);
  EngineStats stats = stats_;
  stats.waiting += static_cast<int>(inputs_.arrivals.size());
  return stats;
}

void RequestQueue::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  wake_all();
}

bool RequestQueue::receive(EngineInputs& inputs, Seconds timeout) {
  std::unique_lock lock(mutex_);
  await(inputs_came_, lock, timeout, [&] { return !inputs_.empty(); });
  inputs = std::exchange(inputs_, {});
  stats_.waiting += static_cast<int>(inputs.arrivals.size());
  return !closed_ && !failure_;
}

void RequestQueue::publish(std::vector<Output>& outputs, const EngineStats& stats) {
  {
    const std::scoped_lock lock(mutex_);
    stats_ = stats;
    if (outputs.empty()) return;
    std::ranges::move(outputs, std::back_inserter(outputs_));
  }
  outputs_came_.notify_all();
  outputs.clear();
}

void RequestQueue::fail(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = cause;
  wake_all();
}

void RequestQueue::wake_all() {
  inputs_came_.notify_one();
  outputs_came_.notify_all();
  events_came_.notify_all();
}

void RequestQueue::require_health() const {
  if (failure_) throw Error("the engine has failed: " + *failure_);
  require(!closed_, "the engine is closed");
}

}  // namespace shunter
