#include "transfer/core/immediate_counters.h"

#include "base/check.h"
#include "transfer/core/core.h"

namespace shunter::transfer {

void ImmediateCounters::mark_changed(uint32_t immediate, Counter& counter) {
  if (!std::exchange(counter.changed, true)) changed_.push_back(immediate);
}

void ImmediateCounters::arrive(uint32_t immediate) {
  Counter& counter = counters_[immediate];
  ++counter.unused;
  ++core_.statistics.immediates;
  if (counter.waiting.front() != nullptr) mark_changed(immediate, counter);
}

void ImmediateCounters::expect(Operation& expectation) {
  Counter& counter = counters_[*expectation.immediate];
  counter.waiting.push_back(expectation);
  mark_changed(*expectation.immediate, counter);
}

void ImmediateCounters::fail(Operation& expectation, Outcome outcome, const std::string& reason) {
  Counter& counter = counters_[*expectation.immediate];
  counter.waiting.remove(expectation);
  mark_changed(*expectation.immediate, counter);
  Core::record_failure(expectation, outcome, expectation.peer,
                       text(counter.unused, " of ", expectation.count, " came, and ", reason));
  core_.finish(expectation);
}

bool ImmediateCounters::settle() {
  if (changed_.empty()) return false;
  std::optional<Readers> flushed;
  for (const uint32_t immediate : changed_) {
    Counter& counter = counters_[immediate];
    counter.changed = false;
    while (counter.waiting.front() != nullptr && counter.waiting.front()->count <= counter.unused) {
      Operation& expectation = *counter.waiting.pop();
      if (flushed < expectation.readers) core_.regions.flush_nic_writes(flushed.emplace(expectation.readers));
      counter.unused -= expectation.count;
      if (expectation.flag.host) expectation.flag.store(expectation.flag_value);
      core_.finish(expectation);
    }
    if (counter.unused == 0 && counter.waiting.front() == nullptr) counters_.erase(immediate);
  }
  changed_.clear();
  return true;
}

int64_t ImmediateCounters::reset(uint32_t immediate) {
  Counter& counter = counters_[immediate];
  while (Operation* expectation = counter.waiting.front()) {
    fail(*expectation, Outcome::kCancelled, "the counter was reset");
  }
  mark_changed(immediate, counter);
  return std::exchange(counter.unused, 0);
}

}  // namespace shunter::transfer
