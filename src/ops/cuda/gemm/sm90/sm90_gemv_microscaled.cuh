#pragma once

#include "ops/cuda/gemm/sm90/sm90_gemv_layout.cuh"
#include "ops/cuda/ptx/dequantize.cuh"

namespace shunter::cuda::gemv {

/// Loads the scales of a warp's pieces of a microscaled weight, and multiplies the pieces. They are
/// dequantised to BF16 for mma.sync, whose columns are the tokens. Lane t of a quad takes bytes 32t to 32t +
/// 31 of two rows.
template <Format kFormat>
class MicroscaledPieces {
 public:
  /// The whole warp calls it, and every other method.
  __device__ MicroscaledPieces(const Layout& layout, int warp, int tokens) {
    if constexpr (is_microscaled(kFormat)) {
      const uint32_t row = lane() / 4;
      const uint32_t quarter = lane() % 4;
      const uint32_t byte = scale_byte(kFormat, quarter * 2 * kChunkValues);
      warp_scales_ = shared_address(layout.piece<kFormat>(0, kWarps)) + warp * piece_scale_bytes(kFormat);
      weights_ =
          keep_in_register(shared_address(layout.piece<kFormat>(0, warp)) + swizzled(row, 2 * quarter));
      scales_ = keep_in_register(warp_scales_ + (byte / kScaleTileWidth * kTileRows + row) * kScaleTileWidth +
                                 byte % kScaleTileWidth);
      row_scales_ = keep_in_register(warp_scales_ + kRowScalesOffset + row * sizeof(float));
      input_ = keep_in_register(shared_address(
          layout.microscaled_input<kFormat>(quarter * lane_vectors(kFormat), min(row, tokens - 1))));
    }
  }

  /// `step` counts over all of the weight's runs of kScaleTileRows rows, and `row` within one.
  __device__ void fetch_scales(int round, const uint4* scales, uint32_t step, uint32_t row) const {
    constexpr int kTileVectors = kScaleTileBytes / sizeof(uint4);
    constexpr int kVectorRows = kScaleTileRows / kTileVectors;
    constexpr int kTileLanes = kTileRows / kVectorRows;
    if (lane() >= step_scale_tiles(kFormat) * kTileLanes) return;
    const uint32_t tile = step * step_scale_tiles(kFormat) + lane() / kTileLanes;
    cp_async_once(warp_scales_ + round * round_bytes(kFormat) + lane() * sizeof(uint4),
                  scales + (tile * kTileVectors + row / kVectorRows + lane() % kTileLanes));
  }

  /// Loads NVFP4's row scales from `first` on. The matrix has `left` more of them.
  __device__ void fetch_row_scales(int round, const float* scales, uint32_t first, uint32_t left) const {
    if (lane() >= kTileRows) return;
    cp_async(warp_scales_ + round * round_bytes(kFormat) + kRowScalesOffset + lane() * sizeof(float),
             scales + (first + min(lane(), left - 1)));
  }

  /// A lane's first or second 16 bytes of both of its rows, as the A operands of their MMAs.
  struct Operands {
    uint4 at[Microscaled<kFormat>::kPairsInWord][2];
  };

  __device__ Operands dequantize(int round, int chunk) const {
    using Weights = Microscaled<kFormat>;
    const uint32_t offset = round * round_bytes(kFormat);
    const uint32_t words = (weights_ + offset) ^ chunk * sizeof(uint4);
    const uint32_t scales = scales_ + offset + scale_byte(kFormat, chunk * kChunkValues);
    const auto lower = Weights::Chunk::load(words, scales);
    const auto upper = Weights::Chunk::load(words + 8 * kStepBytes, scales + 8 * kScaleTileWidth);
    Operands operands;
#pragma unroll
    for (int i = 0; i < 2 * Weights::kPairsInWord; ++i)
      operands.at[i / 2][i % 2] = Weights::operand(lower, upper, i / 2, i % 2);
    return operands;
  }

  /// `first` is `dequantize(round, 0)`. sums[i] has rows lane / 4 and lane / 4 + 8, for token 2 * (lane % 4)
  /// + i.
  __device__ void multiply(float2 (&sums)[2], const Operands& first, int round, int step) const {
    using Weights = Microscaled<kFormat>;
    const uint32_t offset = round * round_bytes(kFormat);
    const uint8_t* input = shared_pointer(input_ + step * step_input_bytes(kFormat));
    float products[2][4] = {};  // Two chains of MMAs hide each other's latency.
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      const Operands operands = chunk == 0 ? first : dequantize(round, 1);
#pragma unroll
      for (int slot = 0; slot < Weights::kPairsInWord; ++slot) {
        const uint4 values = load_16_bytes(input + (chunk * Weights::kPairsInWord + slot) * sizeof(uint4));
        mma_bf16(products[0], operands.at[slot][0], values.x, values.y);
        mma_bf16(products[1], operands.at[slot][1], values.z, values.w);
      }
    }
    // The experts' down projection runs through several matrices along K, so row scales cannot wait for the
    // sum.
    const auto* row_scales = reinterpret_cast<const float*>(shared_pointer(row_scales_ + offset));
    const auto gain = [&](int row) {
      return Weights::kGain * (kFormat == Format::kNvFp4 ? row_scales[row] : 1);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sums[i].x += (products[0][i] + products[1][i]) * gain(0);
      sums[i].y += (products[0][2 + i] + products[1][2 + i]) * gain(8);
    }
  }

 private:
  static constexpr int kChunkValues = is_4bit(kFormat) ? 32 : 16;
  static constexpr int kRowScalesOffset = step_scale_tiles(kFormat) * kTileRows * kScaleTileWidth;

  __device__ static uint32_t lane() { return threadIdx.x % kWarp; }

  // Addresses in shared memory, for the first round or step. All but the first are this lane's own.
  uint32_t warp_scales_;
  uint32_t weights_;
  uint32_t scales_;
  uint32_t row_scales_;
  uint32_t input_;
};

}  // namespace shunter::cuda::gemv
