#pragma once

#include "device/cuda/rows.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/elementwise.h"

// An `AddRmsNorm`, as kernels take it.
namespace shunter::cuda {

inline Fp8Rows fp8_rows(const Matrix& matrix) {
  return {matrix.values.data<Fp8>(), matrix.scales.data<float>(), matrix ? extent(matrix.values, 1) : 0};
}

inline ResidualNorm residual_norm_of(const AddRmsNorm& op) {
  return {.residual = op.residual.data<Bf16>(),
          .update_scale = op.update.scale,
          .weight = op.weight.data<float>(),
          .epsilon = op.epsilon,
          .hidden = extent(op.out, 1),
          .out = op.out.data<Bf16>(),
          .quantized = fp8_rows(op.quantized)};
}

inline WeightedRows weighted_rows_of(const Update& update) {
  return {.rows = update.rows.data<Bf16>(),
          .weights = update.weights.data<float>(),
          .count = update.weights ? extent(update.weights, 1) : 1,
          .hidden = update.rows ? extent(update.rows, 1) : 0,
          .shared = update.shared.data<Bf16>()};
}

}  // namespace shunter::cuda
