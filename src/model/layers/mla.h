#pragma once

#include "checkpoint/config.h"
#include "model/layers/block.h"
#include "model/weights/module.h"

namespace shunter {

/// Multi-head latent attention (MLA). Every TP rank holds the whole cache, and a share of the heads.
class MlaAttention final : public Block {
 public:
  MlaAttention(const Module& self_attn, const DecoderConfig& config);

  void place_cache(Arena& arena, const CacheSize& size) override;
  [[nodiscard]] std::vector<CachePart> cache_parts() const override;
  [[nodiscard]] std::vector<ContextRead> context_reads() const override;
  void forward(const Step& step, ResidualStream& residual) const override;

 private:
  /// Writes the cache, and returns the queries: [tokens, heads * (nope + rope)].
  [[nodiscard]] Tensor compress(const Step& step, const LinearInput& hidden) const;

  MlaConfig config_;
  int64_t heads_;  // The heads of this rank.
  float scale_;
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
};

}  // namespace shunter
