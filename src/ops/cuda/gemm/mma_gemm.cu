// The decode GEMM for every GPU, on mma.sync. Weights go from memory straight to registers and are the M side
// of the instruction (swap-AB), so up to 8 input rows cost no more than one. Weights are dequantised to BF16,
// and the input is not quantised. A block's warps split K, so that even a small matrix has all its bytes in
// flight at once.

#include <array>

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/tile_scheduler.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/dequantize.cuh"

namespace shunter::cuda {
namespace {

constexpr int kTileTokens = 8;
constexpr int kChunks = 2;  // A step of a row is two 16-byte loads for each of four lanes.

// Dequantising block FP8 loses 2^120. The block scale and the epilogue each restore 2^60, so that neither
// product leaves float32's range.
constexpr float kFp8HalfGain = 0x1p60F;

/// Loads one warp's weight rows. A tile's lower and upper eight rows are its halves; when gated, the halves
/// are the same rows of the two matrices, so that gate and up meet in one thread.
template <Format kFormat, int kTiles>
class WeightLoader {
 public:
  struct Step {
    uint4 bytes[kTiles][2][kChunks];
    float scales[2];
    uint32_t micro_scales[kTiles][2][kChunks];
  };

  __device__ static int tile_columns(const GemmArgs& g) { return g.gated() ? 8 : 16; }

  __device__ WeightLoader(const GemmArgs& g, int expert, int first_column) : row_bytes_(g.row_bytes()) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool is_up = half == 1 && g.gated();
      const auto* matrix = static_cast<const uint8_t*>(is_up ? g.up : g.weight);
      scales_[half] =
          (is_up ? g.up_scales : g.weight_scales) + g.scale_offset(expert, min(first_column, g.n - 1));
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int column =
            first_column + tile * tile_columns(g) + (g.gated() ? 0 : 8 * half) + threadIdx.x / 4;
        rows_[tile][half] = matrix + (int64_t{expert} * g.n + min(column, g.n - 1)) * row_bytes_;
        if (is_microscaled(kFormat))
          micro_scales_[tile][half] = g.micro_scales_at(is_up, expert, min(column, g.n - 1));
      }
    }
  }

  /// Where this lane's part of a chunk starts in a row.
  __device__ static int offset(int step, int chunk) {
    return step * kStepBytes + chunk * 64 + threadIdx.x % 4 * 16;
  }

  __device__ Step load(int step) const {
    Step loaded{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          const int at = offset(step, chunk);
          if (at >= row_bytes_) continue;
          loaded.bytes[tile][half][chunk] = stream_16_bytes(rows_[tile][half] + at);
          if constexpr (is_microscaled(kFormat))
            loaded.micro_scales[tile][half][chunk] = micro_scales_of(tile, half, at);
        }
      }
      if (kFormat == Format::kBlockFp8 && step * kStepBytes < row_bytes_)
        loaded.scales[half] = scales_[half][step];
    }
    return loaded;
  }

 private:
  /// The scales of the 16 bytes from `at`: two in NVFP4, and otherwise one.
  __device__ uint32_t micro_scales_of(int tile, int half, unsigned at) const {
    const unsigned byte = scale_byte(kFormat, at * Microscaled<kFormat>::kValuesInByte);
    const uint8_t* scale =
        micro_scales_[tile][half] + (byte / kScaleTileWidth * kScaleTileBytes + byte % kScaleTileWidth);
    return Microscaled<kFormat>::kChunkScaleBytes == 2 ? *reinterpret_cast<const uint16_t*>(scale) : *scale;
  }

  const uint8_t* rows_[kTiles][2];
  const uint8_t* micro_scales_[kTiles][2];
  const float* scales_[2];
  int row_bytes_;
};

// Adds one step along K. `inputs` holds this lane's row of each token tile, or null past the last.
template <Format kFormat, bool kRepacked, int kTiles>
__device__ void multiply(float (&sums)[kTiles][kTiles][4],
                         const typename WeightLoader<kFormat, kTiles>::Step& weights,
                         const Bf16* const (&inputs)[kTiles], int step,
                         int k) requires(!is_microscaled(kFormat)) {
  constexpr bool kFp8 = kFormat == Format::kBlockFp8;
  constexpr int kVectors = kFp8 ? 2 : 1;  // Input vectors for each chunk of weights.
  uint4 x[kTiles][kChunks][kVectors] = {};
#pragma unroll
  for (int token = 0; token < kTiles; ++token) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int column = WeightLoader<kFormat, kTiles>::offset(step, chunk) / (kFp8 ? 1 : 2);
      if (inputs[token] == nullptr || column >= k) continue;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) x[token][chunk][v] = load_16_bytes(inputs[token] + column + 8 * v);
    }
  }

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    float unscaled[kTiles][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint4& lower = weights.bytes[tile][0][chunk];
      const uint4& upper = weights.bytes[tile][1][chunk];
#pragma unroll
      for (int i = 0; i < 2 * kVectors; ++i) {
        const auto pair = [&](const uint4& row, int which) {
          return kFp8 ? dequantize_fp8_pair(word_of(row, i), which) : word_of(row, 2 * i + which);
        };
        const uint4 a = {pair(lower, 0), pair(upper, 0), pair(lower, 1), pair(upper, 1)};
#pragma unroll
        for (int token = 0; token < kTiles; ++token) {
          const uint4& b = x[token][chunk][i / 2];
          mma_bf16(kFp8 ? unscaled[token] : sums[tile][token], a, word_of(b, i % 2 * 2),
                   word_of(b, i % 2 * 2 + 1));
        }
      }
    }
    if constexpr (kFp8) {
#pragma unroll
      for (int token = 0; token < kTiles; ++token) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[tile][token][i] += unscaled[token][i] * (weights.scales[i / 2] * kFp8HalfGain);
        }
      }
    }
  }
}

template <Format kFormat, bool kRepacked, int kTiles>
__device__ void multiply(float (&sums)[kTiles][kTiles][4],
                         const typename WeightLoader<kFormat, kTiles>::Step& weights,
                         const Bf16* const (&inputs)[kTiles], int step,
                         int k) requires(is_microscaled(kFormat)) {
  using Weights = Microscaled<kFormat>;
  constexpr int kVectors = 2 * Weights::kValuesInByte;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int column = WeightLoader<kFormat, kTiles>::offset(step, chunk) * Weights::kValuesInByte;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      uint4 x[kTiles] = {};
#pragma unroll
      for (int token = 0; token < kTiles; ++token) {
        if (inputs[token] != nullptr && column < k) x[token] = load_16_bytes(inputs[token] + column + 8 * v);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto pair = [&](int half, int which) {
          const uint4& bytes = weights.bytes[tile][half][chunk];
          const uint32_t scales = weights.micro_scales[tile][half][chunk];
          const auto factor = Weights::factor(kRepacked ? scales : Weights::without_signs(scales),
                                              scale_byte(kFormat, 8 * v));
          return kRepacked ? Weights::pair(word_of(bytes, which), v, factor)
                           : Weights::stored_pair(bytes, which, v, factor);
        };
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint4 a = {pair(0, i), pair(1, i), pair(0, i + 1), pair(1, i + 1)};
#pragma unroll
          for (int token = 0; token < kTiles; ++token)
            mma_bf16(sums[tile][token], a, word_of(x[token], i), word_of(x[token], i + 1));
        }
      }
    }
  }
}

template <Format kFormat>
__device__ epilogue::Channel channel_of(const GemmArgs& g, int expert, int column, int half) {
  constexpr float kGain = is_microscaled(kFormat)        ? Microscaled<kFormat>::kGain
                          : kFormat == Format::kBlockFp8 ? kFp8HalfGain
                                                         : 1;
  return epilogue::Channel::of<kFormat != Format::kPlain>(g, half == 1 && g.gated(), expert,
                                                          column + (g.gated() ? 0 : 8 * half), kGain);
}

// Writes one input row's results from the lower and upper half of a tile.
__device__ void store_results(const GemmArgs& g, int row, int column, float lower, float upper) {
  const int64_t index = int64_t{row} * g.n + column;
  if (column < g.n)
    epilogue::store(g, index, g.gated() ? epilogue::activate(lower, upper, g.swiglu_limit) : lower);
  if (column + 8 < g.n && !g.gated()) epilogue::store(g, index + 8, upper);
}

// Blocks: x over weight rows, y over groups, z over runs of input rows. Threads: y along K, z along N.
// With `kIndependent` it runs beside the GEMM before it, which has waited for the input.
template <Format kFormat, bool kRepacked, int kTiles, bool kIndependent = false>
__global__ void __launch_bounds__(mma_warps_per_block(kTiles) * kWarp,
                                  mma_warps_per_sm(kTiles) / mma_warps_per_block(kTiles))
    mma_gemm_kernel(GemmArgs g) {
  constexpr int kFragments = kTiles * kTiles;
  constexpr int kRun = kTiles * kTileTokens;
  extern __shared__ float4 shared_sums[];  // [n_warps][k_warps][kFragments][kWarp]
  using Weights = WeightLoader<kFormat, kTiles>;

  // If the groups are known in advance, weights load while the previous kernel runs.
  if (!g.is_settled) pdl_wait();
  const ExpertGroup group = load_group(g, blockIdx.y);
  if (group.row_count == 0) return pdl_wait();
  const int first_column = (blockIdx.x * blockDim.z + threadIdx.z) * kTiles * Weights::tile_columns(g);
  const Weights loader(g, group.expert, first_column);
  auto weights = loader.load(threadIdx.y);
  if constexpr (kIndependent) {
    pdl_trigger();
    __threadfence();  // This drops older copies of the input from L1.
  } else if (g.is_settled) {
    pdl_wait();
  }

  const int lane = threadIdx.x;
  const int end_row = group.first_row + group.row_count;
  float4* warp_sums = shared_sums + threadIdx.z * blockDim.y * kFragments * kWarp + lane;
  for (int first_row = group.first_row + blockIdx.z * kRun;;) {
    const Bf16* inputs[kTiles];
    int out_rows[kTiles];
#pragma unroll
    for (int token = 0; token < kTiles; ++token) {
      const int row = first_row + token * kTileTokens + lane / 4;
      inputs[token] =
          row < end_row ? static_cast<const Bf16*>(g.input) + int64_t{g.input_row(row)} * g.k : nullptr;
      out_rows[token] = epilogue::scatter_row(g, row, end_row);
    }

    float sums[kTiles][kTiles][4] = {};
    for (int step = threadIdx.y;;) {
      multiply<kFormat, kRepacked>(sums, weights, inputs, step, g.k);
      step += blockDim.y;
      if (step * kStepBytes >= g.row_bytes()) break;
      weights = loader.load(step);
    }

#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const auto& sum = sums[fragment / kTiles][fragment % kTiles];
      warp_sums[(threadIdx.y * kFragments + fragment) * kWarp] = {sum[0], sum[1], sum[2], sum[3]};
    }
    __syncthreads();
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (min(fragment, blockDim.y - 1) != threadIdx.y) continue;
      float4 total{};
#pragma unroll 2
      for (unsigned part = 0; part < blockDim.y; ++part) {
        const float4 sum = warp_sums[(part * kFragments + fragment) * kWarp];
        total = {total.x + sum.x, total.y + sum.y, total.z + sum.z, total.w + sum.w};
      }
      const int column = first_column + fragment / kTiles * Weights::tile_columns(g) + lane / 4;
      const auto lower = channel_of<kFormat>(g, group.expert, column, 0);
      const auto upper = channel_of<kFormat>(g, group.expert, column, 1);
      const int even_row = __shfl_sync(kAllLanes, out_rows[fragment % kTiles], lane % 4 * 8);
      const int odd_row = __shfl_sync(kAllLanes, out_rows[fragment % kTiles], lane % 4 * 8 + 4);
      if (even_row >= 0) store_results(g, even_row, column, lower(total.x), upper(total.z));
      if (odd_row >= 0) store_results(g, odd_row, column, lower(total.y), upper(total.w));
    }

    first_row += gridDim.z * kRun;
    if (first_row >= end_row) {
      // The next kernel waits only for this one, which must therefore outlast the one before.
      if (kIndependent && blockIdx.x + blockIdx.z == 0) pdl_wait();
      return;
    }
    weights = loader.load(threadIdx.y);
    __syncthreads();
  }
}

template <Format kFormat>
auto kernel_for(const GemmArgs& gemm, const MmaConfig& config) {
  constexpr bool kRepacked = is_microscaled(kFormat);
  if constexpr (kFormat == Format::kPlain) {
    if (gemm.is_independent)
      return config.tiles == 1 ? mma_gemm_kernel<kFormat, false, 1, true>
                               : mma_gemm_kernel<kFormat, false, 2, true>;
  }
  if (gemm.is_repacked)
    return config.tiles == 1 ? mma_gemm_kernel<kFormat, kRepacked, 1>
                             : mma_gemm_kernel<kFormat, kRepacked, 2>;
  return config.tiles == 1 ? mma_gemm_kernel<kFormat, false, 1> : mma_gemm_kernel<kFormat, false, 2>;
}

}  // namespace

void mma_gemm(const Queue& queue, const GemmArgs& gemm, const MmaConfig& config) {
  const int block_columns = config.n_warps * config.tiles * (gemm.gated() ? 8 : 16);
  // A group's size is known only on the device, so its block loops over the runs instead.
  const int runs = gemm.groups != nullptr ? 1 : ceil_div(gemm.rows, config.tiles * kTileTokens);
  const int fragments = config.n_warps * config.k_warps * config.tiles * config.tiles;
  const std::array kernels{
      kernel_for<Format::kPlain>(gemm, config), kernel_for<Format::kBlockFp8>(gemm, config),
      kernel_for<Format::kMxFp8>(gemm, config), kernel_for<Format::kMxFp4>(gemm, config),
      kernel_for<Format::kNvFp4>(gemm, config), kernel_for<Format::kInt4>(gemm, config)};
  launch(queue, kernels.at(static_cast<size_t>(gemm.format)),
         {.blocks = dim3(ceil_div(gemm.n, block_columns), gemm.group_count, runs),
          .threads = dim3(kWarp, config.k_warps, config.n_warps),
          .shared_bytes = fragments * kWarp * static_cast<int>(sizeof(float4))},
         gemm);
}

}  // namespace shunter::cuda
