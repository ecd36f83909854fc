#pragma once

#include "ops/cuda/attention/attention.cuh"

namespace shunter::cuda::flash {

/// An online softmax, laid out as `OnlineSoftmax`, whose reference is not the rows' peak but well above it.
/// Later scores seldom pass it, and until one does, no maximum is taken and no sum is rescaled.
struct LazySoftmax {
  static constexpr float kHeadroom = 8;  // In base 2. Floats and BF16 lose no precision to it.

  float reference[2];  // These include the softmax scale.
  float lane_total[2];
  float correction[2];

  /// Turns a task's first scores into probabilities.
  template <int kCount>
  __device__ void start(float (&scores)[kCount], float log2_scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      reference[row] = fmaxf(peak_of(scores, row) * log2_scale + kHeadroom, OnlineSoftmax::kNothingSeen);
      lane_total[row] = 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = scores[i] * log2_scale - reference[i / 2 % 2];
    exponentiate(scores);
  }

  /// Comes before `update` if a mask may hide all of a row's first scores. It gives such a row a reference.
  template <int kCount>
  __device__ void start_late(const float (&scores)[kCount], float log2_scale) {
    constexpr float kNothingSeen = OnlineSoftmax::kNothingSeen;
    if (!__any_sync(kAllLanes, fminf(reference[0], reference[1]) == kNothingSeen)) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float first = fmaxf(peak_of(scores, row) * log2_scale + kHeadroom, kNothingSeen);
      if (reference[row] == kNothingSeen) reference[row] = first;
    }
  }

  /// Turns further scores into probabilities. If it returns true, earlier sums must go through `rescale`.
  template <int kCount>
  __device__ bool update(float (&scores)[kCount], float log2_scale) {
    int signs = -1;  // It stays negative if every score is below its reference.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = scores[i] * log2_scale - reference[i / 2 % 2];
      signs &= __float_as_int(scores[i]);
    }
    const bool raises = __any_sync(kAllLanes, signs >= 0);
    if (raises) [[unlikely]] {
      float rise[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float peak = peak_of(scores, row);
        rise[row] = peak >= 0 ? peak + kHeadroom : 0;
        reference[row] += rise[row];
        correction[row] = fast_exp2(-rise[row]);
        lane_total[row] *= correction[row];
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= rise[i / 2 % 2];
    }
    exponentiate(scores);
    return raises;
  }

  template <int kCount>
  __device__ void rescale(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= correction[i / 2 % 2];
  }

  __device__ float total(int row) const { return lanes_sum<4>(lane_total[row]); }

 private:
  template <int kCount>
  __device__ static float peak_of(const float (&scores)[kCount], int row) {
    float peak = -INFINITY;
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      peak = fmaxf(peak, fmaxf(scores[i + 2 * row], scores[i + 2 * row + 1]));
    return lanes_max<4>(peak);
  }

  template <int kCount>
  __device__ void exponentiate(float (&scores)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) lane_total[i / 2 % 2] += scores[i] = fast_exp2(scores[i]);
  }
};

}  // namespace shunter::cuda::flash
