#pragma once

#include <cstdint>
#include <vector>

#include "model/layers/cache_part.h"
#include "model/layers/context_read.h"
#include "ops/linear.h"

namespace shunter {

struct CacheSize {
  DType activations;
  DType keys_and_values;
  int decode_width = 1;  // As in Batch.
  int64_t pages = 0;
  int64_t states = 0;  // Rows of recurrent state.
};

/// Half of a decoder layer: attention or a feed-forward network.
class Block {
 public:
  virtual ~Block() = default;

  /// Takes the memory for whatever the block remembers from step to step.
  virtual void place_cache(Arena& /*arena*/, const CacheSize& /*size*/) {}
  /// The tensors that a KV transfer must copy. Valid after place_cache().
  [[nodiscard]] virtual std::vector<CachePart> cache_parts() const { return {}; }
  /// What a token of attention reads of its context, with any indexer last. Valid after place_cache().
  [[nodiscard]] virtual std::vector<ContextRead> context_reads() const { return {}; }
  /// The gate weight of the block's experts, if it has any. It decides the all-to-all's wire format.
  [[nodiscard]] virtual Matrix expert_weight() const { return {}; }
  /// Reads `residual.normed()`, and adds the block's result to `residual`.
  virtual void forward(const Step& step, ResidualStream& residual) const = 0;
};

}  // namespace shunter
