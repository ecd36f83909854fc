#pragma once

#include <unordered_map>

#include "engine/kv_cache/prefix_index.h"

namespace shunter {

struct HostEntry;

/// A run of whole pages from the start of a sequence, and what the host tier has of its last page.
struct PrefixNode {
  PrefixNode* parent = nullptr;
  HostEntry* page = nullptr;
  HostEntry* state = nullptr;  // The snapshot after the page.
  int holders = 0;
  int resumptions = 0;  // How many sequences have gone on from here.
  bool is_private = false;
  PageHash hash = 0;
  uint64_t key = 0;
  PageTokens tokens;
};

/// Names the prefixes of which some page is cached, on the host or by any DP rank of a pool. A device may
/// have the start of a prefix and the host its end, so a node lives as long as one after it does.
///
/// Like PrefixIndex, it compares every token and the salt, and uses hashes only to pick buckets.
class PrefixTree {
 public:
  explicit PrefixTree(bool matches_next_token) : lookahead_(matches_next_token ? 1 : 0) {}

  /// The node of `text`'s page at `position`, or null. `parent` is null for the first page.
  [[nodiscard]] PrefixNode* find(const PrefixNode* parent, TokenView text, int position);
  /// A node with the hash of that page, or null. It compares no tokens, so it is a hint.
  [[nodiscard]] const PrefixNode* probe(TokenView text, int position) const;

  // The caller holds the node that these two return, and must release it.
  /// Works like `find`, but makes the node if there is none.
  PrefixNode& add(PrefixNode* parent, TokenView text, int position);
  /// Makes a node that no search finds.
  PrefixNode& add_private();

  static void hold(PrefixNode& node) { ++node.holders; }
  void release(PrefixNode& node);

  [[nodiscard]] size_t size() const { return nodes_.size(); }

 private:
  int lookahead_;
  uint64_t private_nodes_ = 0;
  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::unordered_multimap<uint64_t, PrefixNode> nodes_{&memory_};
};

}  // namespace shunter
