#pragma once

#include "ops/cuda/staged.h"

namespace shunter::cuda {

/// A staged projection of BF16 rows by microscaled weights that does not round the rows. It dequantises the
/// weights into the workspace, a part at a time, and `multiply` is the one for BF16.
void project_staged_weight_only(const Queue& queue, const Gemm& gemm, Multiplier multiply,
                                const Tensor& workspace);

}  // namespace shunter::cuda
