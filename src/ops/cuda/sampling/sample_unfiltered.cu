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

  // Tokens past the end repeat the last, and then count for nothing.
  float logits[kTokensEach];
  const float* row_logits = a.logits_of(index);
  const bool is_whole = (blockIdx.x + 1) * kPartialTokens <= a.vocabulary;
  float fault = 0;
#pragma unroll
  for (int i = 0; i < kTokensEach; ++i) {
    logits[i] = is_whole ? __ldcg(row_logits + first + i * kThreads)
                         : __ldcg(row_logits + min(first + i * kThreads, a.vocabulary - 1));
  }
  float peak = -INFINITY;
#pragma unroll
  for (float& logit : logits) {
    fault += nan_unless_finite(logit);
    logit = fmaxf(logit, -INFINITY);
    peak = fmaxf(peak, logit);
  }
  // With one peak for the warp, its lanes merge by plain sums and maxima.
  peak = from_sort_key(__reduce_max_sync(kAllLanes, sort_key(peak)));
  float total = fault;
  float lead = -INFINITY;
  int best = 0;
  const auto visit = [&](int i) {
    const bool is_peak = logits[i] == peak;
    const float below = is_peak ? 0 : logits[i] - peak;
    const float own = is_peak ? noise[i] : noise[i] + below * inv_temp;
    total += fast_exp2(kLog2E * below);
    best = own > lead ? i : best;
    lead = fmaxf(lead, own);
  };
  if (is_whole) {
#pragma unroll
    for (int i = 0; i < kTokensEach; ++i) visit(i);
  } else {
#pragma unroll
    for (int i = 0; i < kTokensEach; ++i) {
      if (first + i * kThreads < a.vocabulary) visit(i);
    }
  }
  const uint32_t best_key = __reduce_max_sync(kAllLanes, sort_key(lead));
  const int winner = lead > -INFINITY && sort_key(lead) == best_key ? first + best * kThreads : INT_MAX;
  PartialSample partial{peak, lanes_sum(total), from_sort_key(best_key),
                        __reduce_min_sync(kAllLanes, winner)};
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
