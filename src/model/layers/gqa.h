#pragma once

#include "checkpoint/config.h"
#include "model/layers/block.h"
#include "model/layers/cache_scales.h"
#include "model/weights/module.h"

namespace shunter {

/// Grouped-query attention (GQA) with RoPE, over a paged cache of keys and values.
class GqaAttention final : public Block {
 public:
  GqaAttention(const Module& self_attn, const DecoderConfig& config);

  void place_cache(Arena& arena, const CacheSize& size) override;
  [[nodiscard]] std::vector<CachePart> cache_parts() const override;
  [[nodiscard]] std::vector<ContextRead> context_reads() const override;
  void forward(const Step& step, ResidualStream& residual) const override;

 private:
  AttentionConfig config_;  // Its head counts are this rank's.
  Share kv_heads_;
  float norm_epsilon_;
  FusedProjection qkv_proj_;  // Qwen3.5's output gates are its fourth part.
  Matrix o_proj_;
  Tensor q_norm_;
  Tensor k_norm_;
  KvCache cache_;
  KvScales cache_scales_;
};

}  // namespace shunter
