#pragma once

#include "ops/matrix.h"

// The tensors that make up a quantised weight of shape [N, K] or [E, N, K]. `Matrix` describes them.
namespace shunter {

static_assert(kScaleTileRows == kScaleBlock,
              "in every format, a row of scales covers the same number of weight rows");

inline Shape with_last_two(const Shape& shape, int64_t rows, int64_t columns) {
  return shape.rank() == 3 ? Shape{shape[0], rows, columns} : Shape{rows, columns};
}

inline Shape scales_shape(Format format, const Shape& weight) {
  return with_last_two(weight, ceil_div(weight[-2], kScaleBlock),
                       is_microscaled(format) ? scale_tiles_across(format, weight[-1]) * kScaleTileBytes
                                              : ceil_div(weight[-1], kScaleBlock));
}

/// The row of the scales that covers `row` of the values. Both are counted over every axis but the last.
inline int64_t scale_row(const Shape& weight, int64_t row) {
  return row / weight[-2] * ceil_div(weight[-2], kScaleBlock) + row % weight[-2] / kScaleBlock;
}

/// Builds a weight whose tensors are allocated by `take(dtype, shape)`. Only FP8 can be `per_channel`.
template <typename Take>
Matrix quantized_weight(Format format, const Shape& shape, const Take& take, bool per_channel = false) {
  Matrix weight;
  const DType pair = is_fp4(format) ? DType::kFP4Pair : DType::kInt4Pair;
  weight.values =
      is_4bit(format) ? take(pair, with_last_two(shape, shape[-2], shape[-1] / 2)) : take(DType::kFP8, shape);
  const DType microscale = format == Format::kNvFp4  ? DType::kFP8
                           : format == Format::kInt4 ? DType::kU8
                                                     : DType::kE8M0;
  weight.scales = take(is_microscaled(format) ? microscale : DType::kF32, scales_shape(format, shape));
  if (format == Format::kNvFp4 || per_channel)
    weight.row_scales = take(DType::kF32, shape.rank() == 3 ? Shape{shape[0], shape[1]} : Shape{shape[0]});
  weight.weight_only = format == Format::kInt4;
  return weight;
}

/// Applies `view` to each of a weight's tensors, as to pick some of its experts.
template <typename View>
Matrix view_of(Matrix weight, const View& view) {
  for (Tensor* tensor : {&weight.values, &weight.scales, &weight.row_scales}) {
    if (*tensor) *tensor = view(*tensor);
  }
  return weight;
}

/// The standard deviation of E2M1 values whose codes are all equally likely, as `FillRandom` makes them.
inline constexpr float kRandomFp4Deviation = 2.926175F;
/// The root mean square of such INT4 values.
inline constexpr float kRandomInt4Deviation = 4.636809F;

}  // namespace shunter
