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
inline constexpr int kRoundBytes = kWarps * kPieceBytes;
inline constexpr int kMaxRounds = 3;
inline constexpr int kMaxBatch = 8;
/// The size of a token's input for a warpgroup's four steps, which take two rows each.
inline constexpr int kQuadBytes = 8 * kStepBytes;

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
  int tokens;
  int steps;        // The K steps in a token's input.
  int tiles;        // Upper bound on the tiles that one block takes.
  int block_bytes;  // kSmallBlockBytes or kLargeBlockBytes. The layout exceeds it if it must.
};

/// A block's dynamic shared memory: the input, the ring of weights, the warps' sums and the input's scales.
struct Layout {
  static constexpr int kSumsStride = kTileRows * kWarps + 16;  // Floats for each tile and token.

  int tokens;
  int rounds;  // The ring's capacity.
  int batch;   // The number of tiles whose sums fit.
  int ring_offset;
  int sums_offset;
  int scales_offset;
  int bytes;

  static Layout of(const Requirements& needs, int static_bytes) {
    const int room = needs.block_bytes - static_bytes;
    const int batch = std::min(needs.tiles, needs.tokens <= 2 ? 6 : 4);
    const int input = ceil_div(needs.steps, 4) * needs.tokens * kQuadBytes;
    const int sums = batch * needs.tokens * kSumsStride * sizeof(float);
    const int scales = round_up(needs.steps, 4) * needs.tokens * sizeof(float);
    const int fitting = (room - input - sums - scales) / kRoundBytes;
    const int rounds = fitting == kMaxRounds - 1 ? fitting : kMaxRounds;
    const int end = input + rounds * kRoundBytes;
    return {needs.tokens,
            rounds,
            batch,
            input,
            end,
            end + sums,
            std::max(end + sums + scales, needs.block_bytes == kLargeBlockBytes ? room : 0)};
  }

  __device__ static uint8_t* memory() {
    extern __shared__ __align__(1024) uint8_t dynamic[];
    return dynamic;
  }
  __device__ uint8_t* input(uint32_t step, int token) const {
    return memory() + (step / 4 * tokens + token) * kQuadBytes;
  }
  __device__ uint8_t* round(int index) const { return memory() + ring_offset + index * kRoundBytes; }
  __device__ float* sums(int token, int tile) const {
    return reinterpret_cast<float*>(memory() + sums_offset) + (token * batch + tile) * kSumsStride;
  }
  __device__ float* input_scales(int step) const {
    return reinterpret_cast<float*>(memory() + scales_offset) + step * tokens;
  }
};

/// Fills in `arguments.layout` for the kernel, and launches it.
template <typename Arguments>
void launch_blocks(const Queue& queue, void (*kernel)(Arguments), dim3 blocks, const Requirements& needs,
                   Arguments arguments) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  arguments.layout = Layout::of(needs, round_up(static_cast<int>(attributes.sharedSizeBytes), 1024));
  launch(
      queue, kernel,
      {.blocks = blocks, .threads = kThreads, .shared_bytes = arguments.layout.bytes, .max_carveout = true},
      arguments);
}

}  // namespace shunter::cuda::gemv
