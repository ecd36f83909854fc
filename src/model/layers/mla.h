#pragma once

#include <optional>

#include "model/layers/indexer.h"

namespace shunter {

/// Multi-head latent attention (MLA). Every TP rank holds the whole cache, and a share of the heads.
///
/// In a model with sparse attention it attends only to chosen tokens: its indexer's, or without one, those of
/// the last layer that has one.
class MlaAttention final : public Block {
 public:
  MlaAttention(const Module& self_attn, const DecoderConfig& config, bool has_indexer);

  void place_cache(Arena& arena, const CacheSize& size) override;
  [[nodiscard]] std::vector<CachePart> cache_parts() const override;
  [[nodiscard]] std::vector<ContextRead> context_reads() const override;
  void forward(const Step& step, ResidualStream& residual) const override;

 private:
  /// Writes the cache, runs the indexer, and returns the queries: [tokens, heads * (nope + rope)].
  [[nodiscard]] Tensor compress(const Step& step, const LinearInput& hidden) const;

  MlaConfig config_;
  int64_t heads_;  // The heads of this rank.
  float scale_;
  int64_t top_k_;              // 0 if attention is dense.
  FusedProjection down_proj_;  // Gives the queries, compressed or not, and the latent.
  Tensor q_a_layernorm_;
  Matrix q_b_proj_;
  Tensor kv_a_layernorm_;
  // The parts of kv_b_proj, as `MlaAttend` takes them.
  Matrix key_absorption_;
  Matrix key_expansion_;
  Matrix value_proj_;
  Matrix o_proj_;
  MlaCache cache_;
  float cache_scale_ = 1;
  std::optional<Indexer> indexer_;
};

}  // namespace shunter
