#pragma once

#include "ops/mla.h"

namespace shunter::cuda {

// Hopper's expanded kernel takes GLM-5's heads beside DeepSeek's, which have kMlaExpandedDim of both.
inline constexpr int kGlmNopeDim = 192;
inline constexpr int kGlmValueDim = 256;

bool has_expanded_kernel(int64_t nope_dim, int64_t value_dim);

/// Compares estimates of the two forms' times. Only Hopper's kernel takes masks, or GLM-5's heads.
bool expanding_is_faster(const MlaQuery& query, int sm_count, bool has_sm90_kernels);

}  // namespace shunter::cuda
