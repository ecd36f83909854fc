#pragma once

#include <cstdint>

#include "base/formats.h"
#include "base/numbers.h"
#include "base/tensor.h"

namespace shunter {

/// Values, with F32 scales to multiply by if the values are FP8.
///   activations: values [rows, K],            scales [rows, ceil(K / 128)]
///   weights:     values [N, K] or [E, N, K],  scales [ceil(N / 128), ceil(K / 128)] or [E, ...]
/// An activation's scale is max(its run's largest magnitude, kSmallestPeak) / 448.
///
/// A weight may be microscaled instead. Its values are FP8, or FP4 or INT4 pairs of [..., N, K / 2]. Its
/// scales are E8M0, FP8 in NVFP4, or the bytes of BF16 in INT4: [ceil(N / 128), scale_tiles_across *
/// kScaleTileBytes] or [E, ...]. So may activations, whose scales are then the bytes of
/// base/quantized_rows.h: [rows, 4 * row_scale_words].
struct Matrix {
  Tensor values;
  Tensor scales;
  // F32 [N] or [E, N], in per-channel FP8 and in NVFP4, whose weight can join tensors with different scales.
  Tensor row_scales;
  bool weight_only = false;  // The input of this weight must not be rounded to the weight's format.

  explicit operator bool() const { return static_cast<bool>(values); }
  /// K, counted in values and not in pairs.
  [[nodiscard]] int64_t columns() const {
    return values.size(-1) *
           (values.dtype() == DType::kFP4Pair || values.dtype() == DType::kInt4Pair ? 2 : 1);
  }
  [[nodiscard]] Format format() const {
    if (!scales) return Format::kPlain;
    if (scales.dtype() == DType::kF32) return Format::kBlockFp8;
    if (values.dtype() == DType::kInt4Pair) return Format::kInt4;
    if (scales.dtype() == DType::kFP8) return Format::kNvFp4;
    return values.dtype() == DType::kFP8 ? Format::kMxFp8 : Format::kMxFp4;
  }
};

}  // namespace shunter
