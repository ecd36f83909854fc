#include "model/layers/step.h"

namespace shunter {

Tensor Step::buffer(int64_t rows, int64_t columns) const {
  return scratch.take(activations, {rows, columns});
}

Matrix Step::fp8_buffer(int64_t rows, int64_t columns) const {
  return {.values = scratch.take(DType::kFP8, {rows, columns}),
          .scales = scratch.take(DType::kF32, {rows, ceil_div(columns, kScaleBlock)})};
}

Matrix Step::buffer_like(const Matrix& other, int64_t rows) const {
  const Tensor plain = buffer(rows, other.values.size(1));
  const Tensor scales = scratch.take(DType::kF32, {rows, ceil_div(plain.size(1), kScaleBlock)});
  return other.scales ? Matrix{{plain.data(), DType::kFP8, plain.shape()}, scales} : Matrix{plain};
}

Tensor Step::partial_buffer(int64_t hidden) const {
  const Tensor spare = buffer(tokens(), hidden);
  return is_split() ? peers->place_for_partial(spare) : spare;
}

bool Step::prefers_fp8_input(const Matrix& weight, int64_t rows) const {
  return weight.scales && ops.prefers_fp8_input(weight, rows);
}

Matrix Step::input_for(const Matrix& weight, int64_t rows, const Tensor& input, const Matrix& spare) const {
  if (!prefers_fp8_input(weight, rows)) return {input};
  ops.quantize({.input = input, .out = spare});
  return spare;
}

}  // namespace shunter
