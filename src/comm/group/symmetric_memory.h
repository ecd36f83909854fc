#pragma once

#include "comm/group/group_state.h"

namespace shunter::comm {

/// Symmetric memory: each rank of a node allocates one buffer, and maps those of all the others.
class SymmetricMemory {
 public:
  SymmetricMemory() = default;
  /// The constructor is collective over the whole group. The ranks of a node give the same size and kind of
  /// memory, and the same reach, which is at least the group's.
  SymmetricMemory(const GroupState& group, SharedAllocator& allocator, int64_t bytes, Reach reach);

  [[nodiscard]] const std::shared_ptr<void>& own() const { return buffers_[local_rank_]; }
  /// Returns the buffers' addresses in this process, by local rank.
  [[nodiscard]] std::vector<std::byte*> pointers() const;

 private:
  std::vector<std::shared_ptr<void>> buffers_;
  int local_rank_ = 0;
};

}  // namespace shunter::comm
