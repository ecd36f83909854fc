#pragma once

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch/launch.cuh"

// What the two ways of sampling share.
namespace shunter::cuda {

/// A score and a token in one integer: the larger has the better score, or else the lower token.
using Ranked = unsigned long long;
__device__ inline Ranked rank_of(float score, int token) {
  return Ranked{sort_key(score)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ inline float score_of(Ranked ranked) { return from_sort_key(static_cast<uint32_t>(ranked >> 32)); }
__device__ inline int token_of(Ranked ranked) { return static_cast<int>(~static_cast<uint32_t>(ranked)); }

/// How far a score is below the peak, times `coldness`. It is never NaN, though any of them may be infinite.
__device__ inline float gap_below(float peak, float score, float coldness = 1) {
  return score == peak ? 0 : (peak - score) * coldness;
}

/// `gumbel_noise` from the special-function unit, whose logarithm is poor near 1. There a series takes over.
__device__ inline float quick_gumbel_noise(uint64_t key, int token) {
  const auto series = [](float x) { return x * (1 + x * (1.0F / 2 + x * (1.0F / 3 + x / 4))); };
  const float uniform = noise_uniform(key, token);
  return -__logf(uniform < 1.0F / 16 ? series(uniform) : -__logf(1 - uniform));
}

/// A draw from some of a row's tokens, which merges with those from the others.
struct __align__(16) Tally {
  float peak = -INFINITY;
  float total = 0;         // Of exp(logit - peak). NaN if a logit is not finite.
  float lead = -INFINITY;  // The winner's noise, less its gap below the peak.
  int winner = INT_MAX;

  __device__ void merge(const Tally& other, float coldness) {
    const float top = fmaxf(peak, other.peak);
    total = total * __expf(-gap_below(top, peak)) + other.total * __expf(-gap_below(top, other.peak));
    const float mine = lead - gap_below(top, peak, coldness);
    const float theirs = other.lead - gap_below(top, other.peak, coldness);
    if (theirs > mine || (theirs == mine && other.winner < winner)) winner = other.winner;
    lead = fmaxf(mine, theirs);
    peak = top;
  }

  /// Lane 0 gets that of the first `kLanes`.
  template <int kLanes = kWarp>
  __device__ void merge_lanes(float coldness) {
#pragma unroll
    for (int apart = kLanes / 2; apart > 0; apart /= 2) {
      const auto beside = [&](auto value) { return __shfl_xor_sync(kAllLanes, value, apart); };
      merge({beside(peak), beside(total), beside(lead), beside(winner)}, coldness);
    }
  }
};

inline constexpr int kTallyTokens = 2048;
inline constexpr int kMostTalliedRows = 1024;

/// A `Sample`, as kernels take it.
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
  Tally* tallies;  // [rows, tallies_each()]
  float* scores;   // [blocks, vocabulary], for lone blocks.

  __host__ __device__ int tallies_each() const { return ceil_div(vocabulary, kTallyTokens); }
  __device__ const float* logits_of(int index) const { return logits + int64_t{index} * vocabulary; }
  __device__ int position_of(int index) const {
    return spans[scored.span_of(index)].length - scored.tokens_after(index) + ahead;
  }

  /// Whether nothing but a temperature stands between the row's logits and its draw.
  __device__ bool is_tallied(int index, const SamplingRow& row) const {
    const bool is_filtered = row.temperature > 0 && (row.top_k > 0 || row.top_p < 1 || row.min_p > 0);
    return index < kMostTalliedRows && row.wanted != 0 && !given && !is_filtered && row.top_logprobs == 0 &&
           row.bias_count == 0 && !has_penalties(row) && row.mask_count == 0;
  }
};

/// Fills the tallies of the rows that are tallied.
void tally_rows(const Queue& queue, const Sampling& sampling);

}  // namespace shunter::cuda
