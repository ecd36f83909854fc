#pragma once

#include <cstdint>

#include "model/arena.h"
#include "ops/ops.h"

namespace shunter {

/// What every layer of one forward pass works with.
struct Step {
  Ops& ops;
  Arena& scratch;
  DType activations;
  Batch batch;
  Tensor experts_touched;  // As in Route.
  // The decoder fills these in before the first layer.
  Tensor positions;
  Tensor cache_rows;
  Tensor rotary;

  [[nodiscard]] int64_t tokens() const { return batch.token_count; }

  // A block's buffers last until the next block starts.
  [[nodiscard]] Tensor buffer(int64_t rows, int64_t columns) const;
  [[nodiscard]] Matrix fp8_buffer(int64_t rows, int64_t columns) const;

  [[nodiscard]] bool prefers_fp8_input(const Matrix& weight, int64_t rows) const;
  /// `input` in the form that `weight` multiplies faster, quantised into `spare` if that is FP8. Callers take
  /// `spare` either way, so that the largest step needs the most scratch memory.
  [[nodiscard]] Matrix input_for(const Matrix& weight, const Tensor& input, const Matrix& spare) const;
};

/// The normalised residual stream, [tokens, hidden].
struct Hidden {
  Tensor values;
  Matrix quantized;  // Present if the block that reads it prefers FP8.

  [[nodiscard]] Matrix preferred() const { return quantized ? quantized : Matrix{values}; }
};

struct CacheSize {
  DType dtype;
  int64_t pages;
};

/// Half of a decoder layer: attention or a feed-forward network, without its norm and its residual sum.
class Block {
 public:
  virtual ~Block() = default;

  /// Takes whatever the block remembers from step to step.
  virtual void place_cache(Arena& /*arena*/, const CacheSize& /*size*/) {}
  [[nodiscard]] virtual bool prefers_fp8_input(const Step& step) const = 0;
  /// The next norm adds the result to the residual stream, which saves a pass over it.
  [[nodiscard]] virtual Update forward(const Step& step, const Hidden& hidden) const = 0;
};

}  // namespace shunter
