#pragma once

#include "ops/cuda/ptx/pipeline.cuh"

// Tiles of BF16 in shared memory, and their 16 x 16 blocks as operands of `mma_bf16`.
namespace shunter::cuda {

inline constexpr int kBlock = 16;

__device__ inline void stmatrix_transposed(uint32_t row_address, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

/// A warp's 16 x 16 accumulators. A lane holds rows g (i < 2) and g + 8, at columns 8 * half + 2t + i % 2.
struct Fragment {
  float at[2][4] = {};  // [half][i]

  __device__ static int row(int i) { return threadIdx.x % kWarp / 4 + i / 2 * 8; }
  __device__ static int column(int half, int i) { return 8 * half + threadIdx.x % 4 * 2 + i % 2; }

  /// Calls `visit(sum, half, i)`.
  __device__ void for_each(const auto& visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) visit(at[i / 4][i % 4], i / 4, i % 4);
  }

  /// Packs the fragment as an A operand. Word 2 * half + i / 2 holds at[half][i].
  __device__ uint4 operand() const {
    return {pack_bf16(at[0][0], at[0][1]), pack_bf16(at[0][2], at[0][3]), pack_bf16(at[1][0], at[1][1]),
            pack_bf16(at[1][2], at[1][3])};
  }

  /// += left right^T, where both are operands.
  __device__ void add_product(uint4 left, uint4 right) {
    mma_bf16(at[0], left, right.x, right.z);
    mma_bf16(at[1], left, right.y, right.w);
  }
};

template <int kRows, int kColumns>
class SharedTile {
 public:
  /// All the block's threads start to copy `count` rows that lie `stride` bytes apart. The rest become zero.
  template <int kThreads>
  __device__ void fetch(const Bf16* first_row, int stride, int count) {
    constexpr int kRowsAtOnce = kThreads / kVectors;
    const int column = threadIdx.x % kVectors;
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      const int row = i * kRowsAtOnce + threadIdx.x / kVectors;
      cp_async(shared_address(&vector(row, column)), reinterpret_cast<const uint4*>(first_row),
               min(row, count - 1) * (stride / 16) + column, row < count);
    }
  }

  /// A vector is eight elements. The swizzle spreads a column over all the banks.
  __device__ uint4& vector(int row, int column) { return vectors_[row][column ^ (row & 7)]; }

  // Rows and columns count blocks from here on.
  __device__ uint4 operand(int row, int column) {
    const uint4 by_rows = ldmatrix(lane_address(row, column));
    return {by_rows.x, by_rows.z, by_rows.y, by_rows.w};
  }
  __device__ uint4 transposed_operand(int row, int column) {
    return ldmatrix<true>(lane_address(row, column));
  }
  __device__ void store_transposed(int row, int column, uint4 operand) {
    stmatrix_transposed(lane_address(row, column), operand);
  }

 private:
  static constexpr int kVectors = kColumns / Float8::kSize;
  static_assert(kVectors % 8 == 0);

  /// The four matrices are the block's upper left, upper right, lower left and lower right.
  __device__ uint32_t lane_address(int row, int column) {
    const unsigned lane = threadIdx.x % kWarp;
    const unsigned in_first_rows =
        (lane / 16 * 8 + lane % 8) * kVectors + ((2 * column + lane / 8 % 2) ^ lane % 8);
    return shared_address(vectors_) + (row * kBlock * kVectors + in_first_rows) * sizeof(uint4);
  }

  uint4 vectors_[kRows][kVectors];
};

}  // namespace shunter::cuda
