#pragma once

#include "checkpoint/config.h"
#include "model/layers/block.h"
#include "model/weights/module.h"

namespace shunter {

/// Grouped-query attention with rotary positions, over a paged cache of keys and values.
class GqaAttention final : public Block {
 public:
  GqaAttention(const Module& self_attn, const DecoderConfig& config);

  void place_cache(Arena& arena, const CacheSize& size) override;
  [[nodiscard]] std::vector<CachePart> cache_parts() const override;
  void forward(const Step& step, ResidualStream& residual) const override;

 private:
  AttentionConfig config_;  // With this rank's heads.
  Share kv_heads_;
  float norm_epsilon_;
  FusedProjection qkv_proj_;  // With the gates last, if there are any.
  Matrix o_proj_;
  Tensor q_norm_;
  Tensor k_norm_;
  KvCache cache_;
};

}  // namespace shunter
