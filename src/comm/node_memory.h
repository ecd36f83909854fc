#pragma once

#include "comm/group_state.h"

namespace shunter::comm {

/// One buffer for each rank of a node, and all of them mapped by each.
class NodeMemory {
 public:
  NodeMemory() = default;
  /// All of the group's ranks call it together. Those of a node give the same size and kind of memory, and
  /// the same reach, which is at least the group's.
  NodeMemory(const GroupState& group, SharedAllocator& allocator, int64_t bytes, Reach reach);

  [[nodiscard]] const std::shared_ptr<void>& own() const { return buffers_[mate_]; }
  /// By mate.
  [[nodiscard]] std::vector<std::byte*> pointers() const;

 private:
  std::vector<std::shared_ptr<void>> buffers_;
  int mate_ = 0;
};

}  // namespace shunter::comm
