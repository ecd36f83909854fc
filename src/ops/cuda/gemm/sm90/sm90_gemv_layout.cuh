#pragma once

#include <algorithm>

#include "ops/cuda/gemm/kernels.h"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

// The kernels for a few tokens have one block an SM, beside which the next kernel's already loads its
// weights. A block takes tiles of 16 weight rows, so that even a small matrix gives every SM some, and its
// warps take turns along K. A round is one step for each warp.
namespace shunter::cuda::few {

inline constexpr int kWarps = 16;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kTileRows = 16;
inline constexpr int kPieceBytes = kTileRows * kStepBytes;
inline constexpr int kRoundBytes = kWarps * kPieceBytes;
inline constexpr int kMostRounds = 3;
inline constexpr int kMostBatch = 8;
/// A token's input for a warpgroup's four steps: two rows for each.
inline constexpr int kQuadBytes = 8 * kStepBytes;

/// Divides in two instructions. The product of the two numbers must be below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : inverse_(ceil_div(1U << 31, static_cast<unsigned>(value))) {}
  __device__ int into(int number) const { return __umulhi(2 * number, inverse_); }

 private:
  uint32_t inverse_;
};

/// What a kernel's blocks have to hold.
struct Needs {
  int tokens;
  int steps;        // Of a token's input.
  int tiles;        // Of a block, at most.
  int block_bytes;  // kSmallBlockBytes or kLargeBlockBytes. It takes more if it must.
};

/// A block's dynamic shared memory: the input, the ring of weights, the warps' sums and the input's scales.
struct Layout {
  static constexpr int kSumsStride = kTileRows * kWarps + 16;  // Floats, of a tile and a token.

  int tokens;
  int rounds;  // That the ring holds.
  int batch;   // Tiles whose sums it holds.
  int ring_offset;
  int sums_offset;
  int scales_offset;
  int bytes;

  static Layout of(const Needs& needs, int static_bytes) {
    const int room = needs.block_bytes - static_bytes;
    const int batch = std::min(needs.tiles, needs.tokens <= 2 ? 6 : 4);
    const int input = ceil_div(needs.steps, 4) * needs.tokens * kQuadBytes;
    const int sums = batch * needs.tokens * kSumsStride * sizeof(float);
    const int scales = round_up(needs.steps, 4) * needs.tokens * sizeof(float);
    const int fitting = (room - input - sums - scales) / kRoundBytes;
    const int rounds = fitting == kMostRounds - 1 ? fitting : kMostRounds;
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

/// With `arguments.layout` worked out for the kernel.
template <typename Arguments>
void launch_blocks(const Queue& queue, void (*kernel)(Arguments), dim3 blocks, const Needs& needs,
                   Arguments arguments) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  arguments.layout = Layout::of(needs, round_up(static_cast<int>(attributes.sharedSizeBytes), 1024));
  launch(queue, kernel,
         {.blocks = blocks, .threads = kThreads, .shared_bytes = arguments.layout.bytes, .leaves_room = true},
         arguments);
}

}  // namespace shunter::cuda::few
