#include "engine/page_pool.h"

#include <algorithm>
#include <utility>

#include "base/integers.h"

namespace shunter {

PagePool::Contents::Contents(PrefixId prefix, std::span<const int32_t> sequence, size_t page_index)
    : before(prefix), tokens() {
  std::ranges::copy(sequence.subspan(page_index * kPageTokens, kPageTokens), tokens.begin());
}

PagePool::PagePool(int pages, bool reuse_prefixes) : reuse_prefixes_(reuse_prefixes), pages_(pages) {
  for (int32_t page = 0; page < pages; ++page) pages_[page].node = idle_.insert(idle_.end(), page);
}

std::optional<int> PagePool::open(PageTable& table, std::span<const int32_t> tokens) {
  PageTable match = longest_match(tokens.first(tokens.size() - 1));
  const auto shared =
      std::ranges::count_if(match.pages, [&](int32_t page) { return pages_[page].holders > 0; });
  if (ceil_div(std::ssize(tokens), kPageTokens) - shared > std::ssize(idle_)) return std::nullopt;

  table = std::move(match);
  const int cached = table.capacity();
  for (const int32_t page : table.pages) hold(page);
  while (table.capacity() < std::ssize(tokens)) extend(table);
  return cached;
}

bool PagePool::extend(PageTable& table) {
  if (idle_.empty()) return false;
  const int32_t page = idle_.front();
  if (const auto entry = std::exchange(pages_[page].entry, std::nullopt)) index_.erase(*entry);
  hold(page);
  table.pages.push_back(page);
  return true;
}

void PagePool::publish(PageTable& table, std::span<const int32_t> tokens) {
  if (!reuse_prefixes_) return;
  for (; table.published < std::ssize(tokens) / kPageTokens; ++table.published) {
    const int32_t page = table.pages[table.published];
    // If another sequence wrote the same page first, this copy stays private and the chain goes on from that.
    const auto [entry, is_new] =
        index_.try_emplace(Contents(table.prefix, tokens, table.published), Entry{page, ++last_prefix_});
    if (is_new) pages_[page].entry = entry;
    table.prefix = entry->second.through;
  }
}

void PagePool::close(PageTable& table) {
  // From the end, so that a prefix is evicted only after the pages that continue it.
  for (; !table.pages.empty(); table.pages.pop_back()) {
    Page& page = pages_[table.pages.back()];
    if (--page.holders == 0) idle_.splice(page.entry ? idle_.end() : idle_.begin(), held_, page.node);
  }
  table = {};
}

PageTable PagePool::longest_match(std::span<const int32_t> tokens) const {
  PageTable match;
  for (; match.published < std::ssize(tokens) / kPageTokens; ++match.published) {
    const auto entry = index_.find(Contents(match.prefix, tokens, match.published));
    if (entry == index_.end()) break;
    match.pages.push_back(entry->second.page);
    match.prefix = entry->second.through;
  }
  return match;
}

void PagePool::hold(int32_t page) {
  if (pages_[page].holders++ == 0) held_.splice(held_.end(), idle_, pages_[page].node);
}

}  // namespace shunter
