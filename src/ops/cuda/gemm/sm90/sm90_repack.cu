// Repacks microscaled weights, once, into the layout that dequantize.cuh reads.

#include "ops/cuda/gemm/kernels.h"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/dequantize.cuh"

namespace shunter::cuda {
namespace {

template <Format kFormat>
__global__ void sm90_repack_kernel(uint4* vectors, int64_t count) {
  using Weights = Microscaled<kFormat>;
  constexpr int kBits = 8 / Weights::kValuesInByte;
  cudaGridDependencySynchronize();  // Later kernels read weights early, so this one does not let them start.
  if (thread_in_grid() >= count) return;
  const uint4 stored = vectors[thread_in_grid()];
  uint32_t words[4] = {};
#pragma unroll
  for (int value = 0; value < 128 / kBits; ++value) {
    const uint32_t code = word_of(stored, value * kBits / 32) >> value * kBits % 32 & ((1 << kBits) - 1);
    words[value / 2 % 4] |= Weights::repacked(code, value / 8) << value % 2 * 16;
  }
  vectors[thread_in_grid()] = {words[0], words[1], words[2], words[3]};
}

}  // namespace

void repack(const Queue& queue, const Matrix& weight) {
  if (!is_microscaled(weight.format())) return;
  const int64_t count = weight.values.bytes() / sizeof(uint4);
  launch(queue,
         is_fp4(weight.format()) ? sm90_repack_kernel<Format::kMxFp4> : sm90_repack_kernel<Format::kMxFp8>,
         grid_over(count), weight.values.data<uint4>(), count);
}

}  // namespace shunter::cuda
