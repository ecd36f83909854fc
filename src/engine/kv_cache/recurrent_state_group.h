#pragma once

#include "engine/kv_cache/cache_group.h"
#include "engine/kv_cache/snapshot_pool.h"

namespace shunter {

/// The length of the snapshot that the turn after a prompt of `tokens` is likeliest to resume from, or 0.
int prompt_snapshot_length(int tokens);

/// The snapshots of layers that keep state in a sequence's slot, such as linear attention. That state cannot
/// be cut back to a prefix as pages can, so a sequence resumes only where an earlier one left a copy of it.
/// Each copy takes one row, after the slots' rows. This class places the copies, and SnapshotPool keeps them.
class RecurrentStateGroup final : public CacheGroup {
 public:
  /// `index` and `step`, the number of the step that is being planned, must outlive it.
  RecurrentStateGroup(int first_row, int rows, const PrefixIndex& index, const int64_t& step)
      : index_(index), step_(step), pool_(first_row, rows, step, index.report()) {}

  [[nodiscard]] size_t resumable_pages(std::span<const CachedPage> prefix) const override;
  [[nodiscard]] int64_t ready_step(std::span<const CachedPage> prefix) const override;
  /// If `request.reused` ends where there is no snapshot, the caller must bring the state to the slot.
  void allocate(KvAllocation& allocation, const AllocationRequest& request) override;
  void withdraw(const KvAllocation& allocation) override;
  void free(const KvAllocation& allocation) override;

  // These are described in KvCacheManager.
  Snapshots plan_prefill(KvAllocation& allocation, TokenView text, int begin, int end);
  SnapshotTarget plan_decode(KvAllocation& allocation, int least, int most, int batch);
  void finish_decode(KvAllocation& allocation, TokenView text, bool is_written, int64_t step);
  void hold_for_transfer(KvAllocation& allocation, TokenView text, int length, int64_t finished_steps);
  void finish_transfer(KvAllocation& allocation, TokenView text, bool is_written);
  /// Sets `KvAllocation::transferred_snapshot` aside for a sequence that a prefiller will fill.
  void reserve_for_transfer(KvAllocation& allocation, TokenView text);
  /// Frees the snapshot of a prefix that has lost its last page, since no lookup can reach it.
  void on_evicted(PrefixId prefix);

  [[nodiscard]] bool has_snapshot(PrefixId prefix) const { return pool_.find(prefix) != 0; }
  /// The last step that writes the snapshot in `row`. It may still be in flight.
  [[nodiscard]] int64_t written_step(int row) const { return pool_.at(row).written_step; }
  /// The host tier listens to it.
  SnapshotPool& pool() { return pool_; }

 private:
  using Tier = SnapshotPool::Tier;

  /// Makes `row`, the snapshot after `prefix`, the one that stands for its conversation.
  void keep_prompt_end(int row, std::span<const CachedPage> prefix);
  [[nodiscard]] bool still_holds(const TakenSnapshot& taken) const;

  const PrefixIndex& index_;
  const int64_t& step_;
  SnapshotPool pool_;
};

}  // namespace shunter
