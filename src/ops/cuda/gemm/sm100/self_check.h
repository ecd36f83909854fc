#pragma once

#include "ops/cuda/gemm/sm100/cutlass_gemm.h"

namespace shunter::cuda {

/// Whether `multiply` gives what `reference_grouped_gemm` does for a few groups of random rows. Throws if the
/// GPU fails or takes too long.
bool passes_self_check(GroupedGemm multiply, Format format, Device& device, Stream& stream,
                       const Queue& queue, const Tensor& workspace);

}  // namespace shunter::cuda
