#include "engine/executor/request_queue.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <iterator>
#include <unordered_map>
#include <utility>

#include "base/check.h"

namespace shunter {
namespace {

constexpr Seconds kLongestWait{1e9};  // A longer wait would overflow the clock.

int64_t bytes_of(const Output& output) {
  return static_cast<int64_t>(sizeof(output) + std::span(output.logits).size_bytes());
}

}  // namespace

RequestQueue::RequestQueue(const QueueLimits& limits)
    : limits_(limits), ready_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  require_system(static_cast<bool>(ready_), "the engine cannot make an eventfd");
}

std::vector<RequestId> RequestQueue::submit(std::vector<Sequence> sequences) {
  require<InvalidInput>(std::ssize(sequences) <= limits_.waiting_requests, sequences.size(),
                        " requests came at once, but the queue holds at most ", limits_.waiting_requests);
  // Sequences that share a prompt have their tokens at one address.
  std::unordered_map<const std::vector<int32_t>*, std::shared_ptr<void>> prompts;
  int64_t tokens = 0;
  for (const Sequence& sequence : sequences) {
    if (prompts.try_emplace(&sequence.text.tokens()).second) tokens += sequence.known_length();
  }
  const std::scoped_lock lock(mutex_);
  require_health();
  const int64_t waiting = stats_.waiting + std::ssize(inputs_.arrivals);
  require<Overloaded>(waiting + std::ssize(sequences) <= limits_.waiting_requests,
                      "the queue has no room for ", sequences.size(), " more: ", waiting,
                      " requests are waiting, and the limit is ", limits_.waiting_requests);
  const int64_t queued = *waiting_tokens_;
  require<Overloaded>(queued == 0 || queued + tokens <= limits_.waiting_tokens, "the queue has no room for ",
                      tokens, " more prompt tokens: ", queued, " are waiting, and max_waiting_tokens is ",
                      limits_.waiting_tokens);
  *waiting_tokens_ += tokens;
  for (auto& [prompt, share] : prompts)
    share = {nullptr,
             [total = waiting_tokens_, count = std::ssize(*prompt)](void* /*none*/) { *total -= count; }};
  std::vector<RequestId> ids;
  for (Sequence& sequence : sequences) {
    sequence.waiting_tokens = prompts[&sequence.text.tokens()];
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

void RequestQueue::set_paused(PauseChange change) {
  const std::scoped_lock lock(mutex_);
  if (failure_ || closed_ || change.request >= next_id_) return;
  inputs_.pause_changes.push_back(change);
  inputs_came_.notify_one();
}

bool RequestQueue::reset_prefix_cache(bool keeps_host_tier) {
  const auto reset = std::make_shared<CacheReset>(CacheReset{.keeps_host_tier = keeps_host_tier});
  std::unique_lock lock(mutex_);
  require_health();
  inputs_.resets.push_back(reset);
  inputs_came_.notify_one();
  // The loop waits only for steps and copies, which fail the engine at deadlines of their own.
  await(outputs_came_, lock, kLongestWait, [&] { return reset->answer.has_value(); });
  require_health();
  return reset->answer.value_or(false);
}

void RequestQueue::answer(CacheReset& reset, bool succeeded) {
  const std::scoped_lock lock(mutex_);
  reset.answer = succeeded;
  outputs_came_.notify_all();
}

void RequestQueue::report_copies(const CopyProgress& progress) {
  const std::scoped_lock lock(mutex_);
  inputs_.copy_progress.push_back(progress);
  inputs_came_.notify_one();
}

void RequestQueue::wake_loop() {
  const std::scoped_lock lock(mutex_);
  loop_is_woken_ = true;
  inputs_came_.notify_one();
}

std::vector<HandoffEvent> RequestQueue::poll_handoffs(Seconds timeout) {
  std::unique_lock lock(mutex_);
  await(events_came_, lock, timeout, [&] { return !events_.empty(); });
  if (events_.empty()) require_health();
  std::vector<HandoffEvent> events = std::exchange(events_, {});
  update_readiness();
  return events;
}

void RequestQueue::announce(HandoffEvent event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(std::move(event));
  update_readiness();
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
  if (outputs_are_full()) {
    loop_is_woken_ = true;
    inputs_came_.notify_one();
  }
  std::vector<Output> outputs = std::exchange(outputs_, {});
  output_bytes_ = 0;
  update_readiness();
  return outputs;
}

bool RequestQueue::has_room_for_outputs() const {
  const std::scoped_lock lock(mutex_);
  return !outputs_are_full();
}

bool RequestQueue::outputs_are_full() const {
  return output_bytes_ / int64_t{sizeof(Output)} >= limits_.outputs;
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
  await(inputs_came_, lock, timeout, [&] { return !inputs_.empty() || loop_is_woken_; });
  loop_is_woken_ = false;
  inputs = std::exchange(inputs_, {});
  stats_.waiting += static_cast<int>(inputs.arrivals.size());
  return !closed_ && !failure_;
}

void RequestQueue::publish(std::vector<Output>& outputs, const EngineStats& stats) {
  int64_t bytes = 0;
  for (const Output& output : outputs) bytes += bytes_of(output);
  {
    const std::scoped_lock lock(mutex_);
    stats_ = stats;
    if (outputs.empty()) return;
    if (outputs_.empty()) {
      outputs_.swap(outputs);
    } else {
      std::ranges::move(outputs, std::back_inserter(outputs_));
    }
    output_bytes_ += bytes;
    update_readiness();
  }
  outputs_came_.notify_all();
  outputs.clear();
}

void RequestQueue::fail(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = cause;
  wake_all();
}

void RequestQueue::update_readiness() {
  const bool ready = !outputs_.empty() || !events_.empty() || failure_ || closed_;
  if (ready == std::exchange(is_ready_, ready)) return;
  eventfd_t count = 1;
  ready ? eventfd_write(ready_.number(), count) : eventfd_read(ready_.number(), &count);
}

void RequestQueue::wake_all() {
  update_readiness();
  inputs_came_.notify_one();
  outputs_came_.notify_all();
  events_came_.notify_all();
}

void RequestQueue::require_health() const {
  if (failure_) throw Error("the engine has failed: " + *failure_);
  require(!closed_, "the engine is closed");
}

}  // namespace shunter
