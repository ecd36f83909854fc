#pragma once

#include "device/device.h"
#include "ops/cuda/gemm/sm100/cutlass_gemm.h"

namespace shunter::cuda {

/// Whether `multiply` matches `reference_grouped_gemm` on random groups, and with split-K. Throws if the GPU
/// fails or hangs.
bool passes_self_check(GroupedGemm multiply, Format format, Device& device, Stream& stream,
                       const Queue& queue, const Tensor& workspace);

}  // namespace shunter::cuda
