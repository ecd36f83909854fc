// The indexer's scores on mma.sync, for GPUs without WGMMA.

#include "ops/cuda/indexer/score.cuh"

namespace shunter::cuda {
namespace {

struct MultiplyWithMma {
  /// Each step takes 32 channels of the warp's 16 keys and of 16 columns.
  __device__ void operator()(scoring::Products& products, const Fp8* keys, const Fp8* queries,
                             const auto& meanwhile) const {
    meanwhile();
    const int lane = threadIdx.x % kWarp;
    const int key_row = threadIdx.x % kWarpgroup / kWarp * 16 + lane % 16;
    for (float& product : products) product = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < kIndexerDim / 16; chunk += 2) {
      const uint4 rows = ldmatrix(shared_address(keys) + swizzled(key_row, chunk + lane / 16));
      const uint32_t first =
          shared_address(queries) + swizzled(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2);
#pragma unroll
      for (int column = 0; column < kScoreColumns; column += 16) {
        const uint4 columns = ldmatrix(first + column * kTileRowBytes);
        add_product(products + column / 2, rows, columns.x, columns.y);
        add_product(products + column / 2 + 4, rows, columns.z, columns.w);
      }
    }
  }

  __device__ static void add_product(float* sums, uint4 a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
};

}  // namespace

void score_keys_portable(const Queue& queue, const SelectKeys& op, const IndexerPlan& plan, int round) {
  scoring::launch_scoring<MultiplyWithMma>(queue, op, plan, round);
}

}  // namespace shunter::cuda
