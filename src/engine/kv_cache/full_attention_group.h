#pragma once

#include <list>

#include "engine/kv_cache/cache_group.h"

namespace shunter {

/// The pool of pages for layers that attend to every earlier token. Sequences that start alike share pages.
/// A committed page stays in the index after its last holder has gone, until its memory is needed.
class FullAttentionGroup final : public CacheGroup {
 public:
  /// `index` and `step`, the number of the step that is being planned, must outlive it.
  FullAttentionGroup(int pages, PrefixIndex& index, const int64_t& step);

  [[nodiscard]] size_t resumable_pages(std::span<const CachedPage> prefix) const override {
    return prefix.size();
  }
  [[nodiscard]] int64_t ready_step(std::span<const CachedPage> prefix) const override;
  [[nodiscard]] bool has_room(const AllocationRequest& request) const override {
    return missing_pages(request) <= 0;
  }
  void allocate(KvAllocation& allocation, const AllocationRequest& request) override;
  bool grow(KvAllocation& allocation, int tokens) override;
  void commit(KvAllocation& allocation, TokenView text, int written) override;
  void withdraw(const KvAllocation& allocation) override;
  void free(const KvAllocation& allocation) override;

  /// Lists an allocation's pages up to `end`, which a copy fills and no step.
  void list_restored(KvAllocation& allocation, TokenView text, int end) { list(allocation, text, end, 0); }

  /// The pages that no sequence holds, in the order in which they will be taken.
  [[nodiscard]] const std::list<int32_t>& free_pages() const { return free_; }
  [[nodiscard]] const std::list<int32_t>& held_pages() const { return held_; }
  [[nodiscard]] int pages_in_use() const { return static_cast<int>(held_.size()); }
  /// How many more pages must be free for `request`. It is not positive if there is room.
  [[nodiscard]] int missing_pages(const AllocationRequest& request) const;

 private:
  struct Page {
    int holders = 0;
    std::list<int32_t>::iterator node;  // It is in `held_` or `free_`. Splicing it across allocates nothing.
  };

  void list(KvAllocation& allocation, TokenView text, int end, int64_t written_step);
  void hold(KvAllocation& allocation, int32_t page);
  /// Makes a cached page the most recently used, if no sequence holds it.
  void touch(int32_t page);

  PrefixIndex& index_;
  const int64_t& step_;
  std::vector<Page> pages_;
  std::list<int32_t> held_;
  std::list<int32_t> free_;  // Blank pages come first, and then cached ones from the least recently used.
};

}  // namespace shunter
