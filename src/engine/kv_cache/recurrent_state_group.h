#pragma once

#include <unordered_map>

#include "engine/kv_cache/cache_group.h"

namespace shunter {

/// The snapshots of linear-attention layers. Their state cannot be cut back to a prefix as pages can, so a
/// sequence resumes only where an earlier one left a copy of it. Each copy takes one row, after the slots'
/// rows. The least recently used row is overwritten, unless an eviction has made one useless.
///
/// Steps run in order, so a later step may read or overwrite a row as soon as its writing is planned. Within
/// one step a row is either read or written.
class RecurrentStateGroup final : public CacheGroup {
 public:
  /// `index` and `step`, the number of the step that is being planned, must outlive it.
  RecurrentStateGroup(int first_row, int rows, const PrefixIndex& index, const int64_t& step)
      : index_(index), step_(step), first_row_(first_row), rows_(rows) {}

  [[nodiscard]] size_t resumable_pages(std::span<const CachedPage> prefix) const override;
  [[nodiscard]] int64_t ready_step(std::span<const CachedPage> prefix) const override;
  void allocate(KvAllocation& allocation, const AllocationRequest& request) override;
  void withdraw(const KvAllocation& allocation) override;

  [[nodiscard]] bool has_snapshot(PrefixId prefix) const { return row_of_prefix_.contains(prefix); }
  /// See `KvCacheManager::plan_snapshots`.
  Snapshots plan(KvAllocation& allocation, TokenView text, int begin, int end);
  /// Frees the snapshot of a prefix that has lost its last page, since no lookup can reach it.
  void on_evicted(PrefixId prefix);

 private:
  struct Row {
    PrefixId prefix = 0;
    int64_t written_step = 0;
    int64_t used_step = 0;
    PageHash hash = 0;
  };

  /// The row to which this step must write the state after `length` tokens, or 0 if it need not or cannot.
  int take(KvAllocation& allocation, TokenView text, int length);
  void clear(Row& row);

  const PrefixIndex& index_;
  const int64_t& step_;
  int first_row_;
  std::vector<Row> rows_;
  std::unordered_map<PrefixId, int> row_of_prefix_;  // The values index `rows_`.
};

}  // namespace shunter
