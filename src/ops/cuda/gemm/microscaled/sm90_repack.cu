// Repacks microscaled weights, once, into the layout that dequantize.cuh reads. Within each tile of scales
// the rows are put in order, so that a few neighbouring rows can be loaded without the others.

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
    words[value / 2 % 4] |= Weights::repacked(code, value / 8, value % 2);
  }
  vectors[thread_in_grid()] = {words[0], words[1], words[2], words[3]};
}

// A warp takes a tile. As stored, a lane's vector holds a word for each of four rows that are 32 apart.
template <Format kFormat>
__global__ void sm90_repack_scales_kernel(uint4* vectors, int64_t count) {
  static_assert(kScaleTileBytes == kWarp * sizeof(uint4));
  cudaGridDependencySynchronize();
  if (thread_in_grid() >= count) return;
  const int lane = threadIdx.x % kWarp;
  const uint4 stored = vectors[thread_in_grid()];
  __syncwarp();
  auto* rows = reinterpret_cast<uint32_t*>(vectors + (thread_in_grid() - lane));
#pragma unroll
  for (int i = 0; i < 4; ++i)
    rows[i * kWarp + lane] = Microscaled<kFormat>::without_signs(word_of(stored, i));
}

}  // namespace

void repack(const Queue& queue, const Matrix& weight) {
  if (!is_microscaled(weight.format())) return;
  const int64_t count = weight.values.bytes() / sizeof(uint4);
  launch(queue,
         weight.format() == Format::kInt4 ? sm90_repack_kernel<Format::kInt4>
         : is_fp4(weight.format())        ? sm90_repack_kernel<Format::kMxFp4>
                                          : sm90_repack_kernel<Format::kMxFp8>,
         grid_over(count), weight.values.data<uint4>(), count);
  const int64_t scale_count = weight.scales.bytes() / sizeof(uint4);
  launch(queue,
         weight.format() == Format::kNvFp4 ? sm90_repack_scales_kernel<Format::kNvFp4>
                                           : sm90_repack_scales_kernel<Format::kMxFp4>,
         grid_over(scale_count), weight.scales.data<uint4>(), scale_count);
}

}  // namespace shunter::cuda
