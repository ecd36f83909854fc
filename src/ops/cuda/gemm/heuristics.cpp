// Checks a `Gemm`, and chooses its tiles from its shape and the rank's SMs.

#include "ops/cuda/gemm/kernels.h"

#include <algorithm>
#include <array>

#include "base/check.h"

namespace shunter::cuda {
namespace {

/// Joining the parts of a shorter K takes longer than cutting it saves.
constexpr int kLeastCutSteps = 32;

/// The rules for experts leave out the rank's SMs. They decide what tokens travel in, on which replicas must
/// agree.
bool is_of_experts(const Tensor& weight) { return weight.shape().rank() == 3; }
int64_t experts_of(const Tensor& weight) { return is_of_experts(weight) ? weight.size(0) : 1; }

}  // namespace

// The crossovers were measured on an H200, at Qwen3-30B's widths.
bool has_many_rows(const Tensor& weight, int64_t rows, int sm_count) {
  if (is_of_experts(weight)) return rows > 5 * experts_of(weight) && rows > 16;
  // With few tiles, the tiled kernel's time is one SM's walk along K. The skinny one's grows with the output.
  return rows > 16 && rows * weight.size(-2) > 1400 * sm_count;
}

bool has_few_rows(const Matrix& weight, int64_t tokens, int64_t rows_each) {
  // A block holds all of its input in shared memory, at up to four bytes a value. A token's several rows are
  // those of its experts, which a block takes for one token only.
  constexpr int64_t kMostValues = 26 << 10;
  return tokens <= kMaxGemvTokens && rows_each <= kMaxTopK && !is_microscaled(weight.format()) &&
         row_value_bytes(weight.format(), weight.columns()) % kStepBytes == 0 &&
         std::max(tokens, rows_each) * round_up(weight.columns(), 256) <= kMostValues;
}

bool is_narrow(const FusedGemv& op) {
  return op.weight.format() == Format::kPlain && op.out.rows.dtype() == DType::kF32 && !op.side &&
         op.weight.values.size(0) <= kMaxExperts && op.weight.columns() <= kMaxHidden;
}

GemmArgs describe(const Gemm& op) {
  const Tensor& weight = op.weight.values;
  const DType input_type = op.input.values.dtype();
  const Format format = op.weight.format();
  const bool micro = is_microscaled(format);
  require(weight.dtype() == DType::kBF16 || format != Format::kPlain,
          "CUDA projections take BF16 or quantised weights, but got ", weight.dtype());
  require(input_type == DType::kBF16 || (op.input.scales && op.input.format() == format), "cannot multiply ",
          input_type, " rows by ", weight.dtype(), " weights");
  require(op.weight.columns() == op.input.columns() && weight.size(-2) == op.out.values.size(1) &&
              op.weight.columns() % (micro ? kMicroscaledWidth : 16) == 0,
          "cannot project ", op.input.values.shape(), " through ", weight.shape(), " to ",
          op.out.values.shape());
  require(op.out.values.dtype() != DType::kFP8 || (op.input.format() == Format::kBlockFp8 && op.up),
          "only a gated projection of FP8 rows can give FP8");

  const Grouping& grouping = op.grouping;
  const Tensor& counted = grouping.input_rows    ? grouping.input_rows
                          : grouping.output_rows ? grouping.output_rows
                                                 : op.out.values;
  const int64_t group_count = grouping.groups ? grouping.groups.size(0) : 1;
  require(group_count <= kMaxExperts, "a projection takes at most ", kMaxExperts, " groups, not ",
          group_count);
  return {.input = op.input.values.data(),
          .input_scales = op.input.scales.data<float>(),
          .weight = weight.data(),
          .weight_scales = (micro ? op.weight.row_scales : op.weight.scales).data<float>(),
          .weight_micro_scales = op.weight.scales.data<uint8_t>(),
          .up = op.up.values.data(),
          .up_scales = (micro ? op.up.row_scales : op.up.scales).data<float>(),
          .up_micro_scales = op.up.scales.data<uint8_t>(),
          .out = op.out.values.data(),
          .out_scales = op.out.scales.data<float>(),
          .format = format,
          .input_format = op.input.format(),
          .out_type = op.out.values.dtype(),
          .rows = static_cast<int>(counted.size(0)),
          .expected_rows =
              static_cast<int>(grouping.expected_rows > 0 ? grouping.expected_rows : counted.size(0)),
          .n = static_cast<int>(weight.size(-2)),
          .k = static_cast<int>(op.weight.columns()),
          .expert_count = static_cast<int>(experts_of(weight)),
          .groups = grouping.groups.data<ExpertGroup>(),
          .group_count = static_cast<int>(group_count),
          .input_rows = grouping.input_rows.data<int>(),
          .output_rows = grouping.output_rows.data<int>(),
          .is_settled = !grouping.groups || grouping.is_settled};
}

MmaConfig mma_config(const GemmArgs& gemm, int sm_count) {
  const int groups = std::min(gemm.group_count, gemm.expected_rows);
  const int rows_per_group = ceil_div(gemm.expected_rows, groups);
  const int64_t weight_rows = int64_t{groups} * gemm.n * (gemm.gated() ? 2 : 1);
  const auto strips = [&](int tiles) {
    return ceil_div(weight_rows, 16 * tiles) * ceil_div(rows_per_group, 8 * tiles);
  };
  const int tiles = rows_per_group > 8 && strips(1) > 2 * sm_count ? 2 : 1;

  // Split K as finely as keeps every warp resident at once: a second, part-filled wave costs up to half.
  // Where many waves run anyway, a warp takes enough steps to pay for its set-up.
  constexpr int kAmpleSteps = 4;
  const int steps = ceil_div(gemm.row_bytes(), kStepBytes);
  const int warps_per_sm = mma_warps_per_sm(tiles);
  const auto resident = static_cast<int>(warps_per_sm / ceil_div(strips(tiles), sm_count));
  const int wanted = resident >= 3 ? std::min(resident, mma_warps_per_block(tiles))
                                   : std::min(ceil_div(steps, kAmpleSteps), warps_per_sm / 3);
  const int k_warps = ceil_div(steps, ceil_div(steps, wanted));
  return {.tiles = tiles, .k_warps = k_warps, .n_warps = k_warps <= 2 ? 2 : 1};
}

bool fills_slim_blocks(const Tensor& weight, int64_t rows, int sm_count) {
  const int64_t blocks = std::min(experts_of(weight), rows) * ceil_div(weight.size(-2), 128);
  if (weight.size(-2) % 8 != 0) return false;
  constexpr int kLeastExpertBlocks = 66;  // Half of an H200's SMs.
  if (is_of_experts(weight))
    return blocks >= kLeastExpertBlocks && weight.size(-2) * weight.size(-1) >= 512 << 10;
  const bool has_long_rows = weight.bytes() / weight.size(0) >= kLeastCutSteps * kStepBytes;
  return (rows > 8 && 4 * blocks >= sm_count) ||
         (rows > kSwapAbRows && has_long_rows && 16 * blocks >= sm_count);
}

bool has_slim_groups(const GemmArgs& gemm, int sm_count) {
  if (gemm.n % 8 != 0) return false;  // It stores whole vectors.
  const int groups = std::min(gemm.group_count, gemm.expected_rows);
  const int mean_rows = ceil_div(gemm.expected_rows, groups);
  const int rows = groups == 1 ? mean_rows : mean_rows * 3 / 2;  // Groups differ in size.
  return rows <= kSwapAbRows || groups * ceil_div(mean_rows, kSwapAbRows) * ceil_div(gemm.n, 128) <= sm_count;
}

int plan_slim_parts(const GemmArgs& gemm, int sm_count) {
  const int steps = ceil_div(gemm.row_bytes(), kStepBytes);
  if (gemm.groups != nullptr || gemm.gated() || steps < kLeastCutSteps) return 1;
  const int tiles = ceil_div(gemm.rows, kSwapAbRows) * ceil_div(gemm.n, 128);
  return std::clamp(sm_count / tiles, 1, steps / 8);
}

int plan_panels(const GemmArgs& gemm, int sm_count) {
  if (gemm.gated()) return 2;
  const int row_tiles = std::max(ceil_div(gemm.expected_rows, 128), gemm.group_count);
  const auto waves = [&](int panels) {
    return ceil_div(row_tiles * ceil_div(gemm.n, 128 * panels), sm_count);
  };
  // A tile of two panels takes about 1.7 times as long as a tile of one.
  return 10 * waves(1) <= 17 * waves(2) ? 1 : 2;
}

// Times were measured on an H200, in those of a tile with 16 tokens.
int plan_tile_tokens(const GemmArgs& gemm, int sm_count) {
  constexpr std::array kTileTimes{1.0, 1.12, 1.45, 2.15};  // With 16, 32, 64 and 128.
  const int groups = std::min(gemm.group_count, gemm.expected_rows);
  const int mean_rows = ceil_div(gemm.expected_rows, groups);
  const int64_t weight_tiles = int64_t{groups} * ceil_div(gemm.n, gemm.gated() ? 128 : 256);
  // The skinny kernel widens the weights again for each run of rows, but keeps every SM busy.
  const double skinny = (1.02 + 0.035 * std::min(mean_rows, 16)) * ceil_div(mean_rows, 16);
  std::pair best{skinny * static_cast<double>(weight_tiles) / sm_count, 0};
  const int rows = groups == 1 ? mean_rows : mean_rows * 5 / 4;  // Groups differ in size.
  for (int size = 1; size < std::ssize(kTileTimes); ++size) {
    const int tokens = 16 << size;
    const int row_tiles = ceil_div(rows, tokens);
    const bool last_is_half_empty = row_tiles * tokens - rows >= tokens / 2;
    const double time =
        (row_tiles - 1) * kTileTimes.at(size) + kTileTimes.at(last_is_half_empty ? size - 1 : size);
    const auto waves = static_cast<double>(ceil_div(row_tiles * weight_tiles, sm_count));
    best = std::min(best, {waves * time / row_tiles, tokens});
  }
  return best.second;
}

}  // namespace shunter::cuda
