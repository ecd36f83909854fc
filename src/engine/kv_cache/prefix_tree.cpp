#include "engine/kv_cache/prefix_tree.h"

namespace shunter {

PrefixNode* PrefixTree::find(const PrefixNode* parent, TokenView text, int position) {
  for (auto [next, end] = nodes_.equal_range(page_key(text, position, lookahead_)); next != end; ++next) {
    PrefixNode& node = next->second;
    if (node.parent == parent && !node.is_private && node.tokens.match(text, position, lookahead_))
      return &node;
  }
  return nullptr;
}

const PrefixNode* PrefixTree::probe(TokenView text, int position) const {
  if ((position + 1) * kPageTokens >= text.size()) return nullptr;
  const auto found = nodes_.find(page_key(text, position, lookahead_));
  return found == nodes_.end() ? nullptr : &found->second;
}

PrefixNode& PrefixTree::add(PrefixNode* parent, TokenView text, int position) {
  PrefixNode* node = find(parent, text, position);
  if (node == nullptr) {
    const uint64_t key = page_key(text, position, lookahead_);
    node = &nodes_
                .emplace(key, PrefixNode{.parent = parent,
                                         .hash = text.page_hashes[position],
                                         .key = key,
                                         .tokens = PageTokens::of(text, position, lookahead_)})
                ->second;
    if (parent != nullptr) hold(*parent);
  }
  hold(*node);
  return *node;
}

PrefixNode& PrefixTree::add_private() {
  const uint64_t key = ++private_nodes_;
  return nodes_.emplace(key, PrefixNode{.holders = 1, .is_private = true, .key = key})->second;
}

void PrefixTree::release(PrefixNode& node) {
  for (PrefixNode* next = &node; next != nullptr && --next->holders == 0;) {
    auto place = nodes_.equal_range(next->key).first;
    while (&place->second != next) ++place;
    next = next->parent;
    nodes_.erase(place);
  }
}

}  // namespace shunter
