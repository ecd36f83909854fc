#pragma once

#include <array>
#include <cstdint>

#include "ops/batch.h"
#include "ops/matrix.h"

// The ops that copy, fill or normalise rows, in the notation of ops.h.
namespace shunter {

/// A step's copy to or from `Device::allocate_host` memory. On a shared GPU it is always a kernel: streams
/// share the copy engines, so `Stream::copy` could queue behind another rank's copy, and that behind a wait
/// for this rank.
struct CopyWords {
  void* to;
  const void* from;
  int64_t bytes;  // A multiple of 4.
};

/// Turns spans into one entry a token.
struct LocateTokens {
  Batch batch;
  Tensor history;      // I32 [slots, max_length + 1]: every token of each live sequence
  Tensor token_ids;    // out, I32 [T]; 0 for padding
  Tensor positions;    // out, I32 [T]; -1 for padding
  Tensor cache_rows;   // out, I32 [T]: page * kPageTokens + the offset within it; -1 for padding
  Tensor last_tokens;  // out, I32 [scored rows]: the activation row of each
  int ahead = 0;       // Takes the ids from this many positions further on.
  // out, optional, I32 [T]: `positions`, with -1 for `Span::unused_drafts` too, so that they reach no expert.
  Tensor routed_positions;
};

/// out[i] = scale * table[indices[i]]
struct GatherRows {
  Tensor table;    // BF16 or ACT [any, width]
  Tensor indices;  // I32 [rows]
  float scale = 1;
  Tensor out;  // ACT [rows, width]
};

/// What a block adds to the residual stream: scale * (the sum over j of weights[t, j] * rows[t * count + j],
/// and then shared[t]).
struct Update {
  Tensor rows;     // ACT [T * count, hidden]. A row whose weight is 0 may hold anything.
  Tensor weights;  // F32 [T, count]; if absent, count is 1 and so is the weight
  float scale = 1;
  Tensor shared;  // ACT [T, hidden], optional; only with `weights`
};

/// residual += update; out = weight * residual / sqrt(mean(residual^2) + epsilon), from the stored residual
struct AddRmsNorm {
  Tensor residual;  // ACT [T, hidden]
  Update update;    // optional
  Tensor weight;    // F32 [hidden]
  float epsilon = 0;
  Tensor out;        // ACT [T, hidden]
  Matrix quantized;  // out, optional: the same result in FP8
  // An optional hint: the weights of the experts' first GEMM, which follows the routing and reads nearly all.
  std::array<Tensor, 2> next_weights;
};

/// rows *= sigmoid(gates); or with a weight, rows[t] *= sigmoid(the sum of gates[t] * weight)
struct GateRows {
  Tensor rows;       // ACT [T, width]
  Tensor gates;      // ACT [T, width], strided
  Tensor weight;     // F32 [width], optional
  Matrix quantized;  // out, optional: takes the result in FP8, and `rows` is left alone
};

struct Quantize {
  Tensor input;  // ACT [rows, K]
  Matrix out;    // FP8
};

/// out[i] = mean + deviation * random_element(seed, first + step * i + gap * (i / the last axis's size))
/// With `first`, `gap` and `step`, a part of a matrix or of its transpose gets the values that it would have
/// in the whole.
/// FP4 pairs get the low byte of each element's `random_bits`. E8M0 takes the value as its code.
struct FillRandom {
  Tensor out;  // F32, BF16, FP8, FP4 pairs or E8M0
  uint64_t seed = 0;
  float mean = 0;
  float deviation = 1;
  int64_t first = 0;
  int64_t gap = 0;
  int64_t step = 1;
};

}  // namespace shunter
