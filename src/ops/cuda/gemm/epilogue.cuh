#pragma once

#include "device/cuda/numbers.cuh"
#include "ops/cuda/gemm/kernels.h"

namespace shunter::cuda {

/// For a read before `pdl_wait`, when L1 may still hold an earlier layer's groups.
__device__ inline ExpertGroup fresh_group(const GemmArgs& g, int index) {
  if (g.groups == nullptr) return g.group(index);
  const ExpertGroup& group = g.groups[index];
  return {__ldcg(&group.expert), __ldcg(&group.first_row), __ldcg(&group.row_count)};
}

/// Stores one result of a projection whose output is F32 or BF16.
__device__ inline void store_element(const GemmArgs& g, int64_t index, float value) {
  if (g.out_type == DType::kF32) {
    static_cast<float*>(g.out)[index] = value;
  } else {
    static_cast<Bf16*>(g.out)[index] = __float2bfloat16(value);
  }
}

}  // namespace shunter::cuda
