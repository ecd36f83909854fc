#pragma once

#include <cstdint>
#include <functional>

#include "ops/arena.h"
#include "ops/collectives.h"
#include "ops/ops.h"

namespace shunter {

/// The context of one forward pass, which every layer is given.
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
  // Optional, and not for micro-batches. Called with each layer's number once its cache write is queued.
  std::function<void(int64_t layer)> on_cached;
  // The decoder fills in the rest.
  int tp_size = 1;
  int dp_size = 1;
  int64_t layer = 0;
  Tensor token_ids;
  Tensor positions;
  Tensor routed_positions;  // As in LocateTokens. It is absent if it would equal `positions`.
  Tensor cache_rows;
  Tensor rotary;
  // With sparse attention, the lists of the last `SelectKeys`. They outlast its block, for layers that share
  // them.
  Tensor chosen_rows;
  Tensor chosen_counts;
  bool reuses_choice = false;  // The lists are an earlier pass's, so no indexer runs.

  [[nodiscard]] int64_t tokens() const { return batch.token_count; }

  // A block's buffers last until the next block starts.
  [[nodiscard]] Tensor buffer(int64_t rows, int64_t columns) const {
    return scratch->take(activations, {rows, columns});
  }
  [[nodiscard]] Matrix fp8_buffer(int64_t rows, int64_t columns) const {
    return {.values = scratch->take(DType::kFP8, {rows, columns}),
            .scales = scratch->take(DType::kF32, {rows, ceil_div(columns, kScaleBlock)})};
  }
};

}  // namespace shunter
