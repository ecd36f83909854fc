// A plain grouped GEMM, against which CUTLASS's is checked.

#include "device/cuda/numbers.cuh"
#include "ops/cuda/gemm/sm100/cutlass_gemm.h"
#include "ops/cuda/launch/launch.cuh"

namespace shunter::cuda {
namespace {

__device__ float e4m3(uint8_t code) {
  return (code & 0x7F) == 0x7F ? NAN : __uint_as_float(bf16_pair_of({code, 0}, 0, 0) << 16);
}

struct Operand {
  const void* values;
  const void* scales;
  int block_rows;  // The number of rows that share a scale in block FP8.

  /// Values past K are 0, but have scales, as on the tensor cores.
  __device__ float at(const GemmArgs& g, int64_t row, int column) const {
    const auto* bytes = static_cast<const uint8_t*>(values) + row * g.row_bytes();
    if (g.format == Format::kPlain) return __bfloat162float(reinterpret_cast<const Bf16*>(bytes)[column]);
    if (g.format == Format::kBlockFp8) {
      const int64_t block = row / block_rows * ceil_div(g.k, kScaleBlock) + column / kScaleBlock;
      return e4m3(bytes[column]) * static_cast<const float*>(scales)[block];
    }
    const uint8_t scale = static_cast<const uint8_t*>(
        scales)[scale_offset(row, column / group_size(g.format), scale_tiles_across(g.format, g.k))];
    const float step = g.format == Format::kNvFp4 ? e4m3(scale) : scale == 255 ? NAN : exp2f(scale - 127);
    if (column >= g.k) return 0 * step;
    if (!is_fp4(g.format)) return e4m3(bytes[column]) * step;
    const int code = bytes[column / 2] >> column % 2 * 4;
    return float_bits::float_of((code & 8) << 28 | float_bits::E2M1::decode(code & 7)) * step;
  }
};

// Blocks: y over problems.
__global__ void reference_gemm_kernel(Pass pass) {
  pdl_wait();
  const GemmArgs& g = pass.gemm;
  const Problem problem = pass.problem(blockIdx.y);
  const Operand input{problem.input, problem.input_scales, 1};
  const Operand weight{problem.weight, problem.weight_scales, kScaleBlock};
  const int columns =
      is_microscaled(g.format) ? round_up(problem.k, group_size(g.format) * kScaleTileWidth) : problem.k;
  for (int64_t i = thread_in_grid(); i < int64_t{problem.rows} * g.n; i += gridDim.x * blockDim.x) {
    const int64_t row = i % problem.rows;
    const int64_t column = i / problem.rows;
    float sum = 0;
    for (int k = 0; k < columns; ++k) sum += input.at(g, row, k) * weight.at(g, column, k);
    static_cast<Bf16*>(problem.out)[row * pass.product_stride + column] = __float2bfloat16(sum);
  }
}

}  // namespace

void reference_grouped_gemm(const Queue& queue, const Pass& pass, void* /*workspace*/) {
  launch(queue, reference_gemm_kernel,
         {.blocks = dim3(2 * queue.sm_count, pass.problem_count()), .threads = 512}, pass);
}

}  // namespace shunter::cuda
