// When Hopper's GEMMs for BF16 and block FP8 weights run, and with which tiles.

#include "device/cuda/built_for.h"
#include "ops/cuda/gemm/selector/table_entries.h"
#include "ops/cuda/gemm/sm90/sm90_gemm.h"

namespace shunter::cuda {
namespace {

/// With a shorter K, reducing split-K's partial sums takes longer than splitting saves.
constexpr int kMinSplitKSteps = 32;

/// wgmma multiplies two operands of one type.
bool wgmma_supports(const GemmProblem& p) {
  const Format format = p.weight.format();
  return p.target.has_sm90_kernels &&
         (format == Format::kPlain ? p.plain : format == Format::kBlockFp8 && p.quantized);
}

/// Whether wgmma beats the mma GEMM. Swap-AB's small tiles do so for fewer rows, if they fill the SMs.
bool wgmma_is_faster(const GemmProblem& p) {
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

/// The height of a tile that takes the least time.
int sm90_slabs(const GemmArgs& g, int sm_count) {
  // Short groups are bound by memory, and shorter tiles have more stages.
  if (g.groups != nullptr) return g.expected_rows <= 96 * g.group_count ? 2 : kMaxSlabs;
  // A step's cycles. One or two consumers cannot keep the tensor cores busy.
  constexpr std::array<int64_t, kMaxSlabs> kCycles{500, 650, 850};
  const auto time = [&](int slabs) {
    const int row_tiles = ceil_div(g.rows, slabs * kSlabRows);
    const int tallest = ceil_div(ceil_div(g.rows, kSlabRows), row_tiles);
    return ceil_div(int64_t{row_tiles} * ceil_div(g.n, 128), sm_count) * kCycles.at(tallest - 1);
  };
  return std::min({1, 2, 3}, [&](int a, int b) { return time(a) < time(b); });
}

}  // namespace

const GemmKernel kSwapAb{
    .name = "sm90_swap_ab",
    .prefers = GemmKernel::Input::kQuantized,
    .supports =
        [](const GemmProblem& p) {
          return wgmma_supports(p) && n_of(p) % 8 == 0;
        },  // It stores whole vectors.
    .is_fastest =
        [](const GemmProblem& p) {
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

const GemmKernel kSm90{.name = "sm90",
                       .prefers = GemmKernel::Input::kQuantized,
                       .supports = wgmma_supports,
                       .is_fastest = wgmma_is_faster,
                       .launch = [](const GemmCall& call) {
                         const int slabs = sm90_slabs(call.args, call.queue.sm_count);
                         if constexpr (kBuiltForHopper)
                           sm90_gemm(call.queue, call.args, slabs, call.workspace.data());
                       }};

}  // namespace shunter::cuda
