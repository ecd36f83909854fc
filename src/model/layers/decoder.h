#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "model/layers/stack.h"

namespace shunter {

/// The parts of an MTP (multi-token prediction) layer, which drafts tokens for speculation.
struct DraftModules {
  Module embedding_norm;
  Module hidden_norm;
  Module projection;  // Its columns take the embedding and then the hidden state.
  Module layer;
  Module last_norm;
  std::optional<Module>
      hidden_projection;  // If set, it takes the hidden state, and `projection` the embedding.

  /// Finds the parts under Qwen3.5's names, which a separate draft checkpoint has too.
  static DraftModules of_mtp(const Module& root);
};

/// The checkpoint's modules that a family builds its model from.
struct Tree {
  Module root;
  Module model;  // Has the embeddings, the layers and the norm.
  bool wants_drafts = false;
  std::optional<DraftModules> draft;
  const char* layers = "layers";  // The child of `model` that lists the layers.

  /// Whether the family should set `draft`, if its checkpoint has such a layer.
  [[nodiscard]] bool lacks_draft() const { return wants_drafts && !draft; }
};

/// Embeddings, a stack of layers, the output head, and optionally a MTP layer. A family supplies each
/// layer's blocks. Every rank holds the embeddings and the head whole, so all TP ranks get the same logits.
///
/// Its methods queue work, and their results are in `step.scratch`.
class Decoder {
 public:
  /// The MTP layer's index is the number of ordinary layers.
  using LayerBuilder = std::function<LayerBlocks(const Module& layer, int64_t index)>;

  struct Pass {
    Tensor hidden;       // [tokens, hidden], after the last norm
    Tensor state;        // As in `Stack::Result`.
    Tensor last_tokens;  // As in LocateTokens.
  };

  Decoder(const Tree& tree, DecoderConfig config, const LayerBuilder& build_layer);

  [[nodiscard]] const DecoderConfig& config() const { return config_; }
  [[nodiscard]] int64_t layers_with_draft() const { return config_.layers + (drafter_ ? 1 : 0); }
  /// `Block::expert_weight` of each block that has experts.
  [[nodiscard]] std::vector<Matrix> expert_weights() const;
  void place_cache(Arena& arena, const CacheSize& size);
  /// The tensors that a KV transfer must copy, in order of their layers. Valid after place_cache().
  [[nodiscard]] std::vector<CachePart> cache_parts() const;
  [[nodiscard]] std::vector<ContextRead> context_reads(int64_t layer) const;

  /// Runs the model on `step.batch`, whose tokens are in `history`.
  [[nodiscard]] Pass forward(Step step, const Tensor& history) const;
  /// Runs the MTP layer on each position's `state` and the token after it. The result stands for the next
  /// position's.
  [[nodiscard]] Stack::Result draft(Step step, const Tensor& history, const Tensor& state) const;
  /// Returns F32 [rows, vocabulary].
  [[nodiscard]] Tensor logits(const Step& step, const Tensor& hidden) const;

 private:
  struct Drafter {
    Tensor embedding_norm;
    Tensor hidden_norm;
    Matrix from_embedding;
    Matrix from_hidden;
    Stack stack;
  };

  [[nodiscard]] Drafter read_drafter(const DraftModules& modules, const LayerBuilder& build_layer) const;
  /// Fills in `step`, and gives the embeddings of the tokens that are `ahead` of its positions as `hidden`.
  Pass embed(Step& step, const Tensor& history, int ahead) const;

  DecoderConfig config_;
  Layout layout_;
  Tensor frequencies_;
  Matrix embed_tokens_;
  Stack stack_;
  Matrix lm_head_;
  std::optional<Drafter> drafter_;
};

}  // namespace shunter
