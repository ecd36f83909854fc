#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "transfer/state.h"

namespace shunter::transfer {

/// A bounded pool of operations, and the queue that takes them from any thread to the polling thread.
/// Both are lock-free.
class Submissions {
 public:
  explicit Submissions(int capacity);

  /// Null if all are in use. The one released last comes first, so few are ever warmed.
  Operation* acquire();
  void release(Operation& operation);

  void push(Operation& operation);
  /// In the order pushed.
  Chain<Operation> take_all();

 private:
  std::vector<std::unique_ptr<Operation>> operations_;  ///< Each is made on first use.
  std::vector<std::atomic<uint32_t>> next_free_;
  /// The first free slot, and in the upper half a count of changes, which exposes a slot that left and
  /// returned.
  alignas(64) std::atomic<uint64_t> free_ = 0;
  alignas(64) std::atomic<Operation*> newest_ = nullptr;
};

}  // namespace shunter::transfer
