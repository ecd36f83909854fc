#pragma once

#include "ops/cuda/launch/kernels.h"
#include "ops/sparse_attention.h"

namespace shunter::cuda {

int64_t sparse_attention_scratch_bytes(int sm_count);
/// Needs Hopper.
void sparse_attention(const Queue& queue, const SparseAttention& op, void* scratch);
void sparse_attention_portable(const Queue& queue, const SparseAttention& op, void* scratch);

}  // namespace shunter::cuda
