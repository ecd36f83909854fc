#include "engine/kv_cache/full_attention_group.h"

#include <algorithm>

#include "base/integers.h"

namespace shunter {

FullAttentionGroup::FullAttentionGroup(int pages, PrefixIndex& index, const int64_t& step)
    : index_(index), step_(step), pages_(pages) {
  for (int32_t page = 0; page < pages; ++page) pages_[page].node = free_.insert(free_.end(), page);
}

int64_t FullAttentionGroup::ready_step(std::span<const CachedPage> prefix) const {
  return std::ranges::max(prefix, {}, &CachedPage::written_step).written_step;
}

int FullAttentionGroup::missing_pages(const AllocationRequest& request) const {
  const auto already_held = std::ranges::count_if(
      request.reused, [&](const CachedPage& cached) { return pages_[cached.page].holders > 0; });
  return static_cast<int>(ceil_div(request.tokens, kPageTokens) - already_held + request.spare_pages -
                          std::ssize(free_));
}

void FullAttentionGroup::allocate(KvAllocation& allocation, const AllocationRequest& request) {
  for (const CachedPage& cached : request.reused) hold(allocation, cached.page);
  allocation.committed_pages = static_cast<int>(request.reused.size());
  allocation.committed_prefix = request.reused.empty() ? 0 : request.reused.back().prefix;
  grow(allocation, request.tokens);
}

bool FullAttentionGroup::grow(KvAllocation& allocation, int tokens) {
  while (std::ssize(allocation.pages) * kPageTokens < tokens) {
    if (free_.empty()) return false;
    index_.evict(free_.front());
    hold(allocation, free_.front());
  }
  return true;
}

void FullAttentionGroup::commit(KvAllocation& allocation, TokenView text, int written) {
  list(allocation, text, index_.insertable_pages(text.size(), written), step_);
}

void FullAttentionGroup::list(KvAllocation& allocation, TokenView text, int end, int64_t written_step) {
  for (int& position = allocation.committed_pages; position < end; ++position) {
    allocation.committed_prefix =
        index_.insert(allocation.committed_prefix, text, position, allocation.pages[position], written_step);
    if (index_.contains(allocation.pages[position])) continue;
    if (const CachedPage* equal = index_.probe(text, position))
      touch(allocation.equal_pages.emplace_back(position, equal->page).second);
  }
}

void FullAttentionGroup::withdraw(const KvAllocation& allocation) {
  for (const int32_t page : std::span(allocation.pages).subspan(allocation.reused_pages)) index_.erase(page);
}

void FullAttentionGroup::free(const KvAllocation& allocation) {
  // The last page goes first, so that a prefix is evicted only after the pages that continue it.
  auto equal = allocation.equal_pages.rbegin();
  for (size_t count = allocation.pages.size(); count > 0; --count) {
    if (equal != allocation.equal_pages.rend() && equal->first == count - 1) touch((equal++)->second);
    const int32_t page = allocation.pages[count - 1];
    if (--pages_[page].holders > 0) continue;
    free_.splice(index_.contains(page) ? free_.end() : free_.begin(), held_, pages_[page].node);
  }
}

void FullAttentionGroup::touch(int32_t page) {
  if (pages_[page].holders == 0 && index_.contains(page)) free_.splice(free_.end(), free_, pages_[page].node);
}

void FullAttentionGroup::hold(KvAllocation& allocation, int32_t page) {
  if (pages_[page].holders++ == 0) held_.splice(held_.end(), free_, pages_[page].node);
  allocation.pages.push_back(page);
}

}  // namespace shunter
