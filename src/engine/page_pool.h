#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "ops/batch.h"

namespace shunter {

/// Names a run of whole pages of tokens from the start of a sequence. No id is ever given out twice.
using PrefixId = uint64_t;

/// One sequence's pages, in order.
struct PageTable {
  std::vector<int32_t> pages;
  int published = 0;    // How many of them the pool has been told the tokens of.
  PrefixId prefix = 0;  // Of those tokens; 0 for none.

  [[nodiscard]] int capacity() const { return static_cast<int>(pages.size()) * kPageTokens; }
};

/// Hands out the pages of the KV cache, and lets sequences that start alike share them.
///
/// A full page is found by the prefix before it and by its own tokens, compared exactly: no hash can make two
/// texts share a page. It stays findable after its last holder has gone, until its memory is needed.
class PagePool {
 public:
  PagePool(int pages, bool reuse_prefixes);

  /// Gives an empty `table` room for all of `tokens`, or changes nothing if there is none. Returns how many
  /// tokens are cached already, which is never all of them: the last must run to give logits.
  std::optional<int> open(PageTable& table, std::span<const int32_t> tokens);
  /// What `open` would return now.
  [[nodiscard]] int cached(std::span<const int32_t> tokens) const {
    return longest_match(tokens.first(tokens.size() - 1)).capacity();
  }
  /// Adds one page, unless every page is held.
  bool extend(PageTable& table);
  /// Offers the full pages among `tokens`, a sequence's first, to later `open` calls.
  void publish(PageTable& table, std::span<const int32_t> tokens);
  void close(PageTable& table);

  [[nodiscard]] int held() const { return static_cast<int>(held_.size()); }

 private:
  struct Contents {
    PrefixId before;
    std::array<int32_t, kPageTokens> tokens;

    Contents(PrefixId prefix, std::span<const int32_t> sequence, size_t page_index);
    bool operator<(const Contents& other) const {
      return std::tie(before, tokens) < std::tie(other.before, other.tokens);
    }
  };
  struct Entry {
    int32_t page;
    PrefixId through;
  };
  using Index = std::map<Contents, Entry>;
  struct Page {
    int holders = 0;
    std::list<int32_t>::iterator node;  // In `held_` or `idle_`. Splicing it across allocates nothing.
    std::optional<Index::iterator> entry;
  };

  [[nodiscard]] PageTable longest_match(std::span<const int32_t> tokens) const;
  void hold(int32_t page);

  bool reuse_prefixes_;
  std::vector<Page> pages_;
  std::list<int32_t> held_;
  std::list<int32_t> idle_;  // In the order of taking: blank pages, then the least recently used.
  Index index_;
  PrefixId last_prefix_ = 0;
};

}  // namespace shunter
