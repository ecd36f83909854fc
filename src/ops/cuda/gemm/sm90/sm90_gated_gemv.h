#pragma once

#include "ops/cuda/gemm/kernels.h"
#include "ops/routing.h"

namespace shunter::cuda {

/// out = silu(gate(input)) * up(input), for a few tokens and BF16 or block FP8 weights. A block tries to keep
/// within `block_bytes` of shared memory, so that one of the fused MoE's first launch can run beside it.
void gated_gemv(const Queue& queue, const GemvInput& input, const GatedWeights& weights, const Tensor& out,
                int block_bytes);

}  // namespace shunter::cuda
