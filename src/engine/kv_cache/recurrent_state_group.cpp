#include "engine/kv_cache/recurrent_state_group.h"

#include <algorithm>
#include <utility>

namespace shunter {

size_t RecurrentStateGroup::resumable_pages(std::span<const CachedPage> prefix) const {
  for (size_t pages = prefix.size(); pages > 0; --pages) {
    const auto found = row_of_prefix_.find(prefix[pages - 1].prefix);
    if (found != row_of_prefix_.end() && rows_[found->second].written_step < step_) return pages;
  }
  return 0;
}

int64_t RecurrentStateGroup::ready_step(std::span<const CachedPage> prefix) const {
  return rows_[row_of_prefix_.at(prefix.back().prefix)].written_step;
}

void RecurrentStateGroup::allocate(KvAllocation& allocation, const AllocationRequest& request) {
  allocation.matched_tokens = request.matched_pages * kPageTokens;
  if (request.reused.empty() || allocation.receives_state) return;
  const int row = row_of_prefix_.at(request.reused.back().prefix);
  rows_[row].used_step = step_;
  allocation.resume_row = first_row_ + row;
}

void RecurrentStateGroup::withdraw(const KvAllocation& allocation) {
  for (const auto& [row, prefix] : allocation.snapshots_taken) {
    if (rows_[row].prefix == prefix) clear(rows_[row]);
  }
}

Snapshots RecurrentStateGroup::plan(KvAllocation& allocation, TokenView text, int begin, int end) {
  Snapshots snapshots{.from_row = std::exchange(allocation.resume_row, 0)};
  if (end - begin == 1) return snapshots;
  // A chunk can keep one snapshot. The best place is where its prompt parts from an earlier one, since more
  // prompts are likely to part there. The next best is the prompt's end, which a next turn will want.
  for (const int length : {allocation.matched_tokens, (text.size() - 1) / kPageTokens * kPageTokens}) {
    if (snapshots.to[0].row != 0 || length <= begin || length > end) continue;
    snapshots.to[0].row = take(allocation, text, length);
    snapshots.to[0].length = length;
  }
  return snapshots;
}

void RecurrentStateGroup::on_evicted(PrefixId prefix) {
  const auto found = row_of_prefix_.find(prefix);
  if (found == row_of_prefix_.end()) return;
  Row& row = rows_[found->second];
  clear(row);
  if (row.used_step < step_) row.used_step = 0;
}

int RecurrentStateGroup::take(KvAllocation& allocation, TokenView text, int length) {
  const std::vector<CachedPage> pages = index_.match(text.first(length + 1));
  if (std::ssize(pages) < length / kPageTokens || row_of_prefix_.contains(pages.back().prefix)) return 0;
  const auto oldest = std::ranges::min_element(rows_, {}, &Row::used_step);
  if (oldest == rows_.end() || oldest->used_step == step_) return 0;

  const PrefixId prefix = pages.back().prefix;
  const auto row = static_cast<int>(oldest - rows_.begin());
  clear(*oldest);
  *oldest = {prefix, step_, step_, pages.back().hash};
  if (CacheReport* report = index_.report()) report->add(oldest->hash, CacheReport::Kind::kSnapshot);
  row_of_prefix_[prefix] = row;
  allocation.snapshots_taken.emplace_back(row, prefix);
  return first_row_ + row;
}

void RecurrentStateGroup::clear(Row& row) {
  if (row_of_prefix_.erase(std::exchange(row.prefix, 0)) == 0) return;
  if (CacheReport* report = index_.report()) report->remove(row.hash, CacheReport::Kind::kSnapshot);
}

}  // namespace shunter
