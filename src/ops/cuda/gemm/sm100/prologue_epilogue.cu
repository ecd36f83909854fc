// The kernels that run before and after CUTLASS's grouped GEMM. ptxas compiles a kernel differently if its
// mangled name, which includes this file's, contains "cutlass".

#include <algorithm>

#include "device/cuda/microscale.cuh"
#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/sm100/cutlass_weight_only.h"
#include "ops/cuda/launch/launch.cuh"

namespace shunter::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kBlocksPerSm = 8;
constexpr int kLaneColumns = kScaleBlock / kWarp;
constexpr int kProductAlignment = 8;  // TMA needs rows that are a multiple of 16 bytes apart.

__device__ int lane() { return threadIdx.x % kWarp; }
__device__ int warp_in_grid() { return threadIdx.x / kWarp * gridDim.x + blockIdx.x; }

/// The group that has `row`, or -1.
__device__ int group_with(const Pass& pass, int row) {
  for (int first = 0; first < pass.gemm.group_count; first += kWarp) {
    const int index = first + lane();
    const ExpertGroup group = index < pass.gemm.group_count ? pass.group(index) : ExpertGroup{};
    const unsigned found =
        __ballot_sync(kAllLanes, row >= group.first_row && row < group.first_row + group.row_count);
    if (found != 0) return first + __ffs(found) - 1;
  }
  return -1;
}

/// Where one row's scales go. A word holds those of four groups.
struct ScaleRow {
  __device__ ScaleRow(const Pass& pass, int group, int row) : start(pass.scales_of(group)) {
    const GemmArgs& g = pass.gemm;
    const int64_t within = row - pass.group(group).first_row;
    start += is_microscaled(g.format) ? scale_offset(within, 0, scale_tiles_across(g.format, g.k))
                                      : within * 4 * row_scale_words(g.format, g.k);
    word_stride = is_microscaled(g.format) ? kScaleTileBytes : 4;
  }
  __device__ uint8_t* word(int index) const { return start + index * word_stride; }

  uint8_t* start;
  int word_stride;
};

__device__ void quantize_row(const Pass& pass, int row, const ScaleRow& scales) {
  const GemmArgs& g = pass.gemm;
  const Bf16* input = static_cast<const Bf16*>(g.input) + int64_t{g.input_row(pass.first_row + row)} * g.k;
  const float row_scale = row_scale_of(g.format, input, g.k);
  if (lane() == 0) pass.row_scales[row] = row_scale;
  // The tensor cores read whole tiles, and a scale that is NaN would spoil even a product of zeros.
  const int size = group_size(g.format);
  const int padded = round_up(g.k, size * kScaleTileWidth);
  for (int first = 0; first < padded; first += kWarp * Float8::kSize) {
    const int column = first + lane() * Float8::kSize;
    const MicroscaledEight eight(g.format, column < g.k ? load8(input + column) : Float8{}, row_scale);
    if (column < g.k) eight.store_codes(g.format, pass.values + int64_t{row} * g.row_bytes(), column);
    if (column < padded && column % size == 0)
      scales.word(column / size / kScaleTileWidth)[column / size % kScaleTileWidth] = eight.scale;
  }
}

__device__ void copy_row(const Pass& pass, int row, const ScaleRow& scales) {
  const GemmArgs& g = pass.gemm;
  const int64_t from = g.input_row(pass.first_row + row);
  const int words = row_scale_words(g.format, g.k);
  for (int index = lane(); index < words; index += kWarp) {
    const float word = g.input_scales[from * words + index];
    const bool of_whole_row = g.format == Format::kNvFp4 && index == words - 1;
    *(of_whole_row ? pass.row_scales + row : reinterpret_cast<float*>(scales.word(index))) = word;
  }
  if (g.input_rows == nullptr) return;  // The values are read where they lie.
  for (int byte = 16 * lane(); byte < g.row_bytes(); byte += 16 * kWarp) {
    store_16_bytes(pass.values + int64_t{row} * g.row_bytes() + byte,
                   load_16_bytes(static_cast<const uint8_t*>(g.input) + from * g.row_bytes() + byte));
  }
}

__global__ void __launch_bounds__(kWarps* kWarp) gemm_prologue_kernel(Pass pass) {
  pdl_wait();
  for (int row = warp_in_grid(); row < pass.rows; row += gridDim.x * kWarps) {
    const int group = group_with(pass, row);
    if (group < 0) continue;
    const ScaleRow scales(pass, group, row);
    pass.gemm.input_format == pass.gemm.format ? copy_row(pass, row, scales)
                                               : quantize_row(pass, row, scales);
  }
}

/// A warp takes `piece_columns` of a row at a time.
__global__ void __launch_bounds__(kWarps* kWarp) gemm_epilogue_kernel(Pass pass, int piece_columns) {
  pdl_wait();
  const GemmArgs& g = pass.gemm;
  const int pieces = ceil_div(g.n, piece_columns);
  for (int unit = warp_in_grid(); unit < pass.rows * pieces; unit += gridDim.x * kWarps) {
    const int row = unit / pieces;
    const int group = group_with(pass, row);
    if (group < 0) continue;
    const int expert = pass.group(group).expert;
    const float row_scale =
        g.format == Format::kNvFp4 && pass.row_scales != nullptr ? pass.row_scales[row] : 1;
    const auto four_sums = [&](bool of_up, int column) {
      const uint16_t* from =
          pass.products + int64_t{row} * pass.product_stride + of_up * pass.product_stride / 2;
      Float8 sums{};
#pragma unroll 4
      for (int split = 0; split < (column < g.n ? pass.k_splits : 0); ++split) {
        const auto pairs =
            *reinterpret_cast<const uint2*>(from + int64_t{split} * pass.rows * pass.product_stride + column);
        const Float8 part = unpack({pairs.x, pairs.y, 0, 0});
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i) sums.at[i] += part.at[i];
      }
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i)
        sums.at[i] = epilogue::Channel::of<true>(g, of_up, expert, column + i, row_scale)(sums.at[i]);
      return sums;
    };
    const int begin = unit % pieces * piece_columns;
    for (int first = begin; first < min(begin + piece_columns, g.n); first += kScaleBlock) {
      const int column = first + kLaneColumns * lane();
      const Float8 sums = four_sums(false, column);
      const Float8 ups = g.gated() ? four_sums(true, column) : Float8{};
      float results[kLaneColumns];
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i)
        results[i] = column + i >= g.n ? 0
                     : g.gated()       ? epilogue::activate(sums.at[i], ups.at[i], g.swiglu_limit)
                                       : sums.at[i];
      epilogue::store(g, g.output_row(pass.first_row + row), column, results);
    }
  }
}

/// Some columns of the output, for some of a pass's groups, and the place for their weights in BF16.
struct WeightPart {
  int first_group;
  int group_count;
  int first_column;
  int columns;
  ExpertGroup* groups;  // They have the groups' rows, and number the experts as `weights` does.
  Bf16* weights;        // [group_count, columns, K], and then the same for up.
};

template <Format kFormat>
__device__ float scale_value(const uint8_t* scale) {
  if (kFormat == Format::kInt4) return __bfloat162float(*reinterpret_cast<const Bf16*>(scale));
  const uint8_t code = *scale;
  if (kFormat == Format::kNvFp4) return float_bits::float_of(float_bits::E4M3::decode(code));
  return code == 0 ? 0x1p-127F : float_bits::float_of(code << 23);
}

/// The eight values from `column` on, without their scale.
template <Format kFormat>
__device__ Float8 code_values(const uint8_t* row, int column) {
  if constexpr (is_4bit(kFormat)) {
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(row + column / 2);
    Float8 values;
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) {
      const uint32_t code = codes >> 4 * i;
      values.at[i] = kFormat == Format::kInt4
                         ? static_cast<float>(static_cast<int>(code & 15) - kInt4Offset)
                         : __uint_as_float((code & 8) << 28 | float_bits::E2M1::decode(code & 7));
    }
    return values;
  } else {
    const uint2 codes = *reinterpret_cast<const uint2*>(row + column);
    return unpack(bf16_half_of({codes.x, codes.y, 0, 0}, 0));
  }
}

/// A code times its group's scale is exact in BF16, except that INT4's is rounded. The epilogue applies
/// NVFP4's F32 scales. A warp takes a weight row. Blocks: y over the groups, z over gate and up.
template <Format kFormat>
__global__ void __launch_bounds__(kWarps* kWarp) dequantize_weights_kernel(Pass pass, WeightPart part) {
  pdl_wait();
  const GemmArgs& g = pass.gemm;
  const int slot = blockIdx.y;
  const bool of_up = blockIdx.z == 1;
  const ExpertGroup whole = g.group(part.first_group + slot);
  if (blockIdx.x == 0 && !of_up && threadIdx.x == 0)
    part.groups[slot] = {slot, whole.first_row, whole.row_count};
  if (pass.group(part.first_group + slot).row_count == 0) return;

  const auto* codes = static_cast<const uint8_t*>(of_up ? g.up : g.weight);
  for (int row = warp_in_grid(); row < part.columns; row += gridDim.x * kWarps) {
    const int stored_row = part.first_column + row;
    const uint8_t* from = codes + (int64_t{whole.expert} * g.n + stored_row) * g.row_bytes();
    const uint8_t* scales = g.micro_scales_at(of_up, whole.expert, stored_row);
    Bf16* to = part.weights + (int64_t{of_up * part.group_count + slot} * part.columns + row) * g.k;
#pragma unroll 4
    for (int column = lane() * Float8::kSize; column < g.k; column += kWarp * Float8::kSize) {
      const int byte = scale_byte(kFormat, column);
      const float scale =
          scale_value<kFormat>(scales + byte / kScaleTileWidth * kScaleTileBytes + byte % kScaleTileWidth);
      Float8 values = code_values<kFormat>(from, column);
#pragma unroll
      for (float& value : values.at) value *= scale;
      store_rounded(to + column, values);
    }
  }
}

Grid warps_over(int64_t units, const Queue& queue) {
  return {.blocks = dim3(std::min<int64_t>(ceil_div(units, kWarps), kBlocksPerSm * queue.sm_count)),
          .threads = kWarps * kWarp};
}

/// Runs a GEMM's passes, with `multiply(pass)` in the middle of each. The input is converted to `row_format`,
/// which is the weights' or plain. The prologue and the epilogue are skipped where they would only copy.
void run_passes(const Queue& queue, const GemmArgs& gemm, Format row_format, const Tensor& workspace,
                int wanted_splits, const auto& multiply) {
  GemmArgs g = gemm;
  g.format = row_format;
  const bool reads_values_in_place = g.input_format == g.format && g.input_rows == nullptr;
  const bool reads_in_place = reads_values_in_place && !is_microscaled(g.format);
  const int stride = round_up(g.n, kProductAlignment) * (g.gated() ? 2 : 1);

  // What a row takes of the workspace.
  const int64_t value_bytes = reads_values_in_place ? 0 : g.row_bytes();
  const int64_t scale_bytes = 4 * row_scale_words(g.format, g.k);
  const int64_t spare_scale_rows = is_microscaled(g.format) ? (g.group_count + 1) * kScaleTileRows : 0;
  const int64_t room = workspace.bytes() - kGroupedGemmBytes - spare_scale_rows * scale_bytes;
  const int64_t room_for_products = room / g.rows - value_bytes - scale_bytes - int64_t{sizeof(float)};
  const auto k_splits =
      static_cast<int>(std::clamp<int64_t>(room_for_products / (2 * stride), 1, wanted_splits));
  const bool writes_in_place = k_splits == 1 && !g.gated() && g.output_rows == nullptr &&
                               !gemm.has_row_scales() && g.out_type == DType::kBF16 &&
                               g.n % kProductAlignment == 0;
  const int64_t product_bytes = writes_in_place ? 0 : 2 * stride * k_splits;
  const auto rows_that_fit = room / (value_bytes + scale_bytes + product_bytes + int64_t{sizeof(float)});
  require(rows_that_fit > 0, "a workspace of ", workspace.bytes(), " bytes is too small for a GEMM of ", g.k,
          " to ", g.n, " channels in ", g.group_count, " groups");
  const int max_rows = static_cast<int>(std::min<int64_t>(rows_that_fit, g.rows));

  // Each array's rows are a multiple of 16 bytes, until the scales.
  uint8_t* const values = workspace.data<uint8_t>() + kGroupedGemmBytes;
  uint8_t* const products = values + max_rows * value_bytes;
  uint8_t* const scales = products + max_rows * product_bytes;
  uint8_t* const row_scales = scales + (max_rows + spare_scale_rows) * scale_bytes;
  const auto row_of = [](const void* rows, int64_t row, int64_t bytes) {
    return static_cast<uint8_t*>(const_cast<void*>(rows)) + row * bytes;
  };
  for (int first = 0; first < g.rows; first += max_rows) {
    Pass pass{.gemm = g,
              .first_row = first,
              .rows = std::min(max_rows, g.rows - first),
              .values = reads_values_in_place ? row_of(g.input, first, g.row_bytes()) : values,
              .scales = reads_in_place ? row_of(g.input_scales, first, scale_bytes) : scales,
              .row_scales = row_format == Format::kPlain ? nullptr : reinterpret_cast<float*>(row_scales),
              .products =
                  reinterpret_cast<uint16_t*>(writes_in_place ? row_of(g.out, first, 2 * stride) : products),
              .product_stride = stride,
              .k_splits = k_splits};
    if (!reads_in_place) launch(queue, gemm_prologue_kernel, warps_over(pass.rows, queue), pass);
    pass.gemm = gemm;
    multiply(pass);
    if (writes_in_place) continue;
    // With few rows, short pieces keep a warp from waiting for one load after another.
    const bool is_small =
        int64_t{pass.rows} * ceil_div(g.n, kScaleBlock) <= kBlocksPerSm * kWarps * queue.sm_count;
    const int piece_columns = is_small ? kScaleBlock : 8 * kScaleBlock;
    launch(queue, gemm_epilogue_kernel, warps_over(int64_t{pass.rows} * ceil_div(g.n, piece_columns), queue),
           pass, piece_columns);
  }
}

}  // namespace

int cutlass_k_splits(const GemmArgs& g, int tile_rows, int sm_count) {
  // A shorter part takes less time than the epilogue kernel needs to add it. Hopper's swap-AB GEMM has the
  // same rule.
  constexpr int kLeastRowBytes = 4096;
  constexpr int kLeastPartBytes = 1024;
  constexpr int kMostSplits = 8;
  if (g.k % kSplitKAlignment != 0 || g.row_bytes() < kLeastRowBytes) return 1;
  const int halves = g.gated() ? 2 : 1;
  const int active_groups = std::min(g.group_count, g.expected_rows);
  const int64_t tiles = int64_t{active_groups} *
                        ceil_div(ceil_div(g.expected_rows, active_groups), tile_rows) * halves *
                        ceil_div(g.n, cutlass_tile_columns(g.format));
  return std::max(1, std::min({static_cast<int>(sm_count / tiles), g.row_bytes() / kLeastPartBytes,
                               kMostSplits, kMaxProblems / (g.group_count * halves)}));
}

void cutlass_gemm(const Queue& queue, const GemmArgs& g, GroupedGemm multiply, const Tensor& workspace,
                  int k_splits) {
  run_passes(queue, g, g.format, workspace, k_splits,
             [&](const Pass& pass) { multiply(queue, pass, workspace.data()); });
}

void cutlass_weight_only_gemm(const Queue& queue, const GemmArgs& g, GroupedGemm multiply,
                              const Tensor& workspace) {
  // The weights take up to half of the workspace, at its end: several whole experts, or some columns of one.
  const int halves = g.gated() ? 2 : 1;
  const int64_t column_bytes = int64_t{halves} * g.k * sizeof(Bf16);
  const int64_t columns_that_fit = (workspace.bytes() - kGroupedGemmBytes) / 2 / column_bytes;
  require(columns_that_fit >= kProductAlignment, "a workspace of ", workspace.bytes(),
          " bytes is too small for weight rows of ", g.k, " values");
  const int max_columns = std::min<int64_t>(g.n, columns_that_fit / kProductAlignment * kProductAlignment);
  const int max_groups = std::min<int64_t>(g.group_count, columns_that_fit / max_columns);
  const int64_t weight_bytes = max_groups * (max_columns * column_bytes);
  const int64_t part_bytes = round_up(weight_bytes + max_groups * int64_t{sizeof(ExpertGroup)}, 256);
  const Tensor rest = workspace.first(workspace.bytes() - part_bytes);
  uint8_t* const weights = workspace.data<uint8_t>() + rest.bytes();
  const auto dequantize =
      with_microscaled_format(g.format, [&]<Format kFormat>() { return dequantize_weights_kernel<kFormat>; });

  const auto multiply_part = [&](Pass pass, const WeightPart& part) {
    Grid grid = warps_over(part.columns, queue);
    grid.blocks = dim3(grid.blocks.x, part.group_count, halves);
    launch(queue, dequantize, grid, pass, part);
    GemmArgs& plain = pass.gemm;
    plain.format = Format::kPlain;
    plain.weight = part.weights;
    if (g.gated()) plain.up = part.weights + int64_t{part.group_count} * part.columns * g.k;
    plain.n = part.columns;
    plain.groups = part.groups;
    plain.group_count = plain.expert_count = part.group_count;
    pass.products += part.first_column;
    multiply(queue, pass, workspace.data());
  };
  run_passes(queue, g, Format::kPlain, rest, 1, [&](const Pass& pass) {
    for (int group = 0; group < g.group_count; group += max_groups) {
      for (int column = 0; column < g.n; column += max_columns) {
        multiply_part(pass, {.first_group = group,
                             .group_count = std::min(max_groups, g.group_count - group),
                             .first_column = column,
                             .columns = std::min(max_columns, g.n - column),
                             .groups = reinterpret_cast<ExpertGroup*>(weights + weight_bytes),
                             .weights = reinterpret_cast<Bf16*>(weights)});
      }
    }
  });
}

}  // namespace shunter::cuda
