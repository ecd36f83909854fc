// The scan of Gated DeltaNet's prefill on WGMMA.

#include "ops/cuda/gdn/gdn_scan.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

namespace shunter::cuda::gdn {
namespace {

/// sums = a x b^T, which saves clearing the sums for `wgmma_rs`.
__device__ void wgmma_rs_first(float (&sums)[kChunkSums], const uint4& a, uint64_t b) {
  asm volatile(SHUNTER_WGMMA(64, "k16.f32.bf16.bf16", 32) "{%32, %33, %34, %35}, %36, 0, 1, 1, 0;"
               : SHUNTER_SUMS_32(0)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

/// Keeps the compiler from computing an operand after the fence, which would serialise the products.
template <int kCount>
__device__ void fence_operands(uint4 (&operands)[kCount]) {
  for (uint4& v : operands) asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)::"memory");
}

struct WgmmaProducts {
  template <bool kAdds, int kTiles>
  __device__ static void times_transposed(float (&sums)[kChunkSums], uint4 (&left)[kTiles * kTokenBlocks],
                                          Tile (&tiles)[kTiles]) {
    const WgmmaOperand right(tiles);
    if constexpr (kAdds) fence_registers(sums);
    if constexpr (kTiles == 1) fence_operands(left);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kTiles * kTokenBlocks; ++i) {
      const uint64_t columns = right.at(i / kTokenBlocks * sizeof(Tile) + i % kTokenBlocks * kWgmmaBytes);
      i == 0 && !kAdds ? wgmma_rs_first(sums, left[i], columns) : wgmma_rs<false>(sums, left[i], columns);
    }
    wgmma_commit();
  }

  __device__ static void add_times(float (&sums)[kMatrixSums], uint4 (&left)[kTokenBlocks],
                                   Tile (&tiles)[kHeadTiles]) {
    const WgmmaOperand right(tiles, sizeof(Tile));
    fence_registers(sums);
    fence_operands(left);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i)
      wgmma_rs<true>(sums, left[i], right.at(i * kBlock * kTileRowBytes));
    wgmma_commit();
  }

  template <int kLater, int kCount>
  __device__ static void wait(float (&sums)[kCount]) {
    wgmma_wait<kLater>();
    fence_registers(sums);
  }

  /// A product that has been waited for has read its tiles.
  __device__ static void finish_reads() {}
};

}  // namespace

void scan_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace) {
  launch_scan<WgmmaProducts>(queue, a, workspace);
}

}  // namespace shunter::cuda::gdn
