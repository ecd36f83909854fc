#include "engine/kv_cache/offloader.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace shunter {
namespace {

/// See the class.
constexpr int64_t kInclusiveRatio = 4;

/// This part of a device's pages is stored ahead of its eviction, if that takes at most a quarter of the
/// tier.
constexpr int kStoredAheadShare = 8;

}  // namespace

Offloader::Offloader(HostTierSeat seat, const Capacity& capacity, Device device)
    : tier_(std::move(seat.tier)),
      dp_rank_(seat.dp_rank),
      device_(device),
      device_blocks_((capacity.pages + int64_t{capacity.snapshots} * tier_->shape().state_blocks) *
                     tier_->shape().dp_ranks_each),
      node_of_page_(capacity.pages),
      job_of_page_(capacity.pages),
      job_of_row_(capacity.sequences + capacity.snapshots) {
  device_.index.add_eviction_listener([this](const CachedPage& page) { on_evicted(page); });
  if (device_.snapshots == nullptr) return;
  device_.snapshots->add_eviction_listener([this](const CachedPage& last_page, int /*row*/) {
    store_snapshot(last_page, SnapshotPool::Tier::kTrial, Need::kNow);
  });
  device_.snapshots->add_overwrite_listener([this](int row) { await(job_of_row_[row], device_.row_stores); });
}

HostMatch Offloader::match(TokenView text, std::span<const CachedPage> on_device, size_t resumable,
                           bool needs_state, const SavedTail* tail) const {
  const auto first = static_cast<int>(on_device.size());
  std::vector<PrefixNode*> nodes;  // Those of the pages that only the host has.
  for (int position = first; (position + 1) * kPageTokens < text.size(); ++position) {
    const PrefixNode* parent = position > first ? nodes.back()
                               : first > 0      ? node_of_page_[on_device.back().page]
                                                : nullptr;
    PrefixNode* node = tier_->tree().find(parent, text, position);
    if (node == nullptr || node->page == nullptr) break;
    nodes.push_back(node);
  }
  HostMatch match{.matched_pages = first + static_cast<int>(nodes.size()),
                  .device_tokens = static_cast<int>(resumable) * kPageTokens};
  const auto resume_at = [&](int tokens, HostEntry* last_page, HostEntry* state) {
    match.tokens = tokens;
    for (int position = first; position < tokens / kPageTokens; ++position)
      match.entries.push_back(nodes[position - first]->page);
    for (HostEntry* entry : {last_page, state}) {
      if (entry != nullptr) match.entries.push_back(entry);
    }
  };

  // A tail is of no use if pages before it are lost, or if another sequence has computed past it since.
  match.has_tail = tail != nullptr && tail->length() < text.size() &&
                   tail->length() / kPageTokens == match.matched_pages &&
                   (tail->node().page != nullptr || tail->length() % kPageTokens == 0) &&
                   (tail->node().state != nullptr || device_.snapshots == nullptr);
  if (match.has_tail) {
    resume_at(tail->length(), tail->node().page, tail->node().state);
    return match;
  }
  for (int pages = match.matched_pages; pages > static_cast<int>(resumable); --pages) {
    const PrefixNode* last =
        pages > first ? nodes[pages - 1 - first] : node_of_page_[on_device[pages - 1].page];
    if (needs_state && last->state == nullptr) continue;
    resume_at(pages * kPageTokens, nullptr, needs_state ? last->state : nullptr);
    break;
  }
  return match;
}

bool Offloader::is_ready(const HostMatch& match) {
  bool is_ready = true;
  for (const HostEntry* entry : match.entries) {
    if (entry->store == 0) continue;
    tier_->hurry(entry->store);
    is_ready = false;
  }
  return is_ready;
}

void Offloader::restore(KvAllocation& allocation, TokenView text, int on_device, HostMatch match) {
  const auto wait_for = [&](CopyId id, std::vector<CopyId>& jobs, int blocks) {
    if (await(id, jobs)) allocation.awaited_blocks += blocks;
  };
  // Another sequence's load may still be filling the pages that this one shares with it.
  for (const int32_t page : std::span(allocation.pages).first(on_device)) {
    if (tier_->is_open_load(job_of_page_[page])) wait_for(job_of_page_[page], allocation.awaited_loads, 1);
  }
  claim_pages(allocation, on_device);
  wait_for(job_of_row_[allocation.slot], allocation.earlier_copies, tier_->shape().state_blocks);
  if (allocation.reused_pages > 0 && !match.has_tail && !allocation.receives_state)
    ++node_of_page_[allocation.pages[allocation.reused_pages - 1]]->resumptions;

  OffloadStats& totals = tier_->totals();
  totals.queried_tokens += text.size() - match.device_tokens;
  totals.restored_tokens += std::max(match.tokens - match.device_tokens, 0);
  if (match.entries.empty()) return;

  CopyJob job{.state_row = allocation.slot};
  const bool pages_are_spare = tier_->size().most <= kInclusiveRatio * device_blocks_;
  for (HostEntry* entry : match.entries) {
    tier_->touch(*entry, pages_are_spare && !entry->is_state && !entry->node->is_private);
    allocation.awaited_blocks += static_cast<int>(entry->blocks.size());
    if (entry->is_state) {
      job.state_blocks = entry->blocks;
      await(job_of_row_[allocation.slot], job.after);
    } else {
      job.pages.push_back(allocation.pages[on_device + job.pages.size()]);
      job.page_blocks.push_back(entry->blocks.front());
      await(job_of_page_[job.pages.back()], job.after);
    }
  }
  // The end of a prefix is of no use without its start, so it goes first in the order of replacement.
  std::ranges::reverse(match.entries);
  const CopyId id = tier_->load(dp_rank_, job, std::move(match.entries));
  for (const int32_t page : job.pages) job_of_page_[page] = id;
  if (!job.state_blocks.empty()) job_of_row_[allocation.slot] = id;
  allocation.awaited_loads.push_back(id);
}

void Offloader::claim_pages(KvAllocation& allocation, size_t first) {
  for (const int32_t page : std::span(allocation.pages).subspan(first))
    allocation.awaited_blocks += await(job_of_page_[page], allocation.earlier_copies) ? 1 : 0;
  store_ahead(allocation.pages.size() - first);
}

void Offloader::on_committed(const KvAllocation& allocation, TokenView text, int first) {
  // A page that equals an earlier one is not listed and has no node, so the walk starts before such pages.
  int end = allocation.committed_pages;
  while (end > first && !device_.index.contains(allocation.pages[end - 1])) --end;
  if (end == first) return;
  while (first > 0 && node_of_page_[allocation.pages[first - 1]] == nullptr) --first;
  PrefixNode* parent = first == 0 ? nullptr : node_of_page_[allocation.pages[first - 1]];
  PrefixNode* unlisted = nullptr;
  for (int position = first; position < end; ++position) {
    parent = &tier_->tree().add(parent, text, position);
    if (unlisted != nullptr) tier_->tree().release(*std::exchange(unlisted, nullptr));
    const int32_t page = allocation.pages[position];
    (device_.index.contains(page) ? node_of_page_[page] : unlisted) = parent;
  }
}

void Offloader::offer(const KvAllocation& allocation, TokenView text) {
  const std::vector<CachedPage> pages = device_.index.match(text);
  for (const CachedPage& page : pages) store_page(page, Need::kLater);
  if (device_.snapshots == nullptr) return;
  // A conversation needs only the snapshots of its latest turn, and those at which several prompts go on.
  bool has_later = false;
  for (auto position = static_cast<int>(pages.size()) - 1; position >= 0; --position) {
    const PrefixNode& node = *node_of_page_[pages[position].page];
    const int row = device_.snapshots->find(pages[position].prefix);
    const bool is_shared = node.resumptions > 1 || (row != 0 && device_.snapshots->at(row).is_shared);
    if (has_later && position < allocation.reused_pages && !is_shared) {
      if (node.state != nullptr && !node.state->is_spare) tier_->touch(*node.state, /*is_spare=*/true);
    } else if (store_snapshot(pages[position], SnapshotPool::Tier::kAnswer, Need::kLater)) {
      has_later = true;
    }
  }
}

std::shared_ptr<SavedTail> Offloader::save_tail(const KvAllocation& allocation, int length) {
  auto tail = std::make_shared<SavedTail>(tier_, length);
  if (length % kPageTokens != 0)
    store(tail->node(), /*is_state=*/false, allocation.pages[length / kPageTokens], Need::kNow);
  if (device_.snapshots != nullptr) store(tail->node(), /*is_state=*/true, allocation.slot, Need::kNow);
  return tail;
}

void Offloader::store_ahead(size_t changed) {
  size_t ahead = std::min<size_t>(node_of_page_.size() / kStoredAheadShare,
                                  tier_->size().most / (4 * tier_->shape().dp_ranks_each));
  // Looking once for each quarter of that many keeps the work for each page constant.
  if ((changed_pages_ += changed) <= ahead / 4) return;
  changed_pages_ = 0;
  for (const int32_t page : device_.pages.free_pages()) {
    if (ahead-- == 0) break;
    if (node_of_page_[page] == nullptr) continue;
    const CachedPage& cached = device_.index.at(page);
    store_snapshot(cached, SnapshotPool::Tier::kTrial, Need::kSoon);
    store_page(cached, Need::kSoon);
  }
}

void Offloader::withdraw(const KvAllocation& allocation) {
  for (const int32_t page : std::span(allocation.pages).subspan(allocation.reused_pages)) {
    if (node_of_page_[page] != nullptr) tier_->drop(*node_of_page_[page]);
    forget_page(page);
  }
  for (const TakenSnapshot& taken : allocation.snapshots_taken) {
    const CachedPage& last_page = device_.snapshots->at(taken.row).last_page;
    if (last_page.prefix == taken.prefix && node_of_page_[last_page.page] != nullptr)
      tier_->drop(*node_of_page_[last_page.page]);
  }
}

void Offloader::forget_pages() {
  for (int32_t page = 0; page < std::ssize(node_of_page_); ++page) forget_page(page);
}

void Offloader::store(PrefixNode& node, bool is_state, int32_t source, Need need) {
  const PoolSize& size = tier_->size();
  const bool is_spare = need == Need::kLater && size.most <= kInclusiveRatio * device_blocks_;
  if (HostEntry* entry = is_state ? node.state : node.page) return tier_->touch(*entry, is_spare);

  CopyId& last_job = (is_state ? job_of_row_ : job_of_page_)[source];
  // The entry was dropped in the middle of its load, which those who share the page must still wait for.
  if (!node.is_private && tier_->is_open_load(last_job)) return;

  using Room = HostTier::Room;
  Room room = need == Need::kNow || size.ready == size.most ? Room::kAny : Room::kSpare;
  // A spare copy is worth another's place only if other DP ranks can use it.
  if (is_spare) room = tier_->shape().dp_ranks_each > 1 ? Room::kSpare : Room::kBlank;
  if (const CopyId id = tier_->store(node, {dp_rank_, is_state, source, last_job, room, is_spare})) {
    last_job = id;
  } else if (need == Need::kNow && tier_->totals().allocation_failures++ == 0) {
    log_warning("the KV cache's host tier had no room for an evicted prefix, which will be computed again");
  }
}

void Offloader::store_page(const CachedPage& page, Need need) {
  PrefixNode* node = node_of_page_[page.page];
  if (node != nullptr && page.written_step <= device_.finished_steps)
    store(*node, /*is_state=*/false, page.page, need);
}

bool Offloader::store_snapshot(const CachedPage& last_page, SnapshotPool::Tier least, Need need) {
  const int row = device_.snapshots == nullptr ? 0 : device_.snapshots->find(last_page.prefix);
  PrefixNode* node = node_of_page_[last_page.page];
  if (row == 0 || node == nullptr) return false;
  const SnapshotPool::Snapshot& snapshot = device_.snapshots->at(row);
  if (snapshot.tier < least || snapshot.written_step > device_.finished_steps) return false;
  store(*node, /*is_state=*/true, row, need);
  return true;
}

void Offloader::on_evicted(const CachedPage& page) {
  PrefixNode* node = node_of_page_[page.page];
  if (node == nullptr) return;
  // A snapshot that left the device long before its pages must last as long as they do.
  if (node->state != nullptr && !node->state->is_spare) tier_->touch(*node->state, /*is_spare=*/false);
  store_page(page, Need::kNow);
  forget_page(page.page);
}

void Offloader::forget_page(int32_t page) {
  if (PrefixNode* node = std::exchange(node_of_page_[page], nullptr)) tier_->tree().release(*node);
}

bool Offloader::await(CopyId id, std::vector<CopyId>& jobs) {
  if (!tier_->is_open(id)) return false;
  if (!tier_->is_open_load(id)) tier_->hurry(id);
  if (std::ranges::find(jobs.rbegin(), jobs.rend(), id) == jobs.rend()) jobs.push_back(id);
  return true;
}

}  // namespace shunter
