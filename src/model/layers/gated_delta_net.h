#pragma once

#include "checkpoint/config.h"
#include "model/layers/block.h"
#include "model/weights/module.h"
#include "ops/gdn.h"

namespace shunter {

/// Gated DeltaNet, which is Qwen3.5's linear attention. In place of pages it keeps a state of fixed size for
/// each sequence.
class GatedDeltaNet final : public Block {
 public:
  GatedDeltaNet(const Module& linear_attn, const DecoderConfig& config);

  void place_cache(Arena& arena, const CacheSize& size) override;
  [[nodiscard]] std::vector<CachePart> cache_parts() const override;
  void forward(const Step& step, ResidualStream& residual) const override;

 private:
  GdnConfig config_;  // Its head counts are this rank's.
  Share key_heads_;
  Share heads_;
  float norm_epsilon_;
  FusedProjection in_proj_qkvz_;
  FusedProjection in_proj_ba_;  // Kept apart, because FP8 releases leave these two unquantised.
  Tensor conv1d_;
  Tensor a_log_;
  Tensor dt_bias_;
  Tensor norm_;
  Matrix out_proj_;
  GdnState state_;
};

}  // namespace shunter
