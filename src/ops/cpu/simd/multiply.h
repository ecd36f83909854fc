#pragma once

#include <cstdint>

#include "base/tensor.h"
#include "ops/cpu/simd/vectors.h"

// Products of float rows with a matrix in its stored format. Every output element is summed in one fixed
// order, so its bits do not depend on how many rows or columns a call covers.
namespace shunter::cpu {

/// The number of input rows that share each load of the matrix. Multiples of it run fastest.
inline constexpr int kTileRows = 6;

struct FloatRows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  [[nodiscard]] FloatRows from(int64_t row) const { return {(*this)[row], stride}; }
};

/// Dense rows of weights, keys or values.
struct Panel {
  const void* data = nullptr;
  DType dtype = DType::kF32;  // F32, BF16 or FP8
  int64_t rows = 0;
  int64_t width = 0;
  const float* scales = nullptr;         // For FP8, optional: one for each kScaleBlock columns of all rows.
  int64_t lookahead = kStreamLookahead;  // Bytes from an element to one that is worth prefetching.
};

/// Reorders an input row in place into the order in which `multiply` unpacks a panel of `dtype`.
void reorder_for(DType dtype, float* row, int64_t width);

/// out[r][n] = the sum over k of inputs[r][k] * panel[n][k], for `count` inputs that have been reordered
void multiply(FloatRows inputs, int64_t count, const Panel& panel, FloatRows out);

/// sums[r][k] += weights[r][n] * panel[n][k] for each n in turn, for `count` rows. The panel has no scales.
void add_weighted(FloatRows weights, int64_t count, const Panel& panel, FloatRows sums);

}  // namespace shunter::cpu
