#include "engine/kv_cache/page_pool.h"

#include <algorithm>
#include <utility>

#include "base/integers.h"

namespace shunter {

PagePool::PagePool(const Capacity& capacity, bool reuse_prefixes)
    : capacity_(capacity),
      reuse_prefixes_(reuse_prefixes),
      lookahead_(capacity.drafts > 0 ? 1 : 0),
      snapshots_(capacity.sequences, capacity.snapshots),
      pages_(capacity.pages) {
  for (int32_t page = 0; page < capacity.pages; ++page) pages_[page].node = idle_.insert(idle_.end(), page);
}

std::optional<int> PagePool::open(PageTable& table, SaltedTokens text, int spare,
                                  std::optional<int> most_cached) {
  PageTable match = longest_match(most_cached ? text.first(*most_cached + 1) : text);
  const int64_t room = std::ssize(text.tokens) + capacity_.slack();
  const auto shared =
      std::ranges::count_if(match.pages, [&](int32_t page) { return pages_[page].holders > 0; });
  if (ceil_div(room, kPageTokens) - shared + spare > std::ssize(idle_)) return std::nullopt;

  table = std::move(match);
  const int cached = table.capacity();
  for (const int32_t page : table.pages) hold(page);
  if (table.snapshot != 0) snapshots_.read(table.snapshot);
  while (table.capacity() < room) extend(table);
  return cached;
}

bool PagePool::extend(PageTable& table) {
  if (idle_.empty()) return false;
  const int32_t page = idle_.front();
  unlist(page);
  hold(page);
  table.pages.push_back(page);
  return true;
}

void PagePool::publish(PageTable& table, SaltedTokens text, int written) {
  if (!reuse_prefixes_ || table.withdrawn) return;
  const int settled = std::min(written, static_cast<int>(text.tokens.size()) - lookahead_);
  for (; table.published < settled / kPageTokens; ++table.published) {
    const int32_t page = table.pages[table.published];
    // If another sequence wrote the same page first, this copy stays private and the chain goes on from that.
    const auto [entry, is_new] = index_.try_emplace(contents(table.prefix, text, table.published),
                                                    Entry{page, ++last_prefix_, snapshots_.step()});
    if (is_new) pages_[page].entry = entry;
    table.prefix = entry->second.through;
  }
}

void PagePool::withdraw(PageTable& table) {
  table.withdrawn = true;
  for (const int32_t page : std::span(table.pages).subspan(table.found)) unlist(page);
  for (const auto& [row, prefix] : table.snapshots_taken) snapshots_.withdraw(row, prefix);
}

void PagePool::close(PageTable& table) {
  // From the end, so that a prefix is evicted only after the pages that continue it.
  for (; !table.pages.empty(); table.pages.pop_back()) {
    Page& page = pages_[table.pages.back()];
    if (--page.holders == 0) idle_.splice(page.entry ? idle_.end() : idle_.begin(), held_, page.node);
  }
  table = {};
}

int PagePool::take_snapshot(PageTable& table, SaltedTokens text, int length) {
  Entry* last = nullptr;
  for (int page = 0; page < length / kPageTokens; ++page) {
    const auto found = index_.find(contents(last != nullptr ? last->through : 0, text, page));
    if (found == index_.end()) return 0;
    last = &found->second;
  }
  if (last == nullptr || snapshots_.stands_for(last->snapshot, last->through)) return 0;
  last->snapshot = snapshots_.take(last->through);
  table.snapshots_taken.emplace_back(last->snapshot, last->through);
  return last->snapshot;
}

PagePool::Contents PagePool::contents(PrefixId before, SaltedTokens text, size_t page_index) const {
  Contents contents{.before = before, .salt = std::string(page_index == 0 ? text.salt : "")};
  std::ranges::copy(text.tokens.subspan(page_index * kPageTokens, kPageTokens + lookahead_),
                    contents.tokens.begin());
  return contents;
}

PageTable PagePool::longest_match(SaltedTokens text) const {
  PageTable match;
  int64_t step = 0;
  for (PrefixId prefix = 0; match.capacity() + kPageTokens < std::ssize(text.tokens);) {
    const auto found = index_.find(contents(prefix, text, match.pages.size()));
    if (found == index_.end()) break;
    const Entry& entry = found->second;
    match.pages.push_back(entry.page);
    prefix = entry.through;
    step = std::max(step, entry.step);
    if (capacity_.needs_snapshots() && !snapshots_.is_ready(entry.snapshot, prefix)) continue;
    match.found_step =
        capacity_.needs_snapshots() ? std::max(step, snapshots_.written_in(entry.snapshot)) : step;
    match.found = match.published = static_cast<int>(match.pages.size());
    match.prefix = prefix;
    match.snapshot = entry.snapshot;
  }
  match.seen_before = match.capacity();
  match.pages.resize(match.published);
  return match;
}

void PagePool::unlist(int32_t page) {
  if (const auto entry = std::exchange(pages_[page].entry, std::nullopt)) index_.erase(*entry);
}

void PagePool::hold(int32_t page) {
  if (pages_[page].holders++ == 0) held_.splice(held_.end(), idle_, pages_[page].node);
}

}  // namespace shunter
