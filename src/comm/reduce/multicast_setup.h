#pragma once

#include "comm/node_memory.h"
#include "comm/reduce/plan.h"

namespace shunter::comm {

/// Gives an all-reduce's heaps a multicast address, if every rank of the group can have one that gives the
/// right sums. Otherwise rank 0 says why in one line. All ranks make each call together.
class MulticastSetup {
 public:
  MulticastSetup(const GroupState& group, ReducePlan& plan, bool wanted);

  /// In the way that multicast needs, while it is still to be had.
  NodeMemory allocate_heaps();
  /// Once the plan has its pointers. Fills in `all_heaps` and returns what keeps it valid, or returns null.
  std::unique_ptr<Multicast> finish(int max_tokens);

 private:
  [[nodiscard]] Reach shareable_reach() const {
    return group_.reach == Reach::kProcess ? Reach::kHost : group_.reach;
  }
  /// Gives multicast up if `work` throws, which it must do on all ranks or on none.
  void attempt(const std::function<void()>& work);
  void bind();
  [[nodiscard]] Bytes sum_samples(ReduceForm form, int tokens) const;

  const GroupState& group_;
  ReducePlan& plan_;
  int64_t heap_bytes_;
  std::unique_ptr<Multicast> multicast_;
};

}  // namespace shunter::comm
