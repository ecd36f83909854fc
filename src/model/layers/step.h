#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "model/layers/cache_part.h"
#include "model/weights/shard.h"
#include "ops/arena.h"
#include "ops/collectives.h"

namespace shunter {

/// What a block adds to the residual stream. It is empty if the block has added it already.
struct Contribution {
  Update update;
  bool partial = false;  // The replica's other ranks have the other terms of its sum.
  // If set, the block has only got as far as sending its tokens, and this takes it on. Another micro-batch
  // can compute in between.
  std::function<Contribution()> rest;
};

/// The input of a block, [tokens, hidden].
struct Hidden {
  Tensor values;     // The normalised residual stream; or with a `norm`, the stream itself.
  Matrix quantized;  // Present if the block that reads it prefers FP8.
  Tensor norm;
  float epsilon = 0;

  [[nodiscard]] Matrix preferred() const { return quantized ? quantized : Matrix{values}; }
  [[nodiscard]] GemvInput few_rows() const { return {values, norm, epsilon}; }
};

/// What a block would have as its `Hidden`.
enum class InputForm : uint8_t { kPlain, kAlsoFp8, kBeforeNorm };

/// What every layer of one forward pass works with.
struct Step {
  Ops& ops;
  Arena* scratch;
  Arena* second_scratch = nullptr;  // For the second micro-batch.
  DType activations;
  Batch batch;
  DpMetadata dp_metadata;
  Collectives* collectives = nullptr;  // Null if there is one rank.
  ExpertLoad load;                     // Optional. Its rows are [layers, local experts].
  bool overlaps_shared_expert = true;
  // Optional, and not for micro-batches. Called with each layer's number once its cache's writing is queued.
  std::function<void(int64_t layer)> on_cached;
  // The decoder fills these in.
  Shard shard;
  int64_t layer = 0;
  Tensor positions;
  Tensor cache_rows;
  Tensor rotary;
  GemvOutput residual;  // Adds to the residual stream.

  [[nodiscard]] int64_t tokens() const { return batch.token_count; }
  /// Whether the replica's other ranks hold other heads and channels.
  [[nodiscard]] bool is_split() const { return shard.layout.tensor > 1; }
  [[nodiscard]] ExpertLoad layer_load() const {
    return {load.touched, load.rows ? load.rows[layer] : Tensor()};
  }

  // A block's buffers last until the next block starts.
  [[nodiscard]] Tensor buffer(int64_t rows, int64_t columns) const;
  [[nodiscard]] Matrix fp8_buffer(int64_t rows, int64_t columns) const;
  /// It takes the same memory in every format.
  [[nodiscard]] Matrix buffer_in(Format format, int64_t rows, int64_t columns) const;
  /// [tokens, hidden], for the result of a block whose heads or channels may be split.
  [[nodiscard]] Tensor partial_buffer(int64_t hidden) const;

  [[nodiscard]] bool prefers_fp8_input(const Matrix& weight, int64_t rows) const;
  /// For a block that reads its input only through `project_in`.
  [[nodiscard]] InputForm input_form(const Matrix& weight) const;
  /// `input` in the form that `weight` multiplies `rows` of faster, quantised into `spare` if that is FP8.
  /// Callers take `spare` either way, so that the largest step needs the most scratch memory.
  [[nodiscard]] Matrix input_for(const Matrix& weight, int64_t rows, const Tensor& input,
                                 const Matrix& spare) const;

  /// Calls `run` with where a fused op is to leave a block's result.
  [[nodiscard]] Contribution contribute(const std::function<void(const GemvOutput&)>& run) const;

  /// A block's first projection. A `side` weight, which is as a rule not quantised, gives the F32 `side_out`.
  [[nodiscard]] Tensor project_in(const Hidden& hidden, const Matrix& weight, const Matrix& side = {},
                                  const Tensor& side_out = {}) const;

  // These multiply `input` in the faster form.
  [[nodiscard]] Tensor project(const Tensor& input, const Matrix& weight,
                               const Grouping& grouping = {}) const;
  /// For a block's last projection, of which this rank may have only some columns.
  [[nodiscard]] Contribution project_out(const Tensor& input, const Matrix& weight) const;
};

struct CacheSize {
  DType activations;
  DType keys_and_values;
  int decode_width = 1;  // As in Batch.
  int64_t pages = 0;
  int64_t states = 0;  // Rows of recurrent state.
};

/// Half of a decoder layer: attention or a feed-forward network, without its norm and its residual sum.
class Block {
 public:
  virtual ~Block() = default;

  /// Takes whatever the block remembers from step to step.
  virtual void place_cache(Arena& /*arena*/, const CacheSize& /*size*/) {}
  /// Once it is placed.
  [[nodiscard]] virtual std::vector<CachePart> cache_parts() const { return {}; }
  /// What the tokens that go to its experts are multiplied by first, if it has any.
  [[nodiscard]] virtual Matrix expert_weight() const { return {}; }
  [[nodiscard]] virtual InputForm input_form(const Step& step) const = 0;
  /// The next norm adds the result to the residual stream, which saves a pass over it. `step` must outlive
  /// the result's `rest`.
  [[nodiscard]] virtual Contribution forward(const Step& step, const Hidden& hidden) const = 0;
};

}  // namespace shunter
