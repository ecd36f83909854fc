#pragma once

#include "base/narrow_rows.h"
#include "ops/cuda/launch/kernels.h"

// The kernels behind `Gemm`. projector.cpp chooses between them, and project.cpp their tiles.
namespace shunter::cuda {

/// A `Gemm`, as kernels take it. Absent tensors are null.
struct GemmArgs {
  const void* input;
  const float* input_scales;
  const void* weight;
  const float* weight_scales;  // Of block FP8, or NVFP4's row scales.
  const uint8_t* weight_micro_scales;
  const void* up;
  const float* up_scales;
  const uint8_t* up_micro_scales;
  void* out;
  float* out_scales;
  Format format;
  Format input_format;
  bool is_repacked;  // Whether `repack` has moved the bits of microscaled weights.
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
  bool is_settled;  // Whether what says which weights to read is there before the input is.

  [[nodiscard]] SHUNTER_HOST_DEVICE bool gated() const { return up != nullptr; }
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
    return (of_up ? up_micro_scales : weight_micro_scales) +
           shunter::scale_offset(row, 0, scale_tiles_across(format, k));
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE float row_scale(bool of_up, int expert, int column) const {
    return format == Format::kNvFp4 && column < n ? (of_up ? up_scales : weight_scales)[expert * n + column]
                                                  : 1;
  }
};

/// Throws if no kernel takes the op.
GemmArgs describe(const Gemm& op);

/// Whether a kernel with tiles is faster than the skinny one.
bool has_many_rows(const Tensor& weight, int64_t rows, int sm_count);

/// Whether the kernels for a few tokens take it.
bool has_few_rows(const Matrix& weight, int64_t tokens, int64_t rows_each);
/// Whether it is like a router's.
bool is_narrow(const FusedGemv& op);

/// The kernels go along K in steps of this many bytes of a weight row: one scale block of FP8.
inline constexpr int kStepBytes = 128;

struct MmaConfig {
  int tiles;    // 1 or 2: a warp multiplies this many times 16 weight rows by this many times 8 input rows.
  int k_warps;  // Warps of a block that split K.
  int n_warps;  // Warps of a block that take different weight rows.
};

/// The warps of the skinny kernel that fit on an SM, which is its budget of registers, and in a block.
SHUNTER_HOST_DEVICE constexpr int mma_warps_per_sm(int tiles) { return tiles == 1 ? 32 : 12; }
SHUNTER_HOST_DEVICE constexpr int mma_warps_per_block(int tiles) { return tiles == 1 ? 16 : 12; }

MmaConfig mma_config(const GemmArgs& gemm, int sm_count);
/// For few rows, where reading the weights is all that counts. The input is BF16.
void mma_gemm(const Queue& queue, const GemmArgs& gemm, const MmaConfig& plan);

// The rest are Hopper's.

/// Whether the slim kernel is faster than the skinny one.
bool fills_slim_blocks(const Tensor& weight, int64_t rows, int sm_count);
inline constexpr int kSwapAbRows = 32;
/// Whether it is faster than the tiled one.
bool has_slim_groups(const GemmArgs& gemm, int sm_count);
/// Into how many parts it cuts K. With more than one, no SM gets two tiles.
int plan_slim_parts(const GemmArgs& gemm, int sm_count);
/// It must start as zeros.
int64_t swap_ab_workspace_bytes(int sm_count);
/// In tiles of 128 weight rows by `kSwapAbRows` input rows, which have the type of the weights.
void swap_ab_gemm(const Queue& queue, const GemmArgs& gemm, int most_parts, void* workspace);

int plan_panels(const GemmArgs& gemm, int sm_count);
/// For many rows, in tiles of 128 input rows by `panels` (1 or 2) times 128 weight rows. The input has the
/// type of the weights. A gated tile has one panel of each matrix.
void sm90_gemm(const Queue& queue, const GemmArgs& gemm, int panels);

void repack(const Queue& queue, const Matrix& weight);
/// 0 if the skinny kernel is the faster.
int plan_tile_tokens(const GemmArgs& gemm, int sm_count);
/// For many BF16 rows and microscaled weights, in tiles of 32, 64 or 128 input rows by 256 weight rows.
void microscaled_gemm(const Queue& queue, const GemmArgs& gemm, int tile_tokens);

}  // namespace shunter::cuda
