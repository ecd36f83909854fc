// When Blackwell's GEMMs run.

#include "ops/cuda/gemm/selector/table_entries.h"
#include "ops/cuda/gemm/sm100/cutlass_weight_only.h"

namespace shunter::cuda {
namespace {

GroupedGemm grouped_gemm(const GemmProblem& p, Format format) {
  if (format == Format::kInt4) return nullptr;  // No tensor core takes it.
  return p.target.grouped_gemms.at(static_cast<size_t>(format));
}

/// CUTLASS's sums are rounded to BF16, and a router's logits must keep the precision of float32.
bool cutlass_is_faster(const GemmProblem& p) { return has_many_rows(p) && !(p.plain && is_router(p)); }

void launch_cutlass(const GemmCall& call, GroupedGemm multiply, int tile_rows) {
  cutlass_gemm(call.queue, call.args, multiply, call.workspace,
               cutlass_k_splits(call.args, tile_rows, call.queue.sm_count));
}

}  // namespace

// Block FP8's scales are applied outside the tensor cores, to every sum of a tile in each step along K, so
// rows of padding cost as much as real ones. The other formats wait for their weights, whatever the tile.
const GemmKernel kCutlassSwapAb{
    .name = "sm100_cutlass_swap_ab",
    .prefers = GemmKernel::Input::kQuantized,
    .supports =
        [](const GemmProblem& p) {
          return p.target.swap_ab_gemm != nullptr && p.weight.format() == Format::kBlockFp8 && p.quantized;
        },
    .is_fastest =
        [](const GemmProblem& p) { return cutlass_is_faster(p) && mean_rows(p) <= kCutlassSwapAbRows; },
    .launch =
        [](const GemmCall& call) {
          launch_cutlass(call, call.problem.target.swap_ab_gemm, kCutlassSwapAbRows);
        }};

const GemmKernel kCutlass{
    .name = "sm100_cutlass",
    .prefers = GemmKernel::Input::kQuantized,
    .supports =
        [](const GemmProblem& p) {
          // It quantises BF16 rows itself for microscaled weights, but not for block FP8.
          const bool takes_plain = p.weight.format() != Format::kBlockFp8 && !p.weight.weight_only;
          return grouped_gemm(p, p.weight.format()) != nullptr && (p.quantized || (p.plain && takes_plain));
        },
    .is_fastest = cutlass_is_faster,
    .launch =
        [](const GemmCall& call) {
          launch_cutlass(call, grouped_gemm(call.problem, call.args.format), kCutlassTileRows);
        }};

const GemmKernel kCutlassWeightOnly{
    .name = "sm100_cutlass_weight_only",
    .prefers = GemmKernel::Input::kPlain,
    .supports =
        [](const GemmProblem& p) {
          return grouped_gemm(p, Format::kPlain) != nullptr && is_microscaled(p.weight.format()) &&
                 p.weight.weight_only && p.plain;
        },
    // The mma GEMM reads a 4-bit weight once for each 16 rows, and dequantising it moves nine times its
    // bytes. This crossover is an estimate, not a measurement.
    .is_fastest = [](const GemmProblem& p) { return cutlass_is_faster(p) && p.rows > 64 * p.groups; },
    .launch =
        [](const GemmCall& call) {
          const GroupedGemm bf16 = grouped_gemm(call.problem, Format::kPlain);
          cutlass_weight_only_gemm(call.queue, call.args, bf16, call.workspace);
        }};

}  // namespace shunter::cuda
