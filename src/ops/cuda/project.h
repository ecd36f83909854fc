#pragma once

#include "base/narrow_rows.h"
#include "ops/cuda/kernels.h"

// The kernels behind `Project`. projector.cpp chooses between them, and project.cpp their tiles.
namespace shunter::cuda {

/// A `Project`, as kernels take it. Absent tensors are null.
struct Gemm {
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
  bool is_arranged;  // Whether `arrange` has moved the bits of microscaled weights.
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
Gemm describe(const Project& op);

/// Whether a kernel with tiles is faster than the skinny one.
bool has_many_rows(const Tensor& weight, int64_t rows, int sm_count);

/// Whether the kernels for a few tokens take it.
bool has_few_rows(const Matrix& weight, int64_t tokens, int64_t rows_each);
/// Whether it is like a router's.
bool is_narrow(const ProjectFew& op);

/// The kernels go along K in steps of this many bytes of a weight row: one scale block of FP8.
inline constexpr int kStepBytes = 128;

struct SkinnyPlan {
  int tiles;    // 1 or 2: a warp multiplies this many times 16 weight rows by this many times 8 input rows.
  int k_warps;  // Warps of a block that split K.
  int n_warps;  // Warps of a block that take different weight rows.
};

/// The warps of the skinny kernel that fit on an SM, which is its budget of registers, and in a block.
SHUNTER_HOST_DEVICE constexpr int skinny_warps_per_sm(int tiles) { return tiles == 1 ? 32 : 12; }
SHUNTER_HOST_DEVICE constexpr int skinny_warps_per_block(int tiles) { return tiles == 1 ? 16 : 12; }

SkinnyPlan plan_skinny(const Gemm& gemm, int sm_count);
/// For few rows, where reading the weights is all that counts. The input is BF16.
void project_skinny(const Queue& queue, const Gemm& gemm, const SkinnyPlan& plan);

// The rest are Hopper's.

/// Whether the slim kernel is faster than the skinny one.
bool fills_slim_blocks(const Tensor& weight, int64_t rows, int sm_count);
inline constexpr int kSlimRows = 32;
/// Whether it is faster than the tiled one.
bool has_slim_groups(const Gemm& gemm, int sm_count);
/// Into how many parts it cuts K. With more than one, no SM gets two tiles.
int plan_slim_parts(const Gemm& gemm, int sm_count);
/// It must start as zeros.
int64_t slim_workspace_bytes(int sm_count);
/// In tiles of 128 weight rows by `kSlimRows` input rows, which have the type of the weights.
void project_slim(const Queue& queue, const Gemm& gemm, int most_parts, void* workspace);

int plan_panels(const Gemm& gemm, int sm_count);
/// For many rows, in tiles of 128 input rows by `panels` (1 or 2) times 128 weight rows. The input has the
/// type of the weights. A gated tile has one panel of each matrix.
void project_tiled(const Queue& queue, const Gemm& gemm, int panels);

void arrange(const Queue& queue, const Matrix& weight);
/// 0 if the skinny kernel is the faster.
int plan_tile_tokens(const Gemm& gemm, int sm_count);
/// For many BF16 rows and microscaled weights, in tiles of 32, 64 or 128 input rows by 256 weight rows.
void project_microscaled(const Queue& queue, const Gemm& gemm, int tile_tokens);

}  // namespace shunter::cuda
