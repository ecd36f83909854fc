// The scan of Gated DeltaNet's prefill on `mma.sync`, for Blackwell.

#include "ops/cuda/gdn/gdn_scan.cuh"

namespace shunter::cuda::gdn {
namespace {

struct MmaProducts {
  /// A single tile is W or P, whose blocks above the diagonal are zero.
  template <bool kAdds, int kTiles>
  __device__ static void times_transposed(float (&sums)[kChunkSums], uint4 (&left)[kTiles * kTokenBlocks],
                                          Tile (&tiles)[kTiles]) {
    if constexpr (!kAdds) {
      for (float& sum : sums) sum = 0;
    }
#pragma unroll
    for (int i = 0; i < kTiles * kTokenBlocks; ++i) {
#pragma unroll
      for (int block = kTiles == 1 ? i : 0; block < kTokenBlocks; ++block)
        add_product(sums + 8 * block, left[i], tiles[i / kTokenBlocks].operand(block, i % kTokenBlocks));
    }
  }

  __device__ static void add_times(float (&sums)[kMatrixSums], uint4 (&left)[kTokenBlocks],
                                   Tile (&tiles)[kHeadTiles]) {
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i) {
#pragma unroll
      for (int c = 0; c < kChannelBlocks; ++c)
        add_product(sums + 8 * c, left[i], tiles[c / kTokenBlocks].transposed_operand(i, c % kTokenBlocks));
    }
  }

  /// These products have finished when their calls return.
  template <int kLater, int kCount>
  __device__ static void wait(float (&/*sums*/)[kCount]) {}

  /// An mbarrier's arrival could otherwise overtake an `ldmatrix`.
  __device__ static void finish_reads() { fence_proxy_async(); }

 private:
  /// Eight sums in a row are laid out as a `Fragment` is.
  __device__ static void add_product(float* sums, uint4 left, uint4 right) {
    reinterpret_cast<Fragment*>(sums)->add_product(left, right);
  }
};

}  // namespace

void scan_chunks_portable(const Queue& queue, const Arguments& a, const Workspace& workspace) {
  launch_scan<MmaProducts>(queue, a, workspace);
}

}  // namespace shunter::cuda::gdn
