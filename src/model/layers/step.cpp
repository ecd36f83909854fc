#include "model/layers/step.h"

namespace shunter {

Tensor Step::buffer(int64_t rows, int64_t columns) const {
  return scratch.take(activations, {rows, columns});
}

Matrix Step::fp8_buffer(int64_t rows, int64_t columns) const {
  return {.values = scratch.take(DType::kFP8, {rows, columns}),
          .scales = scratch.take(DType::kF32, {rows, ceil_div(columns, kScaleBlock)})};
}

bool Step::prefers_fp8_input(const Matrix& weight, int64_t rows) const {
  return weight.scales && ops.prefers_fp8_input(weight, rows);
}

Matrix Step::input_for(const Matrix& weight, const Tensor& input, const Matrix& spare) const {
  if (!prefers_fp8_input(weight, input.size(0))) return {input};
  ops.quantize({.input = input, .out = spare});
  return spare;
}

}  // namespace shunter
