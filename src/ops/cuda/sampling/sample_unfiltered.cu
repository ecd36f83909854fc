// A row without filters needs only one pass over its logits, which any number of SMs can share.

#include <algorithm>

#include "ops/cuda/sampling/sample.cuh"

namespace shunter::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTokensEach = kTallyTokens / kThreads;

// Blocks: x over the vocabulary, y over rows.
__global__ void __launch_bounds__(kThreads) tally_kernel(Sampling a) {
  __shared__ Tally of_warps[kWarps];
  const int index = blockIdx.y;
  const SamplingRow row = a.settings[a.scored.span_of(index)];
  if (!a.is_tallied(index, row)) return pdl_wait();

  const int first = blockIdx.x * kTallyTokens + threadIdx.x;
  const uint64_t key = noise_key(row.seed, a.position_of(index));
  const float coldness = row.temperature > 0 ? 1 / row.temperature : INFINITY;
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
  Tally tally;
  for (float logit : logits) tally.peak = fmaxf(tally.peak, logit);
#pragma unroll
  for (int i = 0; i < kTokensEach; ++i) {
    const int token = first + i * kThreads;
    const float logit = fmaxf(logits[i], -INFINITY);
    const float lead = noise[i] - gap_below(tally.peak, logit, coldness);
    tally.total += token < a.vocabulary ? __expf(-gap_below(tally.peak, logit)) : 0;
    tally.total += nan_unless_finite(logits[i]);
    if (token < a.vocabulary && lead > tally.lead) {
      tally.lead = lead;
      tally.winner = token;
    }
  }
  tally.merge_lanes(coldness);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = tally;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  tally = of_warps[threadIdx.x % kWarps];
  tally.merge_lanes<kWarps>(coldness);
  if (threadIdx.x == 0) a.tallies[index * a.tallies_each() + blockIdx.x] = tally;
}

}  // namespace

void tally_rows(const Queue& queue, const Sampling& sampling) {
  launch(queue, tally_kernel,
         {.blocks = dim3(sampling.tallies_each(), std::min(sampling.rows, kMostTalliedRows)),
          .threads = kThreads,
          .leaves_room = true},
         sampling);
}

}  // namespace shunter::cuda
