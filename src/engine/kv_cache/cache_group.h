#pragma once

#include <span>
#include <utility>
#include <vector>

#include "engine/kv_cache/copy_job.h"
#include "engine/kv_cache/prefix_index.h"

namespace shunter {

/// A snapshot that a sequence has left. Its row may have gone to another since.
struct TakenSnapshot {
  int row;
  PrefixId prefix;
  int length;
  bool is_of_answer = false;
};

/// What one sequence holds of the cache. Only the KvCacheManager and its groups change it.
struct KvAllocation {
  int slot = 0;                 // The sequence's row of token history, and of recurrent state.
  int reused_pages = 0;         // How many leading pages came from the prefix cache.
  int64_t ready_step = 0;       // The last step that writes what was reused. It may still be in flight.
  bool withdrawn = false;       // Nothing that this sequence computes is offered to others.
  bool receives_state = false;  // See AllocationLimits.

  // These belong to the host tier. The sequence's next step must wait for the copies in both lists.
  int reused_tokens = 0;               // It is more than `reused_pages` hold if a SavedTail was restored.
  int awaited_blocks = 0;              // About how much those copies moved for it when it was admitted.
  std::vector<CopyId> awaited_loads;   // They fill what it reuses.
  std::vector<CopyId> earlier_copies;  // They still use memory that it will write.

  // These belong to the full-attention group.
  std::vector<int32_t> pages;
  int committed_pages = 0;        // How many leading pages the index has been told of.
  PrefixId committed_prefix = 0;  // The prefix that those pages hold.
  // Where an equal page was listed already: the position, and that page. The later pages are found through
  // it.
  std::vector<std::pair<size_t, int32_t>> equal_pages;

  // These belong to the recurrent-state group.
  int resume_row = 0;             // The snapshot of the state after the reused pages, or 0.
  int matched_tokens = 0;         // The tokens whose pages were cached, with or without a snapshot.
  SnapshotTarget due_snapshot{};  // A row that is set aside for a length that the sequence has yet to pass.
  // The row that a KV transfer writes the prompt's snapshot to, or on a prefiller reads it from.
  SnapshotTarget transferred_snapshot{};
  std::vector<TakenSnapshot> snapshots_taken;
};

/// What a sequence that starts asks of each group.
struct AllocationRequest {
  std::span<const CachedPage> reused;  // The cached prefix from which every group can resume.
  int matched_pages = 0;               // The length of the prefix in the index, which may be longer.
  int tokens = 0;                      // The room to make, counting the reused tokens.
  int spare_pages = 0;                 // The pages that must stay free afterwards.
  CachedPage last_matched;             // The last of those that the device has, if any.
};

/// The cache of all layers of one kind. The defaults suit a group whose memory is the sequence's slot.
class CacheGroup {
 public:
  virtual ~CacheGroup() = default;

  /// The length, in pages, of the longest start of `prefix` from which these layers can resume.
  [[nodiscard]] virtual size_t resumable_pages(std::span<const CachedPage> prefix) const = 0;
  /// The last step that writes what these layers read when they resume after `prefix`, which is not empty.
  [[nodiscard]] virtual int64_t ready_step(std::span<const CachedPage> prefix) const = 0;

  [[nodiscard]] virtual bool has_room(const AllocationRequest& /*request*/) const { return true; }
  /// Every group has room for `request`.
  virtual void allocate(KvAllocation& allocation, const AllocationRequest& request) = 0;
  /// Makes room for `tokens` in all. If it cannot, it keeps what it got and returns false.
  virtual bool grow(KvAllocation& /*allocation*/, int /*tokens*/) { return true; }

  // These three are described in KvCacheManager.
  virtual void commit(KvAllocation& /*allocation*/, TokenView /*text*/, int /*written*/) {}
  virtual void withdraw(const KvAllocation& allocation) = 0;
  virtual void free(const KvAllocation& /*allocation*/) {}
};

}  // namespace shunter
