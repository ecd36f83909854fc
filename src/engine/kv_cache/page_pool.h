#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "engine/common/capacity.h"
#include "engine/kv_cache/snapshot_pool.h"
#include "ops/batch.h"

namespace shunter {

/// A sequence's tokens, as the prefix cache tells them apart.
struct SaltedTokens {
  std::span<const int32_t> tokens;
  std::string_view salt;  // As in Request.

  [[nodiscard]] SaltedTokens first(size_t count) const { return {tokens.first(count), salt}; }
};

/// One sequence's pages, in order.
struct PageTable {
  std::vector<int32_t> pages;
  int published = 0;       // How many of them the pool has been told the tokens of.
  PrefixId prefix = 0;     // Of those tokens; 0 for none.
  int found = 0;           // How many of them were cached when the table was opened.
  int64_t found_step = 0;  // The last step that writes those, or their snapshot. It may be in flight.
  bool withdrawn = false;  // What this sequence computes is offered to no other.
  std::vector<std::pair<int, PrefixId>> snapshots_taken;  // Each row, and what it stood for.
  // With recurrent state, as things stood when the table was opened.
  int snapshot = 0;     // The row that has the state after the cached tokens.
  int seen_before = 0;  // The tokens whose pages were found, with or without a snapshot.

  [[nodiscard]] int capacity() const { return static_cast<int>(pages.size()) * kPageTokens; }
};

/// Hands out the pages of the KV cache, and lets sequences that start alike share them.
///
/// A full page is found by the prefix before it and by its own tokens, compared exactly: no hash can make two
/// texts share a page. A first page is found by the salt too, so each salt has a tree of prefixes to itself.
/// A page stays findable after its last holder has gone, until its memory is needed.
///
/// A drafting layer caches each position under the token after it, so with drafts that token must match too.
/// With recurrent state, pages are shared only up to one that has a snapshot.
class PagePool {
 public:
  PagePool(const Capacity& capacity, bool reuse_prefixes);

  /// Gives an empty `table` room for all of `text` and the slack, or changes nothing if there is none, or
  /// if fewer than `spare` pages would be left. Returns how many tokens are cached already, which is never
  /// all of them: the last must run to give logits. Nor is it more than `most_cached`.
  std::optional<int> open(PageTable& table, SaltedTokens text, int spare = 0,
                          std::optional<int> most_cached = {});
  /// What `open` would return now.
  [[nodiscard]] int cached(SaltedTokens text) const { return longest_match(text).capacity(); }
  /// The `found_step` that `open` would give now.
  [[nodiscard]] int64_t found_step(SaltedTokens text) const { return longest_match(text).found_step; }
  /// Adds one page, unless every page is held.
  bool extend(PageTable& table);
  /// Offers later `open` calls the full pages among the first `written` of a sequence's known `text`.
  void publish(PageTable& table, SaltedTokens text, int written);
  /// Takes back every page and snapshot that the table's sequence has offered, and refuses any more.
  void withdraw(PageTable& table);
  void close(PageTable& table);

  void start_step() { snapshots_.start_step(); }
  /// The row to which this step must write the state after the first `length` of `text`, whose pages have
  /// been published. 0 if it need not, or cannot.
  int take_snapshot(PageTable& table, SaltedTokens text, int length);

  [[nodiscard]] int held() const { return static_cast<int>(held_.size()); }

 private:
  struct Contents {
    PrefixId before;
    std::array<int32_t, kPageTokens + 1> tokens;
    std::string salt;  // Empty but in a first page.

    bool operator<(const Contents& other) const {
      return std::tie(before, salt, tokens) < std::tie(other.before, other.salt, other.tokens);
    }
  };
  struct Entry {
    int32_t page;
    PrefixId through;
    int64_t step;      // The page has been written by the end of this one.
    int snapshot = 0;  // Which may since have gone to another prefix.
  };
  using Index = std::map<Contents, Entry>;
  struct Page {
    int holders = 0;
    std::list<int32_t>::iterator node;  // In `held_` or `idle_`. Splicing it across allocates nothing.
    std::optional<Index::iterator> entry;
  };

  [[nodiscard]] Contents contents(PrefixId before, SaltedTokens text, size_t page_index) const;
  /// It leaves the last token out.
  [[nodiscard]] PageTable longest_match(SaltedTokens text) const;
  void unlist(int32_t page);
  void hold(int32_t page);

  Capacity capacity_;
  bool reuse_prefixes_;
  int lookahead_;  // Tokens after a page that count among its contents.
  SnapshotPool snapshots_;
  std::vector<Page> pages_;
  std::list<int32_t> held_;
  std::list<int32_t> idle_;  // In the order of taking: blank pages, then the least recently used.
  Index index_;
  PrefixId last_prefix_ = 0;
};

}  // namespace shunter
