// When the fused GEMVs run.

#include "device/cuda/built_for.h"
#include "ops/cuda/gemm/selector/table_entries.h"

namespace shunter::cuda {
namespace {

bool gemv_supports(const GemmProblem& p) {
  // A block holds all of its input in shared memory, at up to four bytes a value. A token's several inputs
  // are those of its experts, which a block takes for one token only.
  constexpr int64_t kMaxValues = 26 << 10;
  return p.may_fuse && p.target.has_sm90_kernels && p.rows <= kMaxGemvTokens &&
         p.inputs_per_row <= kMaxTopK && row_bytes(p) % kStepBytes == 0 &&
         std::max(p.rows, p.inputs_per_row) * round_up(p.weight.columns(), 256) <= kMaxValues;
}

}  // namespace

const GemmKernel kRouterGemv{.name = "router_gemv",
                             .prefers = GemmKernel::Input::kFused,
                             .supports =
                                 [](const GemmProblem& p) {
                                   return gemv_supports(p) && is_router(p) &&
                                          p.weight.format() == Format::kPlain && !p.has_side &&
                                          p.weight.columns() <= kMaxHidden;
                                 },
                             .is_fastest = always,
                             .launch = [](const GemmCall& call) { router_gemv(call.queue, *call.gemv); }};

const GemmKernel kFusedGemv{.name = "fused_gemv",
                            .prefers = GemmKernel::Input::kFused,
                            .supports = gemv_supports,
                            // The output head has no norm or residual sum to fuse.
                            .is_fastest = [](const GemmProblem& p) { return !p.logits || is_router(p); },
                            .launch =
                                [](const GemmCall& call) {
                                  if constexpr (kBuiltForHopper) fused_gemv(call.queue, *call.gemv);
                                }};

}  // namespace shunter::cuda
