#pragma once

#include "ops/cuda/attention/cudnn/sdpa_calls.h"
#include "ops/cuda/attention/cudnn/sdpa_plan.h"
#include "ops/cuda/launch/kernels.h"
#include "ops/gqa.h"
#include "ops/mla.h"

// The kernels before and after a call of cuDNN. They copy its inputs to a plan's buffers, whatever their
// layout and the cache's type, and its result from there.
namespace shunter::cuda::cudnn {

/// A call, for as many heads as a plan has.
struct StagedCall {
  SdpaShape shape;
  SdpaBuffers buffers;
  SdpaCall call;
  int first_row;  // Its first token's row of the activations.
  int first_kv_head;
};

/// Both also write the call's lengths, and copy the queries only if the call `opens`.
void stage_gqa(const Queue& queue, const StagedCall& staged, const Gqa& op, const Span& span);
/// `chunk_row` is the chunk's row of the call's first key.
void stage_mla(const Queue& queue, const StagedCall& staged, const ExpandedMla& op, int chunk_row);

/// Results over some of the keys, starting at the call's first token and head.
struct PartialResults {
  float* values;    // [tokens, heads, value_dim]
  float* log_sums;  // [tokens, heads, 2], of which it uses the first. They are in base e.
  int heads;
};

/// Merges cuDNN's result with `partials`, and leaves it there or, after the last call, in `out`, which is
/// BF16 or FP8 [T, all heads * value_dim].
void merge_result(const Queue& queue, const StagedCall& staged, const PartialResults& partials,
                  const Matrix& out);

}  // namespace shunter::cuda::cudnn
