#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>

#include "base/float_bits.h"
#include "base/numbers.h"
#include "ops/cpu/simd/vectors.h"
#include "ops/ops.h"

// Ops compute on floats. These move runs of elements between tensors of any format and float arrays.
namespace shunter::cpu {

/// Columns [column, column + count) of one row. The row is an index into the tensor's first axis, and the
/// column counts elements from its start.
struct Run {
  int64_t row = 0;
  int64_t column = 0;
  int64_t count = 0;
};

inline std::byte* address(const Tensor& tensor, int64_t row, int64_t column = 0) {
  return tensor.data<std::byte>() + (row * tensor.stride(0) + column) * size_of(tensor.dtype());
}

template <typename Record>
std::span<Record> records(const Tensor& tensor) {
  return {tensor.data<Record>(), static_cast<size_t>(tensor.bytes()) / sizeof(Record)};
}

inline void load(const Tensor& from, const Run& run, float* to) {
  convert(address(from, run.row, run.column), from.dtype(), to, DType::kF32, run.count);
}

inline void store(const float* from, const Tensor& to, const Run& run) {
  convert(from, DType::kF32, address(to, run.row, run.column), to.dtype(), run.count);
}

inline float& scale_at(const Matrix& matrix, int64_t row, int64_t column) {
  return matrix.scales.data<float>()[row * matrix.scales.stride(0) + column / kScaleBlock];
}

/// An FP8 run must start at a multiple of kScaleBlock.
inline void load(const Matrix& from, const Run& run, float* to) {
  load(from.values, run, to);
  if (from.values.dtype() != DType::kFP8) return;
  for (int64_t i = 0; i < run.count; ++i) to[i] *= scale_at(from, run.row, run.column + i);
}

/// An FP8 run must be made of whole scale blocks, and `from` is overwritten.
inline void store(float* from, const Matrix& to, const Run& run) {
  if (to.values.dtype() == DType::kFP8) {
    for (int64_t first = 0; first < run.count; first += kScaleBlock) {
      const std::span block(from + first, std::min<int64_t>(kScaleBlock, run.count - first));
      float peak = kSmallestPeak;
      for (const float value : block) peak = std::max(peak, std::abs(value));
      const float scale = scale_at(to, run.row, run.column + first) = peak / kFp8Max;
      for (float& value : block) value /= scale;
    }
  }
  store(from, to.values, run);
}

/// As `nan_unless_finite`, for all of `values`.
inline float nan_unless_all_finite(const float* values, int64_t count) {
  int32_t largest = 0;  // Magnitudes sort as their bits do, with NaN last. Compilers vectorise this form.
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, float_bits::bits_of(values[i]) & float_bits::kMagnitude);
  return nan_unless_finite(float_bits::float_of(largest));
}

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

/// An RMS norm's factor. If the squares have overflowed it is NaN, where the quotient alone would be 0.
inline float norm_factor(float squares) { return 1 / std::sqrt(squares) + nan_unless_finite(squares); }

/// values = weight * values / sqrt(mean(values^2) + epsilon)
inline void rms_normalize(float* values, const Tensor& weight, float epsilon) {
  const int64_t count = weight.size(0);
  const float factor = norm_factor(sum_of_squares(values, count) / static_cast<float>(count) + epsilon);
  const auto* weights = weight.data<float>();
  for (int64_t i = 0; i < count; ++i) values[i] = values[i] * factor * weights[i];
}

}  // namespace shunter::cpu
