#pragma once

#include "ops/cuda/attention/attention.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

// What the Hopper kernels for GQA prefill and MLA share. A tile in shared memory is made of slabs, each 64
// channels wide, which is one swizzled row.
namespace shunter::cuda {

/// TMA cannot dequantise, so a producer warpgroup moves an FP8 page through its registers. Four lanes take a
/// row of a slab, so that eight write two rows, which the swizzle puts in different banks.
template <int kPanels>
class Fp8Page {
 public:
  /// The page's rows have `width` channels.
  __device__ void load(const Fp8* page, int width) {
    const Fp8* from = page + row() * width + quarter() * 16;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        codes_[pass][panel] = stream_16_bytes(from + pass * kPassRows * width + panel * 64);
    }
  }

  /// As BF16, laid out as by `load_tile`. Each thread must then call `fence_for_async_units`.
  __device__ void store(uint8_t* tile, int panel_bytes) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        uint8_t* rows = tile + i / 2 * panel_bytes + pass * kPassRows * kTileRowBytes;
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

  uint4 codes_[kPasses][kPanels];
};

/// Issues S = Q K^T as one WGMMA batch.
template <int kPanels, int kQueryPanelBytes, int kKeyPanelBytes>
__device__ void issue_qk(auto& scores, const TileOperand& queries, const TileOperand& keys) {
  pin(scores);
  wgmma_begin();
#pragma unroll
  for (int byte = 0; byte < kPanels * kTileRowBytes; byte += kWgmmaBytes) {
    wgmma_ss<false>(scores, queries.at(byte / kTileRowBytes * kQueryPanelBytes + byte % kTileRowBytes),
                    keys.at(byte / kTileRowBytes * kKeyPanelBytes + byte % kTileRowBytes), byte > 0);
  }
  wgmma_commit();
}

/// Issues O += P V as one WGMMA batch. Each run of `sums` is one instruction's channels.
template <int kPanelBytes, int kRuns, int kCount, int kSteps>
__device__ void issue_pv(float (&sums)[kRuns][kCount], const uint4 (&weights)[kSteps],
                         const TileOperand& values) {
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      wgmma_rs<true>(sums[run], weights[i],
                     values.at(run * kCount / 32 * kPanelBytes + i * 16 * kTileRowBytes));
  }
  wgmma_commit();
}

/// A page may hold NaN past a sequence's end, which a weight of 0 would not hide. A warpgroup calls this to
/// zero the values from `first_row` on.
template <int kPanels, int kPanelBytes>
__device__ void zero_rows_from(uint8_t* tile, int first_row) {
  for (int byte = first_row * kTileRowBytes + threadIdx.x % kWarpgroup * 16; byte < kPanelBytes;
       byte += kWarpgroup * 16) {
    for (int panel = 0; panel < kPanels; ++panel) store_16_bytes(tile + panel * kPanelBytes + byte, {});
  }
  fence_for_async_units();
}

}  // namespace shunter::cuda
