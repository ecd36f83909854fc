#pragma once

#include "ops/cuda/gemm/sm100/cutlass_gemm.h"

namespace shunter::cuda {

/// Multiplies BF16 rows by microscaled weights without quantising the rows. It dequantises the weights into
/// the workspace, a part at a time, so `multiply` must be the grouped GEMM for BF16.
void cutlass_weight_only_gemm(const Queue& queue, const GemmArgs& gemm, GroupedGemm multiply,
                              const Tensor& workspace);

}  // namespace shunter::cuda
