#pragma once

#include <optional>

#include "engine/common/capacity.h"
#include "engine/common/settings.h"
#include "engine/kv_cache/full_attention_group.h"
#include "engine/kv_cache/offloader.h"
#include "engine/kv_cache/recurrent_state_group.h"

namespace shunter {

/// The part of a text that need not be computed again. It never includes the last token, which gives logits.
struct CachedPrefix {
  int tokens = 0;
  int64_t ready_step = 0;  // The last step that writes it, which may still be in flight.
};

struct AllocationLimits {
  int spare_pages = 0;                   // The pages that must stay free afterwards.
  std::optional<int> max_cached_tokens;  // No longer prefix is reused.
  // A prefiller sends any recurrent state, so pages are reused without a snapshot.
  bool receives_state = false;
  const SavedTail* tail = nullptr;  // If it can be restored, nothing is left for a prefiller to send.
};

/// What an allocation lacked, and the state of the cache when it failed.
struct Shortfall {
  int pages = 0;  // 0 if none has failed.
  int pages_in_use = 0;
  int64_t released_pages = 0;
  int matched_pages = 0;
  bool next_page_was_listed = false;
  bool awaits_store = false;  // It lacked no page, but its prefix was still on its way to the host tier.
};

/// Keeps the books of one DP rank's KV cache: its slots, its prefix index, and a group for each kind of
/// layer. It touches no device memory. A prefix is reused only as far as every group can resume from it, with
/// what the host tier adds.
///
/// To add a kind of layer, implement CacheGroup and list it in `groups_`.
class KvCacheManager {
 public:
  KvCacheManager(const Capacity& capacity, const CacheSettings& settings, HostTierSeat host = {});
  KvCacheManager(const KvCacheManager&) = delete;
  KvCacheManager& operator=(const KvCacheManager&) = delete;

  [[nodiscard]] CachedPrefix find_cached_prefix(TokenView text) const;
  /// Guesses `find_cached_prefix`'s tokens from a few hashes. If they are below `least`, it returns 0 after
  /// one lookup.
  [[nodiscard]] int estimate_cached_tokens(TokenView text, int64_t least = 0, bool counts_host = true) const;
  /// Takes a slot, and room for all of `text` and for `Capacity::slack`, reusing its cached prefix. If there
  /// is no room it changes nothing but `shortfall`. Given that again, it fails at once unless enough pages
  /// have been released or more of `text` has been cached.
  std::optional<KvAllocation> allocate(TokenView text, const AllocationLimits& limits = {},
                                       Shortfall* shortfall = nullptr);
  /// Makes room for a sequence of `length` tokens and the slack. Returns false if the cache runs out first.
  bool grow(KvAllocation& allocation, int length);
  /// Offers other sequences the full pages among the first `written` tokens of `text`. The step that is being
  /// planned, or an earlier one, must write them.
  void commit(KvAllocation& allocation, TokenView text, int written);
  [[nodiscard]] bool has_pages_to_commit(const KvAllocation& allocation, int written) const {
    return written / kPageTokens > allocation.committed_pages && prefix_caching_ && !allocation.withdrawn;
  }
  /// The snapshots that this step reads and writes for tokens [begin, end) of `text`, which are committed.
  Snapshots plan_snapshots(KvAllocation& allocation, TokenView text, int begin, int end);
  /// The snapshot that this step must write if it takes a decoding sequence past its length. The step leaves
  /// `least` to `most` tokens cached, and `batch` sequences are running.
  SnapshotTarget plan_decode_snapshot(KvAllocation& allocation, int least, int most, int batch);
  /// Step number `step` has ended, and took the sequence past `KvAllocation::due_snapshot`. It wrote that if
  /// it was asked to. The pages must be committed.
  void finish_decode_snapshot(KvAllocation& allocation, TokenView text, bool is_written, int64_t step);
  /// On a prefiller, makes the snapshot after `length` tokens `KvAllocation::transferred_snapshot`, if there
  /// is one. It is kept until the sequence is freed.
  void hold_snapshot(KvAllocation& allocation, TokenView text, int length, int64_t finished_steps);
  /// On a decoder, the transfer that was to write that snapshot has ended. The pages must be committed.
  void finish_transferred_snapshot(KvAllocation& allocation, TokenView text, bool is_written);
  /// Takes back all that a sequence has offered, and ignores its later commits. What it reused stays cached.
  void withdraw(KvAllocation& allocation);
  /// Leaves `allocation` empty. What it committed stays cached until the memory is needed.
  void free(KvAllocation& allocation);
  /// Ends the planning of a step. Steps are numbered from 1.
  void advance_step() { ++step_; }
  /// The oldest step has ended, and each sequence that it has failed has been withdrawn.
  void finish_step() { ++finished_steps_; }
  /// Evicts every cached page, and stores none of them unless `to_host`.
  void evict_all(bool to_host);

  // These do nothing without a host tier.
  /// Copies a sequence's committed pages and its latest snapshots to the host tier, if that has room.
  void offer_to_host(const KvAllocation& allocation, TokenView text);
  /// Saves what no lookup would find of a sequence that has `length` tokens cached and no step in flight.
  std::shared_ptr<SavedTail> save_tail(const KvAllocation& allocation, int length);
  /// The copies that must end before the step that is being planned writes its snapshots. The caller empties
  /// it.
  std::vector<CopyId>& row_stores() { return row_stores_; }
  /// Takes the copies that have ended out of `jobs`, and says whether that is all of them.
  bool have_ended(std::vector<CopyId>& jobs) const;
  /// A step is about to wait for these open copies.
  void hurry(std::span<const CopyId> jobs);
  [[nodiscard]] bool has_host_tier() const { return offloader_.has_value(); }
  /// Whether other DP ranks can reuse what this one offers to the host tier.
  [[nodiscard]] bool shares_host_tier() const {
    return offloader_ && offloader_->tier().shape().dp_ranks_each > 1;
  }

  /// `listener` hears of each cached page that is given to another sequence, but not of withdrawn ones.
  void add_eviction_listener(EvictionListener listener) { index_.add_eviction_listener(std::move(listener)); }

  [[nodiscard]] bool has_free_slot() const { return !free_slots_.empty(); }
  /// Whether a prefix can be reused only together with a snapshot of the state after it.
  [[nodiscard]] bool needs_snapshots() const { return recurrent_state_.has_value(); }
  [[nodiscard]] int pages_in_use() const { return full_attention_.pages_in_use(); }
  [[nodiscard]] int64_t page_lookups() const { return index_.lookups(); }

 private:
  /// What can be reused of a text.
  struct Lookup {
    std::vector<CachedPage> matched;  // The pages that the device has.
    size_t reused = 0;                // How many of them are reused.
    HostMatch host;
    bool needs_device_state = false;  // The device's snapshot after those pages, if any, is reused too.

    [[nodiscard]] int tokens() const { return std::max(static_cast<int>(reused) * kPageTokens, host.tokens); }
  };

  [[nodiscard]] Lookup look_up(TokenView text, const AllocationLimits& limits) const;
  [[nodiscard]] int64_t ready_step(const Lookup& found) const;
  [[nodiscard]] bool may_fit_now(TokenView text, const Shortfall& shortfall) const;
  [[nodiscard]] std::span<const CachedPage> resumable_part(std::span<const CachedPage> prefix) const;

  int slack_;
  bool prefix_caching_;
  int64_t step_ = 1;
  int64_t finished_steps_ = 0;
  int64_t released_pages_ =
      0;  // A total, in which each sequence counts one more for the spare page it needed.
  std::vector<int> free_slots_;
  PrefixIndex index_;
  FullAttentionGroup full_attention_;
  std::optional<RecurrentStateGroup> recurrent_state_;
  std::vector<CacheGroup*> groups_;
  std::vector<CopyId> row_stores_;
  std::optional<Offloader> offloader_;
};

}  // namespace shunter
