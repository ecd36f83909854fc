#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "transfer/core/state.h"

namespace shunter::transfer {

/// A bounded pool of operations, and the queue that takes them from any thread to the polling thread.
/// Both are lock-free.
class SubmissionQueue {
 public:
  explicit SubmissionQueue(int capacity);

  /// Returns null if all operations are in use. The last one released is reused first, so few are ever
  /// allocated.
  Operation* acquire();
  void release(Operation& operation);

  void push(Operation& operation);
  /// Returns the queued operations in the order in which they were pushed.
  IntrusiveQueue<Operation> take_all();

 private:
  std::vector<std::unique_ptr<Operation>> operations_;  ///< Each is allocated on first use.
  std::vector<std::atomic<uint32_t>> next_free_;
  /// The lower half is the first free slot. The upper half counts changes, which guards against ABA.
  alignas(64) std::atomic<uint64_t> free_ = 0;
  alignas(64) std::atomic<Operation*> newest_ = nullptr;
};

}  // namespace shunter::transfer
