#include "engine/kv_cache/kv_cache_manager.h"

#include <algorithm>

#include "base/integers.h"

namespace shunter {

KvCacheManager::KvCacheManager(const Capacity& capacity, const CacheSettings& settings)
    : slack_(capacity.slack()),
      prefix_caching_(settings.prefix_caching),
      index_(capacity.pages, capacity.has_mtp(), settings.report),
      full_attention_(capacity.pages, index_, step_),
      groups_{&full_attention_} {
  for (int slot = capacity.sequences - 1; slot >= 0; --slot) free_slots_.push_back(slot);
  if (!capacity.recurrent) return;
  RecurrentStateGroup& states =
      recurrent_state_.emplace(capacity.sequences, capacity.snapshots, index_, step_);
  groups_.push_back(&states);
  add_eviction_listener([&states](const CachedPage& evicted) { states.on_evicted(evicted.prefix); });
}

CachedPrefix KvCacheManager::find_cached_prefix(TokenView text) const {
  const std::vector<CachedPage> matched = index_.match(text);
  const std::span<const CachedPage> reused = resumable_part(matched);
  return {static_cast<int>(reused.size()) * kPageTokens, ready_step(reused)};
}

/// A prefix is evicted from its end, so the listed pages come first and a binary search finds the last.
int KvCacheManager::estimate_cached_tokens(TokenView text, int64_t least) const {
  const int most = (text.size() - 1) / kPageTokens;
  if (least > int64_t{most} * kPageTokens) return 0;
  const int fewest = std::max(ceil_div(static_cast<int>(std::max<int64_t>(least, 0)), kPageTokens), 1);
  if (index_.probe(text, fewest - 1) == nullptr) return 0;
  int pages = fewest;
  for (int unlisted = most + 1; pages + 1 < unlisted;) {
    const int middle = (pages + unlisted) / 2;
    (index_.probe(text, middle - 1) != nullptr ? pages : unlisted) = middle;
  }
  for (; recurrent_state_ && pages >= fewest; --pages) {
    const CachedPage* last = index_.probe(text, pages - 1);
    if (last != nullptr && recurrent_state_->has_snapshot(last->prefix)) break;
  }
  return pages < fewest ? 0 : pages * kPageTokens;
}

std::optional<KvAllocation> KvCacheManager::allocate(TokenView text, const AllocationLimits& limits,
                                                     Shortfall* shortfall) {
  if (free_slots_.empty() || (shortfall != nullptr && !may_fit_now(text, *shortfall))) return std::nullopt;
  const std::vector<CachedPage> matched =
      index_.match(limits.max_cached_tokens ? text.first(*limits.max_cached_tokens + 1) : text);
  const AllocationRequest request{
      .reused = limits.receives_state ? std::span(matched) : resumable_part(matched),
      .matched_pages = static_cast<int>(matched.size()),
      .tokens = text.size() + slack_,
      .spare_pages = limits.spare_pages,
      .last_matched = matched.empty() ? CachedPage{} : matched.back()};
  if (!std::ranges::all_of(groups_, [&](const CacheGroup* group) { return group->has_room(request); })) {
    if (shortfall != nullptr) {
      *shortfall = {full_attention_.missing_pages(request), pages_in_use(), released_pages_,
                    request.matched_pages, index_.probe(text, request.matched_pages) != nullptr};
    }
    return std::nullopt;
  }
  if (shortfall != nullptr) *shortfall = {};

  KvAllocation allocation{.slot = free_slots_.back(),
                          .reused_pages = static_cast<int>(request.reused.size()),
                          .receives_state = limits.receives_state};
  if (!request.reused.empty()) {
    allocation.ready_step =
        limits.receives_state ? full_attention_.ready_step(request.reused) : ready_step(request.reused);
  }
  free_slots_.pop_back();
  for (CacheGroup* group : groups_) group->allocate(allocation, request);
  if (limits.receives_state && recurrent_state_) recurrent_state_->reserve_for_transfer(allocation, text);
  return allocation;
}

bool KvCacheManager::grow(KvAllocation& allocation, int length) {
  if (length + slack_ <= std::ssize(allocation.pages) * kPageTokens) return true;
  return std::ranges::all_of(groups_,
                             [&](CacheGroup* group) { return group->grow(allocation, length + slack_); });
}

void KvCacheManager::commit(KvAllocation& allocation, TokenView text, int written) {
  if (!has_pages_to_commit(allocation, written)) return;
  for (CacheGroup* group : groups_) group->commit(allocation, text, written);
}

Snapshots KvCacheManager::plan_snapshots(KvAllocation& allocation, TokenView text, int begin, int end) {
  return recurrent_state_ ? recurrent_state_->plan_prefill(allocation, text, begin, end) : Snapshots{};
}

SnapshotTarget KvCacheManager::plan_decode_snapshot(KvAllocation& allocation, int least, int most,
                                                    int batch) {
  return recurrent_state_ ? recurrent_state_->plan_decode(allocation, least, most, batch) : SnapshotTarget{};
}

void KvCacheManager::finish_decode_snapshot(KvAllocation& allocation, TokenView text, bool is_written,
                                            int64_t step) {
  if (recurrent_state_) recurrent_state_->finish_decode(allocation, text, is_written, step);
}

void KvCacheManager::hold_snapshot(KvAllocation& allocation, TokenView text, int length,
                                   int64_t finished_steps) {
  if (recurrent_state_) recurrent_state_->hold_for_transfer(allocation, text, length, finished_steps);
}

void KvCacheManager::finish_transferred_snapshot(KvAllocation& allocation, TokenView text, bool is_written) {
  if (recurrent_state_ && allocation.transferred_snapshot.row != 0)
    recurrent_state_->finish_transfer(allocation, text, is_written);
}

void KvCacheManager::withdraw(KvAllocation& allocation) {
  allocation.withdrawn = true;
  for (CacheGroup* group : groups_) group->withdraw(allocation);
}

void KvCacheManager::free(KvAllocation& allocation) {
  const int before = pages_in_use();
  for (CacheGroup* group : groups_) group->free(allocation);
  released_pages_ += before - pages_in_use() + 1;
  free_slots_.push_back(allocation.slot);
  allocation = {};
}

bool KvCacheManager::may_fit_now(TokenView text, const Shortfall& shortfall) const {
  return released_pages_ - shortfall.released_pages >= shortfall.pages || pages_in_use() == 0 ||
         (!shortfall.next_page_was_listed && index_.probe(text, shortfall.matched_pages) != nullptr);
}

/// One group's cut may fall where another cannot resume, so the groups are asked until none cuts further.
std::span<const CachedPage> KvCacheManager::resumable_part(std::span<const CachedPage> prefix) const {
  for (size_t before = 0; before != prefix.size();) {
    before = prefix.size();
    for (const CacheGroup* group : groups_) prefix = prefix.first(group->resumable_pages(prefix));
  }
  return prefix;
}

int64_t KvCacheManager::ready_step(std::span<const CachedPage> prefix) const {
  int64_t step = 0;
  if (prefix.empty()) return step;
  for (const CacheGroup* group : groups_) step = std::max(step, group->ready_step(prefix));
  return step;
}

}  // namespace shunter
