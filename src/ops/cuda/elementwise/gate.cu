// Sigmoid gates: one for each channel, or one for a whole row.

#include "device/cuda/rows.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/elementwise.h"

namespace shunter::cuda {
namespace {

struct Arguments {
  Bf16* rows;
  const Bf16* gates;
  int64_t gate_stride;
  const float* weight;
  int width;
  Fp8Rows quantized;  // Its codes may be null.
};

// One block a token.
__global__ void __launch_bounds__(kMostRowThreads) gate_rows_kernel(Arguments a) {
  pdl_wait();
  Bf16* row = a.rows + int64_t{blockIdx.x} * a.width;
  const Bf16* gates = a.gates + blockIdx.x * a.gate_stride;
  float row_gate = 0;
  if (a.weight != nullptr) {
    for (int v = 0; column_of(v) < a.width; ++v) {
      const Float8 inputs = load8(gates + column_of(v));
      const Float8 weights = load8(a.weight + column_of(v));
#pragma unroll
      for (int i = 0; i < Float8::kSize; ++i) row_gate += inputs.at[i] * weights.at[i];
    }
    row_gate = block_sum(row_gate);
  }
  for (int v = 0; v * blockDim.x * Float8::kSize < a.width; ++v) {
    const bool is_inside = column_of(v) < a.width;
    Float8 values = is_inside ? load8(row + column_of(v)) : Float8{};
    const Float8 own = is_inside && a.weight == nullptr ? load8(gates + column_of(v)) : Float8{};
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i)
      values.at[i] = __fdividef(values.at[i], 1 + __expf(-own.at[i] - row_gate));
    if (a.quantized.codes != nullptr) {
      a.quantized.store(blockIdx.x, column_of(v), values);
    } else if (is_inside) {
      store_rounded(row + column_of(v), values);
    }
  }
}

}  // namespace

void gate_rows(const Queue& queue, const GateRows& op) {
  const int width = extent(op.rows, 1);
  const int threads = min(round_up(width / Float8::kSize, kWarp), kMostRowThreads);
  launch(queue, gate_rows_kernel, {.blocks = dim3(extent(op.rows, 0)), .threads = dim3(threads)},
         Arguments{op.rows.data<Bf16>(),
                   op.gates.data<Bf16>(),
                   op.gates.stride(0),
                   op.weight.data<float>(),
                   width,
                   {op.quantized.values.data<Fp8>(), op.quantized.scales.data<float>(), width}});
}

}  // namespace shunter::cuda
