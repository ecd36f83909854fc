#pragma once

#include "ops/cuda/gemm/kernels.h"

// The launchers of Hopper's GEMMs for BF16 and block FP8 weights.
namespace shunter::cuda {

/// The workspace of both GEMMs, which must start as zeros. It begins with `sm90_gemm`'s tile counter.
int64_t swap_ab_workspace_bytes(int sm_count);
inline constexpr int kTileCounterBytes = 128;

inline constexpr int kSwapAbRows = 32;
/// Tiles are 128 weight rows by `kSwapAbRows` input rows, and the input has the type of the weights.
void swap_ab_gemm(const Queue& queue, const GemmArgs& gemm, int max_k_splits, void* workspace);

/// A slab is the input rows that one warpgroup multiplies.
inline constexpr int kSlabRows = 64;
inline constexpr int kMaxSlabs = 3;
/// Tiles are up to `slabs` slabs by 128 output columns, and the input has the type of the weights.
void sm90_gemm(const Queue& queue, const GemmArgs& g, int slabs, void* workspace);

}  // namespace shunter::cuda
