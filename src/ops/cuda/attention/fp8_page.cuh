#pragma once

#include "ops/batch.h"
#include "ops/cuda/ptx/pipeline.cuh"

// The copy engine cannot widen, so a whole warpgroup brings an FP8 cache into shared memory in its place.
namespace shunter::cuda {

/// A warpgroup's registers, holding `kPanels` runs of 64 channels of one page. Four lanes take a row's run,
/// so that eight write two rows, which the swizzle puts in different banks.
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

}  // namespace shunter::cuda
