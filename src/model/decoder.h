#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "checkpoint/config.h"
#include "model/layers/step.h"
#include "model/weights/module.h"

namespace shunter {

struct LayerBlocks {
  std::unique_ptr<Block> attention;
  std::unique_ptr<Block> feed_forward;
};

/// Embeddings, a stack of pre-norm layers and the output head. A family supplies each layer's blocks.
/// Every rank holds the embeddings and the head whole, so all of a replica's ranks get the same logits.
class Decoder {
 public:
  using LayerBuilder = std::function<LayerBlocks(const Module& layer, int64_t index)>;

  Decoder(const Module& root, DecoderConfig config, const LayerBuilder& build_layer);

  [[nodiscard]] const DecoderConfig& config() const { return config_; }
  /// Of each block that has experts, as in Block.
  [[nodiscard]] std::vector<Matrix> expert_weights() const;
  void place_cache(Arena& arena, const CacheSize& size);

  /// Queues one pass over `step.batch`, whose tokens are in `history`. Returns the logits that follow each
  /// span's last token: F32 [spans, vocabulary], in `step.scratch`.
  [[nodiscard]] Tensor forward(Step step, const Tensor& history) const;

 private:
  struct NormedBlock {
    Tensor norm;
    std::unique_ptr<Block> block;
  };

  /// Takes the embeddings through every block and the final norm.
  [[nodiscard]] Tensor run_layers(Step step, const Tensor& residual) const;
  [[nodiscard]] Tensor score(const Step& step, const Tensor& hidden, const Tensor& last_tokens) const;

  DecoderConfig config_;
  Shard shard_;
  Tensor frequencies_;
  Matrix embed_tokens_;
  std::vector<NormedBlock> blocks_;
  Tensor norm_;
  Matrix lm_head_;
};

}  // namespace shunter
