#pragma once

#include <array>
#include <functional>
#include <memory_resource>
#include <optional>
#include <unordered_map>

#include "engine/kv_cache/cache_report.h"
#include "engine/kv_cache/hashed_tokens.h"
#include "ops/batch.h"

namespace shunter {

/// Names a run of whole pages from the start of a sequence. 0 is the empty run, and no id is given out twice.
using PrefixId = uint64_t;

/// A page that later requests can reuse.
struct CachedPage {
  int32_t page = 0;
  PrefixId prefix = 0;       // The prefix that ends with this page.
  int64_t written_step = 0;  // The page is complete when this step ends, which may not have happened yet.
  PageHash hash = 0;
};

/// All that must be equal, beside the prefix before it, for a page of `text` at `position` to be reused. That
/// includes the `lookahead` tokens after it: 0 or 1.
struct PageTokens {
  static PageTokens of(TokenView text, int position, int lookahead);
  [[nodiscard]] bool match(TokenView text, int position, int lookahead) const;

  std::array<int32_t, kPageTokens + 1> tokens{};
  std::string salt;  // Only a first page has one.
};

/// The bucket of that page in a hash table.
uint64_t page_key(TokenView text, int position, int lookahead);

/// Is told of a page that is about to be overwritten. It must not call the cache.
using EvictionListener = std::function<void(const CachedPage& evicted)>;

/// Finds the cached pages with which a sequence starts.
///
/// A hash only picks the bucket. A page matches if the prefix before it and its own tokens are equal, so no
/// collision can make two texts share a page. A first page must match the salt too, which gives each salt a
/// tree of prefixes to itself.
class PrefixIndex {
 public:
  /// With `matches_next_token`, the token after a page must be equal too. An MTP layer needs that,
  /// because it caches each position under the token that follows it.
  PrefixIndex(int pages, bool matches_next_token, std::shared_ptr<CacheReport> report = nullptr);

  /// The longest run of cached pages that leaves out the last token of `text`.
  [[nodiscard]] std::vector<CachedPage> match(TokenView text) const;
  /// A listed page with the hash of `text`'s page at `position`, or null. It compares no tokens, so it is a
  /// hint.
  [[nodiscard]] const CachedPage* probe(TokenView text, int position) const;
  /// How many pages can be inserted for a text of `known` tokens, of which the first `written` are cached.
  [[nodiscard]] int insertable_pages(int known, int written) const;
  /// Lists `page` as the page of `text` at `position`, which follows the prefix `parent`, and returns the
  /// prefix that ends there. If an equal page is listed already, that one stays and `page` remains private.
  PrefixId insert(PrefixId parent, TokenView text, int position, int32_t page, int64_t step);
  [[nodiscard]] bool contains(int32_t page) const { return entry_of_page_[page].has_value(); }
  /// The page must be listed.
  [[nodiscard]] const CachedPage& at(int32_t page) const {
    return entry_of_page_[page].value()->second.cached;  // NOLINT(bugprone-unchecked-optional-access)
  }
  /// Unlists a page, if it is listed, without telling the listeners.
  void erase(int32_t page);
  /// Tells the listeners, and then unlists the page. It does nothing for a page that is not listed.
  void evict(int32_t page);
  void add_eviction_listener(EvictionListener listener) { listeners_.push_back(std::move(listener)); }

  /// It has every listed page, and is null if no router reads this cache.
  [[nodiscard]] CacheReport* report() const { return report_.get(); }

  /// The pages that `match` and `probe` have looked up. Tests bound the scheduler's work by it.
  [[nodiscard]] int64_t lookups() const { return lookups_; }

 private:
  struct Entry {
    CachedPage cached;
    PrefixId parent = 0;
    // The page that last followed this one. Trying it first spares a long match its scattered hash lookups.
    mutable int32_t next_page = 0;
    PageTokens tokens;
  };
  using Entries = std::pmr::unordered_multimap<uint64_t, Entry>;

  [[nodiscard]] bool holds(const Entry& entry, PrefixId parent, TokenView text, int position) const;
  [[nodiscard]] const Entry* find(PrefixId parent, TokenView text, int position) const;

  int lookahead_;                                  // How many tokens after a page must match: 0 or 1.
  std::pmr::unsynchronized_pool_resource memory_;  // It puts the entries of a prompt next to each other.
  Entries entries_{&memory_};  // It is reserved for every page, so no rehash invalidates the iterators below.
  std::vector<std::optional<Entries::iterator>> entry_of_page_;
  std::vector<EvictionListener> listeners_;
  std::shared_ptr<CacheReport> report_;
  PrefixId last_prefix_ = 0;
  mutable int64_t lookups_ = 0;
};

}  // namespace shunter
