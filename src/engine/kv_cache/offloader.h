#pragma once

#include "engine/common/capacity.h"
#include "engine/kv_cache/full_attention_group.h"
#include "engine/kv_cache/host_tier.h"
#include "engine/kv_cache/snapshot_pool.h"

namespace shunter {

/// A DP rank's place in the host tier.
struct HostTierSeat {
  std::shared_ptr<HostTier> tier;  // It is null if there is none.
  int dp_rank = 0;
};

/// What a preempted sequence has beyond its whole pages: the rest of its tokens, and its recurrent state. The
/// host tier drops them when this is destroyed, or sooner if it needs the room.
class SavedTail {
 public:
  SavedTail(std::shared_ptr<HostTier> tier, int length)
      : tier_(std::move(tier)), node_(tier_->tree().add_private()), length_(length) {}
  ~SavedTail() {
    tier_->drop(node_);
    tier_->tree().release(node_);
  }
  SavedTail(const SavedTail&) = delete;
  SavedTail& operator=(const SavedTail&) = delete;

  [[nodiscard]] PrefixNode& node() const { return node_; }
  [[nodiscard]] int length() const { return length_; }

 private:
  std::shared_ptr<HostTier> tier_;
  PrefixNode& node_;
  int length_;
};

/// What the host tier can add to a prefix on the device.
struct HostMatch {
  int matched_pages = 0;  // How far the two tiers have the pages between them, with or without a snapshot.
  int tokens = 0;         // The length from which a sequence can resume, or 0 if the host adds nothing.
  int device_tokens = 0;  // The same for the device alone.
  bool has_tail = false;
  std::vector<HostEntry*> entries;  // The pages after the device's, and then any state.
};

/// Decides what one DP rank's cache copies to and from the host tier, and which copies a step must wait for.
///
/// A store reads only what a finished step has written. It starts ahead of the eviction, so that a step
/// seldom waits: when a sequence ends, and again for the pages that are next to be evicted.
///
/// A tier that is over four times the devices' caches keeps what they have too, which saves storing a page
/// twice. A smaller one counts those as spare, so that the two sizes add up.
class Offloader {
 public:
  struct Device {
    PrefixIndex& index;
    const FullAttentionGroup& pages;
    SnapshotPool* snapshots;  // It is null without recurrent state.
    const int64_t& finished_steps;
    std::vector<CopyId>& row_stores;  // It gets the stores of each snapshot row that is to be overwritten.
  };

  /// It listens to the evictions of `device`, whose members must outlive it.
  Offloader(HostTierSeat seat, const Capacity& capacity, Device device);
  Offloader(const Offloader&) = delete;
  Offloader& operator=(const Offloader&) = delete;

  [[nodiscard]] HostTier& tier() const { return *tier_; }

  /// `on_device` are `text`'s leading pages, of which the device alone can resume after `resumable`.
  [[nodiscard]] HostMatch match(TokenView text, std::span<const CachedPage> on_device, size_t resumable,
                                bool needs_state, const SavedTail* tail) const;
  /// Whether all of a match has been stored. If not, it hurries the stores.
  bool is_ready(const HostMatch& match);
  /// Notes the copies that still use the memory of a new allocation, and starts to load `match`, which was
  /// pinned. The first `on_device` pages were reused.
  void restore(KvAllocation& allocation, TokenView text, int on_device, HostMatch match);
  /// Notes the copies that still use an allocation's pages from `first` on, which it has just taken.
  void claim_pages(KvAllocation& allocation, size_t first);
  /// The allocation's pages from `first` on have been committed.
  void on_committed(const KvAllocation& allocation, TokenView text, int first);

  /// Stores the pages and snapshots of `text` if there is room. The allocation is the one that computed them.
  void offer(const KvAllocation& allocation, TokenView text);
  /// Stores a sequence's slot, and its last page if that is not whole, after `length` tokens.
  std::shared_ptr<SavedTail> save_tail(const KvAllocation& allocation, int length);
  /// Stores the pages that are next to be evicted, if `changed` more have made it worth another look.
  void store_ahead(size_t changed);

  /// Forgets what the allocation has computed, in both tiers. Call it before the groups do.
  void withdraw(const KvAllocation& allocation);
  /// Stores none of the device's pages when they are evicted.
  void forget_pages();

 private:
  /// How soon the device will lose what is stored.
  enum class Need : uint8_t { kLater, kSoon, kNow };

  void store(PrefixNode& node, bool is_state, int32_t source, Need need);
  void store_page(const CachedPage& page, Need need);
  /// Returns false if the page has no snapshot of at least the tier `least`.
  bool store_snapshot(const CachedPage& last_page, SnapshotPool::Tier least, Need need);
  void on_evicted(const CachedPage& page);
  void forget_page(int32_t page);
  /// Adds a job that is still open to `jobs`, and says whether it was.
  bool await(CopyId id, std::vector<CopyId>& jobs);

  std::shared_ptr<HostTier> tier_;
  int dp_rank_;
  Device device_;
  int64_t device_blocks_;  // The blocks that would hold the caches of all DP ranks in the pool.
  std::vector<PrefixNode*> node_of_page_;  // It holds one for each listed page.
  // The last job that uses each page, and each row of state. It may have ended.
  std::vector<CopyId> job_of_page_;
  std::vector<CopyId> job_of_row_;
  size_t changed_pages_ = 0;
};

}  // namespace shunter
