#pragma once

#include "ops/cuda/gemm/kernels.h"

// The launchers of Hopper's GEMMs for BF16 and block FP8 weights.
namespace shunter::cuda {

inline constexpr int kSwapAbRows = 32;
/// The workspace must start as zeros.
int64_t swap_ab_workspace_bytes(int sm_count);
/// Tiles are 128 weight rows by `kSwapAbRows` input rows, and the input has the type of the weights.
void swap_ab_gemm(const Queue& queue, const GemmArgs& gemm, int max_k_splits, void* workspace);
/// Tiles are 128 input rows by `width` (1 or 2) times 128 weight rows, and the input has the weights' type.
void sm90_gemm(const Queue& queue, const GemmArgs& gemm, int width);

}  // namespace shunter::cuda
