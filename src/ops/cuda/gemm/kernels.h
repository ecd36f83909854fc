#pragma once

#include "base/quantized_rows.h"
#include "ops/cuda/launch/kernels.h"
#include "ops/gemm.h"

// The launchers of the GEMM kernels. selector/ chooses between them, and their tiles.
namespace shunter::cuda {

/// Where a row's first scale lies after `repack`, which puts the rows of each tile of scales in order.
SHUNTER_HOST_DEVICE constexpr int64_t repacked_scale_offset(int64_t row, int64_t tiles_across) {
  return row / kScaleTileRows * tiles_across * kScaleTileBytes + row % kScaleTileRows * kScaleTileWidth;
}

/// A `Gemm`, as kernels take it. Absent tensors are null.
struct GemmArgs {
  const void* input;
  const float* input_scales;
  const void* weight;
  const float* weight_scales;  // Block FP8's.
  const uint8_t* weight_micro_scales;
  const void* up;
  const float* up_scales;
  const uint8_t* up_micro_scales;
  const float* row_scales;  // NVFP4's, or per-channel FP8's.
  const float* up_row_scales;
  void* out;
  float* out_scales;
  Format format;
  Format input_format;
  bool is_repacked;  // Whether `repack` has reordered microscaled weights and their scales.
  DType out_type;
  int rows;
  int expected_rows;
  int n;
  int k;
  int expert_count;
  const ExpertGroup* groups;
  int group_count;
  const int* input_rows;
  const int* output_rows;
  bool is_settled;      // Whether the groups are written before the input is, so weights can load early.
  bool is_independent;  // As in `Gemm`.
  float swiglu_limit;

  [[nodiscard]] SHUNTER_HOST_DEVICE bool gated() const { return up != nullptr; }
  [[nodiscard]] SHUNTER_HOST_DEVICE bool has_row_scales() const {
    return row_scales != nullptr || up_row_scales != nullptr;
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int row_bytes() const {
    return static_cast<int>(row_value_bytes(format, k));
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE ExpertGroup group(int index) const {
    return groups != nullptr ? groups[index] : ExpertGroup{0, 0, rows};
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int input_row(int row) const {
    return input_rows != nullptr ? input_rows[row] : row;
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int output_row(int row) const {
    return output_rows != nullptr ? output_rows[row] : row;
  }
  /// Where the scales of the weight rows around `column` of the output begin.
  [[nodiscard]] SHUNTER_HOST_DEVICE int scale_offset(int expert, int column) const {
    return (expert * ceil_div(n, kScaleBlock) + column / kScaleBlock) * ceil_div(k, kScaleBlock);
  }
  /// The first scale of a microscaled weight's row.
  [[nodiscard]] SHUNTER_HOST_DEVICE const uint8_t* micro_scales_at(bool of_up, int expert, int column) const {
    const int64_t row = int64_t{expert} * round_up(n, kScaleTileRows) + column;
    const int64_t across = scale_tiles_across(format, k);
    return (of_up ? up_micro_scales : weight_micro_scales) +
           (is_repacked ? repacked_scale_offset(row, across) : shunter::scale_offset(row, 0, across));
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE float row_scale(bool of_up, int expert, int column) const {
    const float* scales = of_up ? up_row_scales : row_scales;
    return scales != nullptr && column < n ? scales[expert * n + column] : 1;
  }
};

/// Calls `visit.operator()<kFormat>()` for a microscaled `format`.
auto with_microscaled_format(Format format, const auto& visit) {
  if (format == Format::kMxFp8) return visit.template operator()<Format::kMxFp8>();
  if (format == Format::kMxFp4) return visit.template operator()<Format::kMxFp4>();
  if (format == Format::kNvFp4) return visit.template operator()<Format::kNvFp4>();
  return visit.template operator()<Format::kInt4>();
}

/// Throws if the op's shapes or types do not fit together.
GemmArgs describe(const Gemm& op);

/// The kernels go along K in steps of this many bytes of a weight row: one scale block of FP8.
inline constexpr int kStepBytes = 128;

struct MmaConfig {
  int tiles;    // 1 or 2: a warp multiplies this many times 16 weight rows by this many times 8 input rows.
  int k_warps;  // Warps of a block that split K.
  int n_warps;  // Warps of a block that take different weight rows.
};

/// The mma GEMM's warps that fit on an SM, which sets its budget of registers, and in a block.
SHUNTER_HOST_DEVICE constexpr int mma_warps_per_sm(int tiles) { return tiles == 1 ? 32 : 12; }
SHUNTER_HOST_DEVICE constexpr int mma_warps_per_block(int tiles) { return tiles == 1 ? 16 : 12; }

/// For few BF16 rows, where reading the weights is all that counts.
void mma_gemm(const Queue& queue, const GemmArgs& gemm, const MmaConfig& config);
/// For a few tokens and a router's few BF16 weight rows, with F32 results and no side weight.
void router_gemv(const Queue& queue, const FusedGemv& op);

// The rest need Hopper.

void fused_gemv(const Queue& queue, const FusedGemv& op);

/// For BF16 rows and microscaled weights. Tiles are 32, 64 or 128 input rows by 256 weight rows.
void microscaled_gemm(const Queue& queue, const GemmArgs& gemm, int tile_rows);
/// The same for few rows a group. Tiles are kMicroscaledDecodeRows input rows by 128 weight rows.
void microscaled_decode_gemm(const Queue& queue, const GemmArgs& gemm);
inline constexpr int kMicroscaledDecodeRows = 16;
/// The same for a dense weight and tens of rows. Tiles are 16, 32 or 64 input rows by 64 weight rows.
void microscaled_dense_gemm(const Queue& queue, const GemmArgs& gemm, int tile_rows);
void repack(const Queue& queue, const Matrix& weight);

}  // namespace shunter::cuda
