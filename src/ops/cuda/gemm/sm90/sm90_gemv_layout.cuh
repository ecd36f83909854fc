#pragma once

#include <algorithm>

#include "ops/cuda/gemm/kernels.h"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

// The fused GEMV and MoE kernels have one block an SM, beside which the next kernel's already loads its
// weights. A block takes tiles of 16 weight rows, so that even a small matrix gives every SM some, and its
// warps split K. A round is one K step for each warp, and fills one stage of a ring in shared memory.
namespace shunter::cuda::gemv {

inline constexpr int kWarps = 16;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kTileRows = 16;
inline constexpr int kPieceBytes = kTileRows * kStepBytes;
inline constexpr int kMaxRounds = 3;
inline constexpr int kMaxBatch = 8;
/// The size of a token's input for a warpgroup's four steps, which take two rows each.
inline constexpr int kQuadBytes = 8 * kStepBytes;

/// The tiles of scales that a step of a microscaled weight spans.
SHUNTER_HOST_DEVICE constexpr int step_scale_tiles(Format format) {
  return is_microscaled(format) ? scale_tiles_across(format, kStepBytes * (is_4bit(format) ? 2 : 1)) : 0;
}
/// A piece has a word for each row from each of those tiles, and then NVFP4's row scales.
SHUNTER_HOST_DEVICE constexpr int piece_scale_bytes(Format format) {
  return (step_scale_tiles(format) + (format == Format::kNvFp4 ? 1 : 0)) * kTileRows * kScaleTileWidth;
}
/// A round has every warp's piece, and then their scales.
SHUNTER_HOST_DEVICE constexpr int round_bytes(Format format) {
  return kWarps * (kPieceBytes + piece_scale_bytes(format));
}
/// With microscaled weights a lane reads this many consecutive vectors of the input in each step. One vector
/// of padding follows them, which spreads the lanes over the banks.
SHUNTER_HOST_DEVICE constexpr int lane_vectors(Format format) { return is_4bit(format) ? 8 : 4; }
SHUNTER_HOST_DEVICE constexpr int step_input_bytes(Format format) {
  return 4 * (lane_vectors(format) + 1) * 16;
}

/// Calls `visit.operator()<kFormat>()`.
auto with_format(Format format, const auto& visit) {
  if (format == Format::kPlain) return visit.template operator()<Format::kPlain>();
  if (format == Format::kBlockFp8) return visit.template operator()<Format::kBlockFp8>();
  return with_microscaled_format(format, visit);
}

/// Divides in two instructions. The product of the two numbers must be below 2^31.
class FastDivisor {
 public:
  FastDivisor() = default;
  explicit FastDivisor(int value) : inverse_(ceil_div(1U << 31, static_cast<unsigned>(value))) {}
  __device__ int divide(int number) const { return __umulhi(2 * number, inverse_); }

 private:
  uint32_t inverse_;
};

struct Requirements {
  Format format;
  int tokens;
  int steps;        // The K steps in a token's input.
  int tiles;        // Upper bound on the tiles that one block takes.
  int block_bytes;  // kSmallBlockBytes, or kLargeBlockBytes or more. The layout exceeds it if it must.
};

/// A block's dynamic shared memory: the input, the ring of weights, the warps' sums and the input's scales.
struct Layout {
  static constexpr int kSumsStride = kTileRows * kWarps + 16;  // Floats for each tile and token.

  int tokens;
  int rounds;       // The ring's capacity.
  int batch;        // The number of tiles whose sums fit.
  int token_bytes;  // The distance between the tokens' inputs, with microscaled weights.
  int ring_offset;
  int sums_offset;
  int scales_offset;
  int bytes;
  int block_bytes;  // With the kernel's static shared memory.

  static Layout of(const Requirements& needs, auto* kernel) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    const int static_bytes = round_up(static_cast<int>(attributes.sharedSizeBytes), 1024);
    const int batch = std::min(needs.tiles, needs.tokens <= 2 ? 6 : 4);
    // An odd multiple of 64 bytes puts neighbouring tokens in different banks.
    const int token_bytes = needs.steps * step_input_bytes(needs.format) | 64;
    const int input = is_microscaled(needs.format) ? round_up(needs.tokens * token_bytes, 1024)
                                                   : ceil_div(needs.steps, 4) * needs.tokens * kQuadBytes;
    const int sums = batch * needs.tokens * kSumsStride * sizeof(float);
    const int scales = round_up(needs.steps, 4) * needs.tokens * sizeof(float);
    const int fitting =
        (needs.block_bytes - static_bytes - input - sums - scales) / round_bytes(needs.format);
    const int rounds = fitting == kMaxRounds - 1 ? fitting : kMaxRounds;
    const int end = input + rounds * round_bytes(needs.format);
    const int bytes = std::max(end + sums + scales,
                               needs.block_bytes >= kLargeBlockBytes ? kLargeBlockBytes - static_bytes : 0);
    return {needs.tokens, rounds, batch, token_bytes, input, end, end + sums, bytes, bytes + static_bytes};
  }

  __device__ static uint8_t* memory() {
    extern __shared__ __align__(1024) uint8_t dynamic[];
    return dynamic;
  }
  __device__ uint8_t* input(uint32_t step, int token) const {
    return memory() + (step / 4 * tokens + token) * kQuadBytes;
  }
  template <Format kFormat>
  __device__ uint8_t* microscaled_input(uint32_t vector, int token) const {
    return memory() + token * token_bytes + (vector + vector / lane_vectors(kFormat)) * sizeof(uint4);
  }
  template <Format kFormat>
  __device__ uint8_t* piece(int round, int warp) const {
    return memory() + ring_offset + round * round_bytes(kFormat) + warp * kPieceBytes;
  }
  __device__ float* sums(int token, int tile) const {
    return reinterpret_cast<float*>(memory() + sums_offset) + (token * batch + tile) * kSumsStride;
  }
  __device__ float* input_scales(int step) const {
    return reinterpret_cast<float*>(memory() + scales_offset) + step * tokens;
  }
};

inline Grid grid_of(dim3 blocks, int shared_bytes) {
  return {.blocks = blocks, .threads = kThreads, .shared_bytes = shared_bytes, .max_carveout = true};
}

}  // namespace shunter::cuda::gemv
