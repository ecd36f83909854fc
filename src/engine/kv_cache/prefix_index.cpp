#include "engine/kv_cache/prefix_index.h"

#include <algorithm>
#include <utility>

namespace shunter {
namespace {

std::span<const int32_t> compared_tokens(TokenView text, int position, int lookahead) {
  return text.tokens.subspan(static_cast<size_t>(position) * kPageTokens, kPageTokens + lookahead);
}

}  // namespace

PageTokens PageTokens::of(TokenView text, int position, int lookahead) {
  PageTokens page{.salt = std::string(position == 0 ? text.salt : "")};
  std::ranges::copy(compared_tokens(text, position, lookahead), page.tokens.begin());
  return page;
}

bool PageTokens::match(TokenView text, int position, int lookahead) const {
  const std::span<const int32_t> theirs = compared_tokens(text, position, lookahead);
  return (position > 0 || salt == text.salt) && std::equal(theirs.begin(), theirs.end(), tokens.begin());
}

/// The last compared token spreads out pages that have the same hash but cannot be shared.
uint64_t page_key(TokenView text, int position, int lookahead) {
  return text.page_hashes[position] + compared_tokens(text, position, lookahead).back();
}

PrefixIndex::PrefixIndex(int pages, bool matches_next_token, std::shared_ptr<CacheReport> report)
    : lookahead_(matches_next_token ? 1 : 0), entry_of_page_(pages), report_(std::move(report)) {
  entries_.reserve(pages + 1);
}

std::vector<CachedPage> PrefixIndex::match(TokenView text) const {
  std::vector<CachedPage> pages;
  pages.reserve(text.size() / kPageTokens);
  const Entry* entry = nullptr;
  for (int position = 0; (position + 1) * kPageTokens < text.size(); ++position) {
    const Entry* last = entry;
    const PrefixId parent = last == nullptr ? 0 : last->cached.prefix;
    const auto& guess = entry_of_page_[last == nullptr ? 0 : last->next_page];
    ++lookups_;
    entry = guess && holds((*guess)->second, parent, text, position) ? &(*guess)->second
                                                                     : find(parent, text, position);
    if (entry == nullptr) break;
    if (last != nullptr && last->next_page != entry->cached.page) last->next_page = entry->cached.page;
    pages.push_back(entry->cached);
  }
  return pages;
}

const CachedPage* PrefixIndex::probe(TokenView text, int position) const {
  if ((position + 1) * kPageTokens >= text.size()) return nullptr;
  ++lookups_;
  const auto found = entries_.find(page_key(text, position, lookahead_));
  return found == entries_.end() ? nullptr : &found->second.cached;
}

int PrefixIndex::insertable_pages(int known, int written) const {
  return std::min(written, known - lookahead_) / kPageTokens;
}

PrefixId PrefixIndex::insert(PrefixId parent, TokenView text, int position, int32_t page, int64_t step) {
  if (const Entry* equal = find(parent, text, position)) return equal->cached.prefix;
  Entry entry{.cached = {page, ++last_prefix_, step, text.page_hashes[position]},
              .parent = parent,
              .tokens = PageTokens::of(text, position, lookahead_)};
  entry_of_page_[page] = entries_.emplace(page_key(text, position, lookahead_), std::move(entry));
  if (report_) report_->add(text.page_hashes[position], CacheReport::Kind::kPage);
  return last_prefix_;
}

void PrefixIndex::erase(int32_t page) {
  const auto entry = std::exchange(entry_of_page_[page], std::nullopt);
  if (!entry) return;
  if (report_) report_->remove((*entry)->second.cached.hash, CacheReport::Kind::kPage);
  entries_.erase(*entry);
}

void PrefixIndex::evict(int32_t page) {
  const auto& entry = entry_of_page_[page];
  if (!entry) return;
  for (const EvictionListener& listener : listeners_) listener((*entry)->second.cached);
  erase(page);
}

bool PrefixIndex::holds(const Entry& entry, PrefixId parent, TokenView text, int position) const {
  return entry.parent == parent && entry.tokens.match(text, position, lookahead_);
}

const PrefixIndex::Entry* PrefixIndex::find(PrefixId parent, TokenView text, int position) const {
  for (auto [next, end] = entries_.equal_range(page_key(text, position, lookahead_)); next != end; ++next) {
    if (holds(next->second, parent, text, position)) return &next->second;
  }
  return nullptr;
}

}  // namespace shunter
