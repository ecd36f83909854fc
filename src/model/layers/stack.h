#pragma once

#include <memory>
#include <vector>

#include "checkpoint/config.h"
#include "model/layers/block.h"
#include "model/weights/module.h"

namespace shunter {

struct LayerBlocks {
  std::unique_ptr<Block> attention;
  std::unique_ptr<Block> feed_forward;
};

/// Pre-norm layers on one residual stream, and a last norm.
class Stack {
 public:
  /// `first_layer` is the number that its first layer has in a step's ExpertLoad.
  Stack(const Module& last_norm, const DecoderConfig& config, int64_t first_layer);
  void append(const Module& layer, LayerBlocks blocks);

  /// Appends `Block::expert_weight` of each block that has experts.
  void list_expert_weights(std::vector<Matrix>& weights) const;
  void place_cache(Arena& arena, const CacheSize& size);
  void list_cache_parts(std::vector<CachePart>& parts) const;
  /// The attention block of a layer, which is numbered as in a step.
  [[nodiscard]] const Block& attention(int64_t layer) const {
    return *blocks_.at(2 * (layer - first_layer_)).block;
  }

  /// Takes `residual`, plus the optional `addend`, through every block and the last norm. All three are
  /// [tokens, hidden].
  [[nodiscard]] Tensor run(const Step& step, const Tensor& residual, const Tensor& addend = {}) const;

 private:
  struct NormedBlock {
    Tensor norm;
    std::unique_ptr<Block> block;
  };
  class Pass;

  int64_t hidden_;
  int64_t first_layer_;
  float norm_epsilon_;
  float norm_offset_;
  float residual_scale_;
  std::vector<NormedBlock> blocks_;
  Tensor last_norm_;
};

}  // namespace shunter
