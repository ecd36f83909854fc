#pragma once

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/sample.h"

namespace shunter::cuda {

/// A score and a token in one integer: the larger has the better score, or else the lower token.
using Ranked = unsigned long long;
__device__ inline Ranked rank_of(float score, int token) {
  return Ranked{sort_key(score)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ inline float score_of(Ranked ranked) { return from_sort_key(static_cast<uint32_t>(ranked >> 32)); }
__device__ inline int token_of(Ranked ranked) { return static_cast<int>(~static_cast<uint32_t>(ranked)); }

/// How far a score is below the peak, times `inv_temp`. It is never NaN, though any input may be infinite.
__device__ inline float gap_below(float peak, float score, float inv_temp = 1) {
  return score == peak ? 0 : (peak - score) * inv_temp;
}

/// `__logf` without its care for subnormal numbers, and in base 2.
__device__ inline float fast_log2(float x) {
  float logarithm;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(x));
  return logarithm;
}

/// `gumbel_noise` from the special-function unit, whose logarithm is poor near 1. There a series takes over.
__device__ inline float quick_gumbel_noise(uint64_t key, int token) {
  constexpr float kLn2 = 1 / kLog2E;
  const auto series = [](float x) { return x * (1 + x * (1.0F / 2 + x * (1.0F / 3 + x / 4))); };
  const float uniform = noise_uniform(key, token);
  const float far_from_one = -kLn2 * fast_log2(1 - uniform);
  return -kLn2 * fast_log2(uniform < 1.0F / 16 ? series(uniform) : far_from_one);
}

/// A Gumbel-max draw from some of a row's tokens, which merges with those from the others.
struct __align__(16) PartialSample {
  float peak = -INFINITY;
  float total = 0;         // The sum of exp(logit - peak). NaN if a logit is not finite.
  float lead = -INFINITY;  // The winner's noise, less its gap below the peak.
  int winner = INT_MAX;

  __device__ void merge(const PartialSample& other, float inv_temp) {
    const float top = fmaxf(peak, other.peak);
    total = total * __expf(-gap_below(top, peak)) + other.total * __expf(-gap_below(top, other.peak));
    const float mine = lead - gap_below(top, peak, inv_temp);
    const float theirs = other.lead - gap_below(top, other.peak, inv_temp);
    if (theirs > mine || (theirs == mine && other.winner < winner)) winner = other.winner;
    lead = fmaxf(mine, theirs);
    peak = top;
  }

  /// Merges those of the first `kLanes` lanes into lane 0's.
  template <int kLanes = kWarp>
  __device__ void merge_lanes(float inv_temp) {
#pragma unroll
    for (int apart = kLanes / 2; apart > 0; apart /= 2) {
      const auto beside = [&](auto value) { return __shfl_xor_sync(kAllLanes, value, apart); };
      merge({beside(peak), beside(total), beside(lead), beside(winner)}, inv_temp);
    }
  }
};

inline constexpr int kPartialTokens = 2048;
inline constexpr int kMaxUnfilteredRows = 1024;

struct Sampling {
  const float* logits;
  int vocabulary;
  const Span* spans;
  const SamplingRow* settings;
  const LogitBias* biases;
  int64_t bias_stride;
  int* history;
  int64_t history_stride;
  Sampled* out;
  int rows;
  ScoredRows scored;
  int ahead;
  bool stores;
  const uint32_t* masks;
  int64_t masks_each;
  int64_t mask_words;
  bool given;
  const Bf16* hidden;
  int64_t hidden_stride;
  PartialSample* partials;  // [rows, partials_each()]
  float* scores;            // [blocks, vocabulary], for the kernel without clusters.

  __host__ __device__ int partials_each() const { return ceil_div(vocabulary, kPartialTokens); }
  __device__ const float* logits_of(int index) const { return logits + int64_t{index} * vocabulary; }
  __device__ int position_of(int index) const {
    return spans[scored.span_of(index)].length - scored.tokens_after(index) + ahead;
  }

  /// Whether nothing but a temperature stands between the row's logits and its draw. It is called before
  /// the PDL wait, when `mask_count` may be out of date, but only in a row with a `mask_ticket`.
  __device__ bool is_unfiltered(int index, const SamplingRow& row) const {
    const bool is_filtered = row.temperature > 0 && (row.top_k > 0 || row.top_p < 1 || row.min_p > 0);
    return index < kMaxUnfilteredRows && row.wanted != 0 && !given && !is_filtered && row.top_logprobs == 0 &&
           row.bias_count == 0 && !has_penalties(row) && row.mask_ticket == 0 && row.mask_count == 0;
  }
};

/// Fills `partials` for the rows that are unfiltered.
void sample_unfiltered(const Queue& queue, const Sampling& sampling);

}  // namespace shunter::cuda
