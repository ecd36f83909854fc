#include "engine/kv_cache/kv_cache_manager.h"

#include <algorithm>

#include "base/integers.h"

namespace shunter {

KvCacheManager::KvCacheManager(const Capacity& capacity, const CacheSettings& settings, HostTierSeat host)
    : slack_(capacity.slack()),
      prefix_caching_(settings.prefix_caching),
      index_(capacity.pages, capacity.has_mtp(), settings.report),
      full_attention_(capacity.pages, index_, step_),
      groups_{&full_attention_} {
  for (int slot = capacity.sequences - 1; slot >= 0; --slot) free_slots_.push_back(slot);
  SnapshotPool* snapshots = nullptr;
  if (capacity.recurrent) {
    RecurrentStateGroup& states =
        recurrent_state_.emplace(capacity.sequences, capacity.snapshots, index_, step_);
    groups_.push_back(&states);
    snapshots = &states.pool();
    add_eviction_listener([&states](const CachedPage& evicted) { states.on_evicted(evicted.prefix); });
  }
  // It listens last, so it hears of a page's snapshot while it still knows the page.
  if (host.tier) {
    offloader_.emplace(std::move(host), capacity,
                       Offloader::Device{index_, full_attention_, snapshots, finished_steps_, row_stores_});
  }
}

CachedPrefix KvCacheManager::find_cached_prefix(TokenView text) const {
  const Lookup found = look_up(text, {});
  return {found.tokens(), ready_step(found)};
}

/// A prefix is evicted from its end, so the listed pages come first and a binary search finds the last.
int KvCacheManager::estimate_cached_tokens(TokenView text, int64_t least, bool counts_host) const {
  const auto on_host = [&](int position, HostEntry* PrefixNode::*entry) {
    const PrefixNode* node =
        offloader_ && counts_host ? offloader_->tier().tree().probe(text, position) : nullptr;
    return node != nullptr && node->*entry != nullptr;
  };
  const auto is_listed = [&](int position) {
    return index_.probe(text, position) != nullptr || on_host(position, &PrefixNode::page);
  };
  const int most = (text.size() - 1) / kPageTokens;
  if (least > int64_t{most} * kPageTokens) return 0;
  const int fewest = std::max(ceil_div(static_cast<int>(std::max<int64_t>(least, 0)), kPageTokens), 1);
  if (!is_listed(fewest - 1)) return 0;
  int pages = fewest;
  for (int unlisted = most + 1; pages + 1 < unlisted;) {
    const int middle = (pages + unlisted) / 2;
    (is_listed(middle - 1) ? pages : unlisted) = middle;
  }
  for (; recurrent_state_ && pages >= fewest; --pages) {
    const CachedPage* last = index_.probe(text, pages - 1);
    if ((last != nullptr && recurrent_state_->has_snapshot(last->prefix)) ||
        on_host(pages - 1, &PrefixNode::state))
      break;
  }
  return pages < fewest ? 0 : pages * kPageTokens;
}

std::optional<KvAllocation> KvCacheManager::allocate(TokenView text, const AllocationLimits& limits,
                                                     Shortfall* shortfall) {
  if (shortfall != nullptr) shortfall->awaits_store = false;
  if (free_slots_.empty() || (shortfall != nullptr && !may_fit_now(text, *shortfall))) return std::nullopt;
  Lookup found = look_up(text, limits);
  const auto matched = static_cast<int>(found.matched.size());
  AllocationRequest request{.reused = std::span(found.matched).first(found.reused),
                            .matched_pages = std::max(matched, found.host.matched_pages),
                            .tokens = text.size() + slack_,
                            .spare_pages = limits.spare_pages,
                            .last_matched = matched == 0 ? CachedPage{} : found.matched.back()};
  if (!std::ranges::all_of(groups_, [&](const CacheGroup* group) { return group->has_room(request); })) {
    if (shortfall != nullptr) {
      *shortfall = {full_attention_.missing_pages(request), pages_in_use(), released_pages_, matched,
                    index_.probe(text, matched) != nullptr};
    }
    return std::nullopt;
  }
  const bool awaits_store = offloader_ && !offloader_->is_ready(found.host);
  if (shortfall != nullptr) *shortfall = {.awaits_store = awaits_store};
  if (awaits_store) return std::nullopt;

  KvAllocation allocation{.slot = free_slots_.back(),
                          .reused_pages = found.tokens() / kPageTokens,
                          .ready_step = ready_step(found),
                          .receives_state = limits.receives_state && !found.host.has_tail,
                          .reused_tokens = found.tokens()};
  free_slots_.pop_back();
  // The pages that it takes are evicted to the host tier, and must not replace what it is about to load.
  if (offloader_) offloader_->tier().pin(found.host.entries);
  full_attention_.allocate(allocation, request);
  if (!found.needs_device_state) request.reused = {};
  for (CacheGroup* group : std::span(groups_).subspan(1)) group->allocate(allocation, request);
  if (allocation.receives_state && recurrent_state_) recurrent_state_->reserve_for_transfer(allocation, text);
  if (!offloader_) return allocation;
  full_attention_.list_restored(allocation, text, allocation.reused_pages);
  offloader_->on_committed(allocation, text, static_cast<int>(found.reused));
  offloader_->restore(allocation, text, static_cast<int>(found.reused), std::move(found.host));
  return allocation;
}

bool KvCacheManager::grow(KvAllocation& allocation, int length) {
  const size_t before = allocation.pages.size();
  if (length + slack_ <= static_cast<int64_t>(before) * kPageTokens) return true;
  const bool has_room = std::ranges::all_of(
      groups_, [&](CacheGroup* group) { return group->grow(allocation, length + slack_); });
  if (offloader_) offloader_->claim_pages(allocation, before);
  return has_room;
}

void KvCacheManager::commit(KvAllocation& allocation, TokenView text, int written) {
  if (!has_pages_to_commit(allocation, written)) return;
  const int before = allocation.committed_pages;
  for (CacheGroup* group : groups_) group->commit(allocation, text, written);
  if (offloader_) offloader_->on_committed(allocation, text, before);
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
  if (offloader_) offloader_->withdraw(allocation);
  // Another sequence with the same prompt may have left a snapshot on one of these pages. It would
  // outlive the page, and go to the host tier under the page's next text.
  for (const int32_t page : std::span(allocation.pages).subspan(allocation.reused_pages)) {
    if (!recurrent_state_ || !index_.contains(page)) continue;
    SnapshotPool& snapshots = recurrent_state_->pool();
    if (const int row = snapshots.find(index_.at(page).prefix)) snapshots.erase(row);
  }
  for (CacheGroup* group : groups_) group->withdraw(allocation);
}

void KvCacheManager::free(KvAllocation& allocation) {
  const int before = pages_in_use();
  for (CacheGroup* group : groups_) group->free(allocation);
  released_pages_ += before - pages_in_use() + 1;
  free_slots_.push_back(allocation.slot);
  allocation = {};
  if (offloader_) offloader_->store_ahead(before - pages_in_use());
}

void KvCacheManager::evict_all(bool to_host) {
  if (offloader_ && !to_host) offloader_->forget_pages();
  for (const int32_t page : full_attention_.free_pages()) index_.evict(page);
  for (const int32_t page : full_attention_.held_pages()) index_.evict(page);
}

void KvCacheManager::offer_to_host(const KvAllocation& allocation, TokenView text) {
  if (offloader_ && !allocation.withdrawn) offloader_->offer(allocation, text);
}

std::shared_ptr<SavedTail> KvCacheManager::save_tail(const KvAllocation& allocation, int length) {
  return offloader_ && !allocation.withdrawn ? offloader_->save_tail(allocation, length) : nullptr;
}

bool KvCacheManager::have_ended(std::vector<CopyId>& jobs) const {
  std::erase_if(jobs, [&](CopyId id) { return !offloader_ || !offloader_->tier().is_open(id); });
  return jobs.empty();
}

void KvCacheManager::hurry(std::span<const CopyId> jobs) {
  if (!offloader_) return;
  for (const CopyId id : jobs) offloader_->tier().hurry(id);
}

KvCacheManager::Lookup KvCacheManager::look_up(TokenView text, const AllocationLimits& limits) const {
  if (limits.max_cached_tokens) text = text.first(*limits.max_cached_tokens + 1);
  Lookup found{.matched = index_.match(text), .needs_device_state = !limits.receives_state};
  found.reused = limits.receives_state ? found.matched.size() : resumable_part(found.matched).size();
  if (!offloader_) return found;
  found.host = offloader_->match(text, found.matched, found.reused,
                                 needs_snapshots() && !limits.receives_state, limits.tail);
  if (found.host.tokens == 0) return found;
  found.reused = std::min<size_t>(found.matched.size(), found.host.tokens / kPageTokens);
  found.needs_device_state = false;
  return found;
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

int64_t KvCacheManager::ready_step(const Lookup& found) const {
  const std::span<const CachedPage> prefix = std::span(found.matched).first(found.reused);
  if (prefix.empty()) return 0;
  if (!found.needs_device_state) return full_attention_.ready_step(prefix);
  int64_t step = 0;
  for (const CacheGroup* group : groups_) step = std::max(step, group->ready_step(prefix));
  return step;
}

}  // namespace shunter
