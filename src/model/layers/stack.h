#pragma once

#include <memory>
#include <vector>

#include "checkpoint/config.h"
#include "model/layers/block.h"
#include "model/weights/module.h"
#include "ops/hyper_connections.h"

namespace shunter {

struct LayerBlocks {
  std::unique_ptr<Block> attention;
  std::unique_ptr<Block> feed_forward;
};

/// Pre-norm layers on one residual stream or, with hyper-connections, on several; and a last norm.
class Stack {
 public:
  struct Result {
    Tensor hidden;  // [tokens, hidden], after the last norm
    Tensor state;  // What an MTP layer reads: `hidden`, or all the streams before they are collapsed into it.
  };

  /// `owner` has the weights that collapse several streams for the last norm. `first_layer` is the number
  /// that its first layer has in a step's ExpertLoad.
  Stack(const Module& owner, const Module& last_norm, const DecoderConfig& config, int64_t first_layer);
  void append(const Module& layer, LayerBlocks blocks);

  /// Appends `Block::expert_weight` of each block that has experts.
  void list_expert_weights(std::vector<Matrix>& weights) const;
  void place_cache(Arena& arena, const CacheSize& size);
  void list_cache_parts(std::vector<CachePart>& parts) const;
  /// The attention block of a layer, which is numbered as in a step.
  [[nodiscard]] const Block& attention(int64_t layer) const {
    return *blocks_.at(2 * (layer - first_layer_)).block;
  }

  /// Takes `residual`, with `addend` added to each of its streams, through every block and the last norm.
  /// They are [tokens, streams * hidden] and [tokens, hidden], and may be overwritten. `residual` is
  /// optional.
  [[nodiscard]] Result run(const Step& step, const Tensor& residual, const Tensor& addend) const;

 private:
  struct NormedBlock {
    Tensor norm;
    HyperWeights hyper;
    std::unique_ptr<Block> block;
  };
  class Pass;

  /// Reads NAME_fn, NAME_base and NAME_scale, if the model has hyper-connections.
  [[nodiscard]] HyperWeights read_hyper(const Module& owner, const std::string& name, bool is_head) const;

  int64_t hidden_;
  int64_t first_layer_;
  float norm_epsilon_;
  float norm_offset_;
  float residual_scale_;
  HyperConfig hyper_;
  TensorNames names_;
  std::vector<NormedBlock> blocks_;
  Tensor last_norm_;
  HyperWeights last_hyper_;
};

}  // namespace shunter
