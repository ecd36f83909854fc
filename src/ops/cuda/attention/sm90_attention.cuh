#pragma once

#include "ops/cuda/attention/attention.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

// What the Hopper kernels for GQA prefill and MLA share. A tile in shared memory is made of subtiles, each 64
// channels wide, which is one swizzled row.
namespace shunter::cuda {

/// TMA cannot dequantise, so a producer warpgroup moves an FP8 page through its registers. Four lanes take a
/// row of a subtile, so that eight write two rows, which the swizzle puts in different banks.
template <int kSubtiles>
class Fp8Page {
 public:
  /// The page's rows have `width` channels.
  __device__ void load(const Fp8* page, int width) {
    const Fp8* from = page + row() * width + quarter() * 16;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile)
        codes_[pass][subtile] = stream_16_bytes(from + pass * kPassRows * width + subtile * 64);
    }
  }

  /// As BF16, laid out as by `tma_load`. Each thread must then call `fence_proxy_async`.
  __device__ void store(uint8_t* tile, int subtile_bytes) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int i = 0; i < 2 * kSubtiles; ++i) {
        uint8_t* rows = tile + i / 2 * subtile_bytes + pass * kPassRows * kTileRowBytes;
        store_16_bytes(rows + swizzled(row(), 2 * quarter() + i % 2),
                       bf16_half_of(codes_[pass][i / 2], i % 2));
      }
    }
  }

 private:
  static constexpr int kPassRows = kWarpgroup / 4;
  static constexpr int kPasses = kPageTokens / kPassRows;

  __device__ static int row() { return threadIdx.x % kWarpgroup / 4; }
  __device__ static int quarter() { return threadIdx.x % 4; }

  uint4 codes_[kPasses][kSubtiles];
};

/// Issues S = Q K^T as one WGMMA batch.
template <int kSubtiles, int kQuerySubtileBytes, int kKeySubtileBytes>
__device__ void issue_qk(auto& scores, const WgmmaOperand& queries, const WgmmaOperand& keys) {
  fence_registers(scores);
  wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < kSubtiles * kTileRowBytes; byte += kWgmmaBytes) {
    wgmma_ss<false>(scores, queries.at(byte / kTileRowBytes * kQuerySubtileBytes + byte % kTileRowBytes),
                    keys.at(byte / kTileRowBytes * kKeySubtileBytes + byte % kTileRowBytes), byte > 0);
  }
  wgmma_commit();
}

/// Issues O += P V as one WGMMA batch. Each run of `sums` is one instruction's channels.
template <int kSubtileBytes, int kRuns, int kCount, int kSteps>
__device__ void issue_pv(float (&sums)[kRuns][kCount], const uint4 (&probs)[kSteps],
                         const WgmmaOperand& values) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      wgmma_rs<true>(sums[run], probs[i],
                     values.at(run * kCount / 32 * kSubtileBytes + i * 16 * kTileRowBytes));
  }
  wgmma_commit();
}

/// A page may hold NaN past a sequence's end, which a weight of 0 would not hide. A warpgroup calls this to
/// zero the values from `first_row` on.
template <int kSubtiles, int kSubtileBytes>
__device__ void zero_rows_from(uint8_t* tile, int first_row) {
  for (int byte = first_row * kTileRowBytes + threadIdx.x % kWarpgroup * 16; byte < kSubtileBytes;
       byte += kWarpgroup * 16) {
    for (int subtile = 0; subtile < kSubtiles; ++subtile)
      store_16_bytes(tile + subtile * kSubtileBytes + byte, {});
  }
  fence_proxy_async();
}

}  // namespace shunter::cuda
