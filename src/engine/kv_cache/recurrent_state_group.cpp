#include "engine/kv_cache/recurrent_state_group.h"

#include <algorithm>
#include <utility>

namespace shunter {
namespace {

/// A chat template may drop the tokens that open an answer, such as "<think>", from the next turn's prompt.
constexpr int kOpeningTokens = 16;

/// A prompt leaves spare snapshots this far before its main one, and at each multiple of `kPromptStride`.
constexpr std::array kTokensBack{128, 512, 2048};
constexpr int kPromptStride = 4096;

/// An answer keeps its last two snapshots, and spare ones at each multiple of this.
constexpr int kAnswerStride = 512;

/// A copy moves about as many bytes as two steps of its sequence's state. In a batch larger than this, where
/// state is much of a step's work, an answer gets one at every second page.
constexpr int kLargeBatch = 64;

int last_boundary(int length) { return std::max(length, 0) / kPageTokens * kPageTokens; }

}  // namespace

int prompt_snapshot_length(int tokens) {
  const int before_opening = last_boundary(tokens - kOpeningTokens);
  return before_opening > 0 ? before_opening : last_boundary(tokens - 1);
}

size_t RecurrentStateGroup::resumable_pages(std::span<const CachedPage> prefix) const {
  for (size_t pages = prefix.size(); pages > 0; --pages) {
    const int row = pool_.find(prefix[pages - 1].prefix);
    if (row != 0 && written_step(row) < step_) return pages;
  }
  return 0;
}

int64_t RecurrentStateGroup::ready_step(std::span<const CachedPage> prefix) const {
  const int row = pool_.find(prefix.back().prefix);
  return row == 0 ? 0 : written_step(row);
}

void RecurrentStateGroup::allocate(KvAllocation& allocation, const AllocationRequest& request) {
  allocation.matched_tokens = request.matched_pages * kPageTokens;
  // Pages from the host tier were written by no step, and say nothing of a pause.
  if (request.last_matched.written_step > 0) pool_.note_return(request.last_matched);
  if (request.reused.empty() || allocation.receives_state) return;
  const int row = pool_.find(request.reused.back().prefix);
  if (row == 0 || written_step(row) >= step_) return;
  pool_.resume(row);
  allocation.resume_row = row;
}

void RecurrentStateGroup::withdraw(const KvAllocation& allocation) {
  for (const TakenSnapshot& taken : allocation.snapshots_taken) {
    if (still_holds(taken)) pool_.erase(taken.row);
  }
}

void RecurrentStateGroup::free(const KvAllocation& allocation) {
  for (const int row :
       {allocation.resume_row, allocation.due_snapshot.row, allocation.transferred_snapshot.row}) {
    if (row != 0) pool_.unpin(row);
  }
  // The conversation's pause starts here.
  for (const TakenSnapshot& taken : allocation.snapshots_taken) {
    if (!still_holds(taken)) continue;
    const Tier tier = pool_.at(taken.row).tier;
    pool_.set_tier(taken.row, tier == Tier::kAnswer ? Tier::kTrial : tier);
  }
}

Snapshots RecurrentStateGroup::plan_prefill(KvAllocation& allocation, TokenView text, int begin, int end) {
  Snapshots snapshots{.from_row = std::exchange(allocation.resume_row, 0)};
  if (snapshots.from_row != 0) pool_.unpin(snapshots.from_row);
  if (end - begin == 1 || allocation.withdrawn || allocation.committed_pages == 0) return snapshots;

  std::vector<CachedPage> pages;  // They are matched only for a chunk that wants a snapshot.
  int count = 0;
  // Returns the row that has or will have the state after `length` tokens, or 0.
  const auto place = [&](int length, Tier tier) {
    if (length <= begin || length > end) return 0;
    if (pages.empty()) pages = index_.match(text.first(std::min(end + 1, text.size())));
    if (std::ssize(pages) < length / kPageTokens) return 0;
    const CachedPage& last_page = pages[length / kPageTokens - 1];
    if (const int row = pool_.find(last_page.prefix)) return row;
    const int row = count < kMostSnapshots ? pool_.claim(tier) : 0;
    if (row == 0) return 0;
    pool_.list(row, last_page, step_);
    allocation.snapshots_taken.push_back({row, last_page.prefix, length});
    snapshots.to[count++] = {row, length};
    return row;
  };

  // Where a prompt parts from an earlier one, more prompts are likely to.
  if (const int row = place(allocation.matched_tokens, Tier::kTrial)) {
    pool_.share(row);
    pool_.set_tier(row, std::max(pool_.at(row).tier, Tier::kTrial));
  }
  const int prompt_end = prompt_snapshot_length(text.size());
  if (const int row = place(prompt_end, Tier::kKept))
    keep_prompt_end(row, std::span(pages).first(prompt_end / kPageTokens));
  place(last_boundary(text.size() - 1), Tier::kSpare);
  for (const int back : kTokensBack) place(prompt_end - back, Tier::kSpare);
  for (int length = end / kPromptStride * kPromptStride; length > begin; length -= kPromptStride)
    place(length, Tier::kSpare);
  return snapshots;
}

/// The earlier turns' snapshots become spares first, so that the new one inherits their place.
void RecurrentStateGroup::keep_prompt_end(int row, std::span<const CachedPage> prefix) {
  for (const CachedPage& page : prefix.first(prefix.size() - 1)) {
    const int earlier = pool_.find(page.prefix);
    if (earlier != 0 && pool_.at(earlier).tier >= Tier::kTrial && !pool_.at(earlier).is_shared)
      pool_.set_tier(earlier, Tier::kSpare);
  }
  pool_.set_tier(row, Tier::kKept);
}

SnapshotTarget RecurrentStateGroup::plan_decode(KvAllocation& allocation, int least, int most, int batch) {
  SnapshotTarget& due = allocation.due_snapshot;
  if (due.row == 0) {
    const int length = round_up(least, batch > kLargeBatch ? 2 * kPageTokens : kPageTokens);
    if (length > most || allocation.withdrawn) return {};
    due = {pool_.claim(Tier::kAnswer), length};
    if (due.row != 0) pool_.pin(due.row);
  }
  return due.row != 0 && due.length >= least ? due : SnapshotTarget{};
}

void RecurrentStateGroup::finish_decode(KvAllocation& allocation, TokenView text, bool is_written,
                                        int64_t step) {
  const auto [row, length] = std::exchange(allocation.due_snapshot, {});
  pool_.unpin(row);
  const int pages = length / kPageTokens;
  const CachedPage* last_page = index_.probe(text, pages - 1);
  // A probe compares no tokens, but the commit of that page has.
  if (!is_written || allocation.withdrawn || last_page == nullptr || allocation.committed_pages != pages ||
      last_page->prefix != allocation.committed_prefix || has_snapshot(last_page->prefix))
    return;

  std::erase_if(allocation.snapshots_taken, [&](const TakenSnapshot& taken) { return !still_holds(taken); });
  for (const TakenSnapshot& taken : allocation.snapshots_taken) {
    const Tier tier = pool_.at(taken.row).tier;
    if (tier == Tier::kAnswer) {
      pool_.set_tier(taken.row, Tier::kSpare);
    } else if (tier != Tier::kSpare) {
      pool_.touch(taken.row);
    } else if (taken.is_of_answer && taken.length % kAnswerStride != 0) {
      pool_.erase(taken.row);
    }
  }
  pool_.list(row, *last_page, step);
  pool_.set_tier(row, Tier::kAnswer);
  allocation.snapshots_taken.push_back({row, last_page->prefix, length, /*is_of_answer=*/true});
}

void RecurrentStateGroup::reserve_for_transfer(KvAllocation& allocation, TokenView text) {
  const int length = prompt_snapshot_length(text.size());
  if (length == 0) return;
  const CachedPage* last_page = index_.probe(text, length / kPageTokens - 1);
  if (last_page != nullptr && has_snapshot(last_page->prefix)) return;
  const int row = pool_.claim(Tier::kKept, /*is_for_transfer=*/true);
  if (row == 0) return;
  pool_.pin(row);
  allocation.transferred_snapshot = {row, length};
}

void RecurrentStateGroup::hold_for_transfer(KvAllocation& allocation, TokenView text, int length,
                                            int64_t finished_steps) {
  const std::vector<CachedPage> pages = index_.match(text.first(length + 1));
  const int row = std::ssize(pages) == length / kPageTokens ? pool_.find(pages.back().prefix) : 0;
  if (row == 0) return;
  // What has been sent cannot be called back, so it must not depend on a sequence that may yet fail.
  const bool is_own = std::ranges::any_of(allocation.snapshots_taken, [&](const TakenSnapshot& taken) {
    return taken.row == row && still_holds(taken);
  });
  if (!is_own && written_step(row) > finished_steps) return;
  pool_.pin(row);
  allocation.transferred_snapshot = {row, length};
}

void RecurrentStateGroup::finish_transfer(KvAllocation& allocation, TokenView text, bool is_written) {
  const auto [row, length] = std::exchange(allocation.transferred_snapshot, {});
  pool_.unpin(row);
  if (!is_written || allocation.withdrawn) return;
  const std::vector<CachedPage> pages = index_.match(text.first(length + 1));
  if (std::ssize(pages) < length / kPageTokens || has_snapshot(pages.back().prefix)) return;
  pool_.list(row, pages.back(), 0);
  allocation.snapshots_taken.push_back({row, pages.back().prefix, length});
  keep_prompt_end(row, pages);
}

void RecurrentStateGroup::on_evicted(PrefixId prefix) {
  if (const int row = pool_.find(prefix)) pool_.evict(row);
}

bool RecurrentStateGroup::still_holds(const TakenSnapshot& taken) const {
  return pool_.at(taken.row).last_page.prefix == taken.prefix;
}

}  // namespace shunter
