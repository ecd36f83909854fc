// Every GEMM kernel, with the problems that it supports, those that it is fastest for, and its tile sizes.
// The crossovers were measured on an H200, at Qwen3-30B's widths.

#include "ops/cuda/gemm/selector/kernel_table.h"

#include <algorithm>

#include "base/format_names.h"
#include "device/cuda/built_for.h"
#include "ops/cuda/gemm/sm100/cutlass_weight_only.h"

namespace shunter::cuda {
namespace {

using Problem = const GemmProblem&;

/// With a shorter K, reducing split-K's partial sums takes longer than splitting saves.
constexpr int kMinSplitKSteps = 32;

int64_t n_of(Problem p) { return p.weight.values.size(-2); }
int64_t row_bytes(Problem p) { return row_value_bytes(p.weight.format(), p.weight.columns()); }
int64_t active_groups(Problem p) { return std::min(p.groups, p.rows); }
int64_t mean_rows(Problem p) { return ceil_div(p.rows, active_groups(p)); }
bool is_of_experts(Problem p) { return p.weight.values.shape().rank() == 3; }
bool is_router(Problem p) { return p.logits && n_of(p) <= kMaxExperts; }
bool always(Problem /*p*/) { return true; }

/// Whether a kernel with large tiles beats the mma GEMM, which takes no quantised input.
bool has_many_rows(Problem p) {
  if (!p.plain) return true;
  if (is_of_experts(p)) return p.rows > 5 * p.weight.values.size(0) && p.rows > 16;
  // With few tiles, the time is one SM's pass along K. The mma GEMM's time grows with the output.
  return p.rows > 16 && p.rows * n_of(p) > int64_t{1400} * p.target.sm_count;
}

bool gemv_supports(Problem p) {
  // A block holds all of its input in shared memory, at up to four bytes a value. A token's several inputs
  // are those of its experts, which a block takes for one token only.
  constexpr int64_t kMaxValues = 26 << 10;
  return p.may_fuse && p.target.has_sm90_kernels && p.rows <= kMaxGemvTokens &&
         p.inputs_per_row <= kMaxTopK && !is_microscaled(p.weight.format()) &&
         row_bytes(p) % kStepBytes == 0 &&
         std::max(p.rows, p.inputs_per_row) * round_up(p.weight.columns(), 256) <= kMaxValues;
}

constexpr GemmKernel kRouterGemv{.name = "router_gemv",
                                 .prefers = GemmKernel::Input::kFused,
                                 .supports =
                                     [](Problem p) {
                                       return gemv_supports(p) && is_router(p) &&
                                              p.weight.format() == Format::kPlain && !p.has_side &&
                                              p.weight.columns() <= kMaxHidden;
                                     },
                                 .is_fastest = always,
                                 .launch = [](const GemmCall& call) { router_gemv(call.queue, *call.gemv); }};

constexpr GemmKernel kFusedGemv{.name = "fused_gemv",
                                .prefers = GemmKernel::Input::kFused,
                                .supports = gemv_supports,
                                // The output head has no norm or residual sum to fuse.
                                .is_fastest = [](Problem p) { return !p.logits || is_router(p); },
                                .launch =
                                    [](const GemmCall& call) {
                                      if constexpr (kBuiltForHopper) fused_gemv(call.queue, *call.gemv);
                                    }};

/// The input rows of the microscaled GEMM's best tile, or 0 if the mma GEMM is faster.
int microscaled_tile_rows(Problem p) {
  constexpr std::array kTileTimes{1.0, 1.12, 1.45, 2.15};  // Relative, for 16, 32, 64 and 128 rows.
  const int64_t mean = mean_rows(p);
  const int64_t weight_tiles = active_groups(p) * ceil_div(n_of(p), p.gated ? 128 : 256);
  // The mma GEMM dequantises the weights again for each 16 rows, but keeps every SM busy.
  const double mma = (1.02 + 0.035 * std::min<double>(mean, 16)) * ceil_div(mean, 16);
  std::pair best{mma * weight_tiles / p.target.sm_count, 0};
  const int64_t rows = active_groups(p) == 1 ? mean : mean * 5 / 4;  // Groups differ in size.
  for (int size = 1; size < std::ssize(kTileTimes); ++size) {
    const int tile_rows = 16 << size;
    const int64_t row_tiles = ceil_div(rows, tile_rows);
    const bool last_is_half_empty = row_tiles * tile_rows - rows >= tile_rows / 2;
    const double time =
        (row_tiles - 1) * kTileTimes.at(size) + kTileTimes.at(last_is_half_empty ? size - 1 : size);
    const auto waves = static_cast<double>(ceil_div(row_tiles * weight_tiles, p.target.sm_count));
    best = std::min(best, {waves * time / row_tiles, tile_rows});
  }
  return best.second;
}

constexpr GemmKernel kMicroscaled{
    .name = "sm90_microscaled",
    .prefers = GemmKernel::Input::kPlain,
    .supports =
        [](Problem p) { return p.target.has_sm90_kernels && is_microscaled(p.weight.format()) && p.plain; },
    .is_fastest = [](Problem p) { return microscaled_tile_rows(p) > 0; },
    .launch =
        [](const GemmCall& call) {
          const int tile_rows = std::max(microscaled_tile_rows(call.problem), 32);  // It is 0 if forced.
          if constexpr (kBuiltForHopper) microscaled_gemm(call.queue, call.args, tile_rows);
        }};

/// wgmma multiplies two operands of one type.
bool wgmma_supports(Problem p) {
  const Format format = p.weight.format();
  return p.target.has_sm90_kernels &&
         (format == Format::kPlain ? p.plain : format == Format::kBlockFp8 && p.quantized);
}

/// Whether wgmma beats the mma GEMM. Swap-AB's small tiles do so for fewer rows, if they fill the SMs.
bool wgmma_is_faster(Problem p) {
  if (has_many_rows(p)) return true;
  if (n_of(p) % 8 != 0) return false;
  const int64_t blocks = ceil_div(n_of(p), 128);
  if (is_of_experts(p)) {
    constexpr int kMinBlocks = 66;  // Half of an H200's SMs.
    return std::min(p.weight.values.size(0), p.rows) * blocks >= kMinBlocks &&
           n_of(p) * p.weight.columns() >= 512 << 10;
  }
  const bool may_split_k = row_bytes(p) >= int64_t{kMinSplitKSteps} * kStepBytes;
  return (p.rows > 8 && 4 * blocks >= p.target.sm_count) ||
         (p.rows > kSwapAbRows && may_split_k && 16 * blocks >= p.target.sm_count);
}

/// With more than one split, no SM gets two tiles.
int k_splits(const GemmArgs& g, int sm_count) {
  const int steps = ceil_div(g.row_bytes(), kStepBytes);
  if (g.groups != nullptr || g.gated() || steps < kMinSplitKSteps) return 1;
  return std::clamp(sm_count / (ceil_div(g.rows, kSwapAbRows) * ceil_div(g.n, 128)), 1, steps / 8);
}

constexpr GemmKernel kSwapAb{
    .name = "sm90_swap_ab",
    .prefers = GemmKernel::Input::kQuantized,
    .supports = [](Problem p) { return wgmma_supports(p) && n_of(p) % 8 == 0; },  // It stores whole vectors.
    .is_fastest =
        [](Problem p) {
          const int64_t groups = active_groups(p);
          const int64_t rows = groups == 1 ? mean_rows(p) : mean_rows(p) * 3 / 2;  // Groups differ in size.
          const int64_t tiles = groups * ceil_div(mean_rows(p), kSwapAbRows) * ceil_div(n_of(p), 128);
          return wgmma_is_faster(p) && (rows <= kSwapAbRows || tiles <= p.target.sm_count);
        },
    .launch =
        [](const GemmCall& call) {
          const int splits = k_splits(call.args, call.queue.sm_count);
          if constexpr (kBuiltForHopper) swap_ab_gemm(call.queue, call.args, splits, call.workspace.data());
        }};

/// A tile's weight rows, in units of 128. A gated tile has one unit of each matrix.
int sm90_tile_width(const GemmArgs& g, int sm_count) {
  const int row_tiles = std::max(ceil_div(g.expected_rows, 128), g.group_count);
  const auto waves = [&](int width) { return ceil_div(row_tiles * ceil_div(g.n, 128 * width), sm_count); };
  // The wider tile takes about 1.7 times as long.
  return !g.gated() && 10 * waves(1) <= 17 * waves(2) ? 1 : 2;
}

constexpr GemmKernel kSm90{.name = "sm90",
                           .prefers = GemmKernel::Input::kQuantized,
                           .supports = wgmma_supports,
                           .is_fastest = wgmma_is_faster,
                           .launch = [](const GemmCall& call) {
                             const int width = sm90_tile_width(call.args, call.queue.sm_count);
                             if constexpr (kBuiltForHopper) sm90_gemm(call.queue, call.args, width);
                           }};

GroupedGemm grouped_gemm(Problem p, Format format) {
  return p.target.grouped_gemms.at(static_cast<size_t>(format));
}

/// CUTLASS's sums are rounded to BF16, and a router's logits must keep the precision of float32.
bool cutlass_is_faster(Problem p) { return has_many_rows(p) && !(p.plain && is_router(p)); }

constexpr GemmKernel kCutlass{
    .name = "sm100_cutlass",
    .prefers = GemmKernel::Input::kQuantized,
    .supports =
        [](Problem p) {
          // It quantises BF16 rows itself for microscaled weights, but not for block FP8.
          const bool takes_plain = p.weight.format() != Format::kBlockFp8 && !p.weight.weight_only;
          return grouped_gemm(p, p.weight.format()) != nullptr && (p.quantized || (p.plain && takes_plain));
        },
    .is_fastest = cutlass_is_faster,
    .launch =
        [](const GemmCall& call) {
          cutlass_gemm(call.queue, call.args, grouped_gemm(call.problem, call.args.format), call.workspace);
        }};

constexpr GemmKernel kCutlassWeightOnly{
    .name = "sm100_cutlass_weight_only",
    .prefers = GemmKernel::Input::kPlain,
    .supports =
        [](Problem p) {
          return grouped_gemm(p, Format::kPlain) != nullptr && is_microscaled(p.weight.format()) &&
                 p.weight.weight_only && p.plain;
        },
    // The mma GEMM reads a 4-bit weight once for each 16 rows, and dequantising it moves nine times its
    // bytes. This crossover is an estimate, not a measurement.
    .is_fastest = [](Problem p) { return cutlass_is_faster(p) && p.rows > 64 * p.groups; },
    .launch =
        [](const GemmCall& call) {
          const GroupedGemm bf16 = grouped_gemm(call.problem, Format::kPlain);
          cutlass_weight_only_gemm(call.queue, call.args, bf16, call.workspace);
        }};

void launch_mma(const GemmCall& call) {
  const GemmArgs& g = call.args;
  const int64_t group_rows = mean_rows(call.problem);
  const int64_t weight_rows = active_groups(call.problem) * g.n * (g.gated() ? 2 : 1);
  const auto strips = [&](int tiles) {
    return ceil_div(weight_rows, 16 * tiles) * ceil_div(group_rows, 8 * tiles);
  };
  const int tiles = group_rows > 8 && strips(1) > 2 * call.queue.sm_count ? 2 : 1;

  // Split K as finely as keeps every warp resident at once: a second, part-filled wave costs up to half.
  // Where many waves run anyway, a warp takes enough steps to pay for its set-up.
  constexpr int kAmpleSteps = 4;
  const int steps = ceil_div(g.row_bytes(), kStepBytes);
  const int warps_per_sm = mma_warps_per_sm(tiles);
  const auto resident = static_cast<int>(warps_per_sm / ceil_div(strips(tiles), call.queue.sm_count));
  const int wanted = resident >= 3 ? std::min(resident, mma_warps_per_block(tiles))
                                   : std::min(ceil_div(steps, kAmpleSteps), warps_per_sm / 3);
  const int k_warps = ceil_div(steps, ceil_div(steps, wanted));
  mma_gemm(call.queue, g, {.tiles = tiles, .k_warps = k_warps, .n_warps = k_warps <= 2 ? 2 : 1});
}

constexpr GemmKernel kMma{.name = "mma",
                          .prefers = GemmKernel::Input::kPlain,
                          .supports = [](Problem p) { return p.plain; },
                          .is_fastest = always,
                          .launch = launch_mma};

constexpr std::array kKernels{kRouterGemv, kFusedGemv, kMicroscaled,       kSwapAb,
                              kSm90,       kCutlass,   kCutlassWeightOnly, kMma};

}  // namespace

std::span<const GemmKernel> gemm_kernels() { return kKernels; }

const GemmKernel& select_gemm_kernel(const GemmProblem& problem, std::string_view forced) {
  const GemmKernel* best = nullptr;
  bool is_fastest = false;
  for (const GemmKernel& kernel : kKernels) {
    if (!kernel.supports(problem)) continue;
    if (kernel.name == forced) return kernel;
    if (is_fastest) continue;
    best = &kernel;
    is_fastest = kernel.is_fastest(problem);
  }
  require(best != nullptr, "no GEMM kernel here takes this input for ", problem.weight.format(), " weights ",
          problem.weight.values.shape());
  return *best;
}

}  // namespace shunter::cuda
