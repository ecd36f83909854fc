#pragma once

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

namespace shunter::cuda {

/// A warp's shared memory for 16 rows of 128 results.
struct TileStaging {
  uint4 vectors[16 * 16];
};

/// Stores the 16 rows of 128 results that a warp holds in WGMMA's layout. Whole warps call its methods.
///
/// An SM writes far more slowly than it reads, and a warp would wait for that. So BF16 rows stay in shared
/// memory, and the next tile's steps each send a part of them.
class TileStore {
 public:
  __device__ explicit TileStore(TileStaging& staging) : vectors_(staging.vectors) {}

  __device__ void send_part(const GemmArgs& g) {
    if (unsent_rows_ == 0) return;
    unsent_rows_ -= 4;
    uint32_t firsts[2];
    uint4 staged[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t row = unsent_rows_ + 2 * i + lane() / 16;
      firsts[i] = __shfl_sync(kAllLanes, first_vector_, row);
      staged[i] = vector(row, lane() % 16);
    }
    // With a branch around each store, ptxas would wait for one row's loads before it began the other's.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(
              static_cast<uint4*>(g.out) + (firsts[i] + lane() % 16)),
          "r"(staged[i].x), "r"(staged[i].y), "r"(staged[i].z), "r"(staged[i].w),
          "r"(int{firsts[i] != kNoRow && lane() % 16 < row_vectors_})
          : "memory");
    }
  }

  /// This comes before any of the methods below, and before the kernel ends.
  __device__ void send_rest(const GemmArgs& g) {
#pragma unroll 1
    while (unsent_rows_ > 0) send_part(g);
  }

  /// Sets aside the first half of `results`, while the registers sum the other half.
  __device__ void stash(const float (&results)[64]) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      stashed(i) = {results[4 * i], results[4 * i + 1], results[4 * i + 2], results[4 * i + 3]};
  }

  /// Moves the first half of `results` to the second, and puts the stashed half before it.
  __device__ void unstash(float (&results)[64]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) results[32 + i] = results[i];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 four = stashed(i);
      results[4 * i] = four.x, results[4 * i + 1] = four.y;
      results[4 * i + 2] = four.z, results[4 * i + 3] = four.w;
    }
  }

  /// `rows` has the 16 output rows, with -1 for those to leave out.
  template <bool kMayQuantize>
  __device__ void store(const GemmArgs& g, const float (&results)[64], const int* rows, int column) {
    if (kMayQuantize && g.out_type == DType::kFP8) return store_fp8(g, results, rows, column);
    if (g.out_type == DType::kBF16 && g.n % 8 == 0) return store_bf16(g, results, rows, column);
    store_directly(g, results, rows, column);
  }

 private:
  static constexpr int kRows = 16;
  static constexpr uint32_t kNoRow = ~0U;

  __device__ static uint32_t lane() { return threadIdx.x % kWarp; }
  __device__ float4& stashed(int i) { return reinterpret_cast<float4*>(vectors_)[i * kWarp + lane()]; }
  /// The swizzle avoids bank conflicts.
  __device__ uint4& vector(uint32_t row, uint32_t index) { return vectors_[row * 16 + (index ^ row % 8)]; }

  /// Writes vectors `first` and `first + 1` of every row. `words` has this lane's part of the first in its
  /// upper and lower row, and then of the second.
  __device__ void stage(int first, const uint4& words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(&vector(lane() % kRows, first + lane() / kRows))),
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
  }

  __device__ void store_bf16(const GemmArgs& g, const float (&results)[64], const int* rows, int column) {
    const auto pair = [&](int i) { return pack_bf16(results[2 * i], results[2 * i + 1]); };
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 16; j += 2)
      stage(j, {pair(2 * j), pair(2 * j + 1), pair(2 * j + 2), pair(2 * j + 3)});
    __syncwarp();
    const int to = rows[lane() % kRows];
    first_vector_ = to < 0 ? kNoRow : static_cast<uint32_t>(to) * (g.n / 8) + column / 8;
    row_vectors_ = (g.n - column) / 8;
    unsent_rows_ = kRows;
  }

  __device__ void store_fp8(const GemmArgs& g, const float (&results)[64], const int* rows, int column) {
    float peaks[2] = {};
#pragma unroll
    for (int i = 0; i < 64; ++i) peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], fabsf(results[i]));
    const epilogue::Fp8Block<4> blocks[] = {epilogue::Fp8Block<4>(peaks[0]), epilogue::Fp8Block<4>(peaks[1])};
    // A word has two pairs that are eight columns apart, so a vector's pairs are put in order afterwards.
    const auto word = [&](int index, int half) {
      const float* from = results + 8 * index + 2 * half;
      return blocks[half].quantize(from[0], from[1]) | uint32_t{blocks[half].quantize(from[4], from[5])}
                                                           << 16;
    };
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 8; j += 2) stage(j, {word(j, 0), word(j, 1), word(j + 1, 0), word(j + 1, 1)});
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int to = rows[lane() / 4 + 8 * half];
      if (to >= 0 && lane() % 4 == 0) blocks[half].store_scale(g, to, column);
    }
    column += lane() % 8 * 16;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const uint4 v = vector(4 * i + lane() / 8, lane() % 8);
      const uint4 codes = {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410),
                           __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632)};
      const int64_t to = rows[4 * i + lane() / 8];
      if (to < 0 || column >= g.n) continue;
      Fp8* out = static_cast<Fp8*>(g.out) + to * g.n + column;
      if (g.n % 16 == 0) {
        store_16_bytes(out, codes);
        continue;
      }
#pragma unroll 1
      for (int j = 0; j < min(16, g.n - column); ++j) out[j] = word_of(codes, j / 4) >> j % 4 * 8;
    }
  }

  // For logits, of which four lanes fill a 32-byte sector, and for odd widths.
  __device__ static void store_directly(const GemmArgs& g, const float (&results)[64], const int* rows,
                                        int column) {
    const bool in_pairs = g.out_type == DType::kF32 && g.n % 2 == 0;
    column += lane() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t to = rows[lane() / 4 + 8 * half];
      const int64_t first = to * g.n + column;
      const int count = to < 0 ? 0 : g.n - column;
      const float* own = results + 2 * half;
      if (in_pairs) {
        auto* out = reinterpret_cast<float2*>(static_cast<float*>(g.out) + first);
#pragma unroll
        for (int j = 0; j < 16; ++j) {
          if (8 * j < count) out[4 * j] = {own[4 * j], own[4 * j + 1]};
        }
        continue;
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int offset = i / 2 * 8 + i % 2;
        if (offset < count) epilogue::store(g, first + offset, own[i / 2 * 4 + i % 2]);
      }
    }
  }

  uint4* vectors_;
  int unsent_rows_ = 0;
  uint32_t first_vector_ = 0;  // Lane r has the place of row r in the output, in units of 16 bytes.
  uint32_t row_vectors_ = 0;   // From there to the end of the output's row.
};

}  // namespace shunter::cuda
