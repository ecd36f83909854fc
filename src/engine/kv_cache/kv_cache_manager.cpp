#include "engine/kv_cache/kv_cache_manager.h"

#include <algorithm>

namespace shunter {

KvCacheManager::KvCacheManager(const Capacity& capacity, const CacheSettings& settings)
    : slack_(capacity.slack()),
      prefix_caching_(settings.prefix_caching),
      index_(capacity.pages, capacity.drafts > 0),
      full_attention_(capacity.pages, index_, step_),
      groups_{&full_attention_} {
  for (int slot = capacity.sequences - 1; slot >= 0; --slot) free_slots_.push_back(slot);
  if (!capacity.recurrent || !settings.state_snapshots) return;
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

std::optional<KvAllocation> KvCacheManager::allocate(TokenView text, const AllocationLimits& limits) {
  if (free_slots_.empty()) return std::nullopt;
  const std::vector<CachedPage> matched =
      index_.match(limits.max_cached_tokens ? text.first(*limits.max_cached_tokens + 1) : text);
  const AllocationRequest request{.reused = resumable_part(matched),
                                  .matched_pages = static_cast<int>(matched.size()),
                                  .tokens = text.size() + slack_,
                                  .spare_pages = limits.spare_pages};
  if (!std::ranges::all_of(groups_, [&](const CacheGroup* group) { return group->has_room(request); }))
    return std::nullopt;

  KvAllocation allocation{.slot = free_slots_.back(),
                          .reused_pages = static_cast<int>(request.reused.size()),
                          .ready_step = ready_step(request.reused)};
  free_slots_.pop_back();
  for (CacheGroup* group : groups_) group->allocate(allocation, request);
  return allocation;
}

bool KvCacheManager::grow(KvAllocation& allocation, int length) {
  return std::ranges::all_of(groups_,
                             [&](CacheGroup* group) { return group->grow(allocation, length + slack_); });
}

void KvCacheManager::commit(KvAllocation& allocation, TokenView text, int written) {
  if (!prefix_caching_ || allocation.withdrawn) return;
  for (CacheGroup* group : groups_) group->commit(allocation, text, written);
}

Snapshots KvCacheManager::plan_snapshots(KvAllocation& allocation, TokenView text, int begin, int end) {
  return recurrent_state_ ? recurrent_state_->plan(allocation, text, begin, end) : Snapshots{};
}

void KvCacheManager::withdraw(KvAllocation& allocation) {
  allocation.withdrawn = true;
  for (CacheGroup* group : groups_) group->withdraw(allocation);
}

void KvCacheManager::free(KvAllocation& allocation) {
  for (CacheGroup* group : groups_) group->free(allocation);
  free_slots_.push_back(allocation.slot);
  allocation = {};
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
