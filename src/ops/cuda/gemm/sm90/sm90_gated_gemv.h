#pragma once

#include "ops/cuda/gemm/kernels.h"
#include "ops/routing.h"

namespace shunter::cuda {

/// out = silu(gate(input)) * up(input), for a few tokens and BF16 or block FP8 weights. Its blocks are small,
/// so that those of the fused MoE's first launch can run beside them.
void gated_gemv(const Queue& queue, const GemvInput& input, const GatedWeights& weights, const Tensor& out);

}  // namespace shunter::cuda
