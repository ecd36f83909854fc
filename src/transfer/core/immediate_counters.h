#pragma once

#include <memory_resource>
#include <unordered_map>

#include "transfer/core/state.h"

namespace shunter::transfer {

class Core;

/// Counts received immediates by value, and completes the expectations that they satisfy.
class ImmediateCounters {
 public:
  explicit ImmediateCounters(Core& core) : core_(core) {}

  void arrive(uint32_t immediate);
  void expect(Operation& expectation);
  /// Fails an expectation that is waiting. Those behind it are served by the next `settle`.
  void fail(Operation& expectation, Outcome outcome, const std::string& reason);
  /// Completes the expectations whose counts are reached. Returns whether any counter had changed.
  bool settle();
  /// Cancels the value's expectations, and returns how many of its immediates were unused.
  int64_t reset(uint32_t immediate);
  /// Forgets every count and expectation.
  void clear() { counters_.clear(); }

 private:
  struct Counter {
    int64_t unused = 0;
    IntrusiveQueue<Operation> waiting;
    bool changed = false;
  };

  void mark_changed(uint32_t immediate, Counter& counter);

  Core& core_;
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::unordered_map<uint32_t, Counter> counters_{&nodes_};  ///< A counter is erased once it is idle.
  std::vector<uint32_t> changed_;
};

}  // namespace shunter::transfer
