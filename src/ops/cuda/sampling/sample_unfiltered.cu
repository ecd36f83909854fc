// A row without filters needs only one pass over its logits, which any number of SMs can share.

#include <algorithm>

#include "ops/cuda/sampling/sample.cuh"

namespace shunter::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTokensEach = kPartialTokens / kThreads;

// Blocks: x over the vocabulary, y over rows.
__global__ void __launch_bounds__(kThreads) sample_unfiltered_kernel(Sampling a) {
  __shared__ PartialSample of_warps[kWarps];
  const int index = blockIdx.y;
  const SamplingRow row = a.settings[a.scored.span_of(index)];
  if (!a.is_unfiltered(index, row)) return pdl_wait();

  const int first = blockIdx.x * kPartialTokens + threadIdx.x;
  const uint64_t key = noise_key(row.seed, a.position_of(index));
  const float inv_temp = row.temperature > 0 ? 1 / row.temperature : INFINITY;
  float noise[kTokensEach] = {};
  if (row.temperature > 0) {
#pragma unroll
    for (int i = 0; i < kTokensEach; ++i) noise[i] = quick_gumbel_noise(key, first + i * kThreads);
  }
  pdl_wait();

  float logits[kTokensEach];
#pragma unroll
  for (int i = 0; i < kTokensEach; ++i)
    logits[i] = __ldcg(a.logits_of(index) + min(first + i * kThreads, a.vocabulary - 1));
  PartialSample partial;
  for (float logit : logits) partial.peak = fmaxf(partial.peak, logit);
#pragma unroll
  for (int i = 0; i < kTokensEach; ++i) {
    const int token = first + i * kThreads;
    const float logit = fmaxf(logits[i], -INFINITY);
    const float lead = noise[i] - gap_below(partial.peak, logit, inv_temp);
    partial.total += token < a.vocabulary ? __expf(-gap_below(partial.peak, logit)) : 0;
    partial.total += nan_unless_finite(logits[i]);
    if (token < a.vocabulary && lead > partial.lead) {
      partial.lead = lead;
      partial.winner = token;
    }
  }
  partial.merge_lanes(inv_temp);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = partial;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  partial = of_warps[threadIdx.x % kWarps];
  partial.merge_lanes<kWarps>(inv_temp);
  if (threadIdx.x == 0) a.partials[index * a.partials_each() + blockIdx.x] = partial;
}

}  // namespace

void sample_unfiltered(const Queue& queue, const Sampling& sampling) {
  launch(queue, sample_unfiltered_kernel,
         {.blocks = dim3(sampling.partials_each(), std::min(sampling.rows, kMaxUnfilteredRows)),
          .threads = kThreads,
          .max_carveout = true},
         sampling);
}

}  // namespace shunter::cuda
