#pragma once

#include "ops/cuda/gemm/sm100/cutlass_gemm.h"

namespace shunter::cuda {

/// A staged projection of BF16 rows by microscaled weights that does not round the rows. It dequantises the
/// weights into the workspace, a part at a time, and `multiply` is the one for BF16.
void cutlass_weight_only_gemm(const Queue& queue, const GemmArgs& gemm, GroupedGemm multiply,
                              const Tensor& workspace);

}  // namespace shunter::cuda
