#pragma once

#include "backend.h"

namespace shunter::test {

/// A matrix on the device, and its values with the scales applied.
struct Operand {
  Matrix matrix;
  std::vector<float> values;
};

/// `shape` is [experts, rows, K], and `block_rows` rows share FP8 scales, which vary by a factor of 8.
inline Operand random_operand(OpTest& test, DType dtype, Shape shape, int64_t block_rows, float deviation) {
  if (dtype != DType::kFP8) {
    Input plain = test.random_input(dtype, shape, deviation);
    return {{plain.tensor}, std::move(plain.values)};
  }
  constexpr float kCodeDeviation = 190;  // A few saturate.
  const Shape blocks{shape[0], ceil_div(shape[1], block_rows), ceil_div(shape[2], kScaleBlock)};
  std::vector<float> scales(blocks.elements());
  for (float& scale : scales) scale = deviation / kCodeDeviation * std::exp2(test.random().uniform(-2, 1));
  Input codes = test.random_input(dtype, shape, kCodeDeviation);
  for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
    const float* row_scales = &scales[(row / shape[1] * blocks[1] + row % shape[1] / block_rows) * blocks[2]];
    for (int64_t k = 0; k < shape[2]; ++k) codes.values[row * shape[2] + k] *= row_scales[k / kScaleBlock];
  }
  return {{codes.tensor, test.input(scales, DType::kF32, blocks).tensor}, std::move(codes.values)};
}

/// Gives a block FP8 weight a scale for each row too, which vary by a factor of 4.
inline Operand per_channel(OpTest& test, Operand weight) {
  const Shape shape = weight.matrix.values.shape();
  std::vector<float> scales(shape[0] * shape[1]);
  for (float& scale : scales) scale = std::exp2(test.random().uniform(-1.5, 0.5));
  for (int64_t i = 0; i < shape.elements(); ++i) weight.values[i] *= scales[i / shape[2]];
  weight.matrix.row_scales = test.input(scales, DType::kF32, {shape[0], shape[1]}).tensor;
  return weight;
}

inline Matrix only_expert(const Matrix& matrix) {
  const auto first = [](const Tensor& tensor) { return tensor ? tensor[0] : tensor; };
  return {first(matrix.values), first(matrix.scales), first(matrix.row_scales), matrix.weight_only};
}

}  // namespace shunter::test
