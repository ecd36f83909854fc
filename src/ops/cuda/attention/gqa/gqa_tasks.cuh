#pragma once

#include "ops/cuda/attention/split_kv.cuh"
#include "ops/gqa.h"

// What GQA's decode kernel shares with the one that combines its results. A task is up to 16 rows of (token,
// query head) of one KV head.
namespace shunter::cuda::gqa_tasks {

inline constexpr int kTaskRows = 16;
static_assert(kMaxHeadsPerKvHead <= kTaskRows);

/// A split-KV partial: softmax-weighted sums over some of the keys, not yet divided by the total weight.
template <int kHeadDim>
struct Partial {
  float4 sums[kTaskRows][kHeadDim / 4];
  float2 peak_and_total[kTaskRows];
};

struct Arguments : AttentionInputs {
  int width;  // The tokens in a span.
  int blocks;
  void* partials;  // [blocks][2]: for the ranges that the start and the end of a block's share split.
  volatile int* abort_flag;
  // If a head has one scale, these can take the result in FP8, in place of `attention.out`.
  Fp8* codes = nullptr;
  float* scales = nullptr;

  __device__ int group() const { return attention.heads / attention.kv_heads; }
  __device__ int tasks_of_kv_head() const { return attention.span_tasks / attention.kv_heads; }
  template <int kHeadDim>
  __device__ Partial<kHeadDim>& partial(int block, bool starts_there) const {
    return static_cast<Partial<kHeadDim>*>(partials)[2 * block + starts_there];
  }
};

/// Turns a head's softmax-weighted sums into FP8 results.
struct Fp8Head {
  float scale;
  float factor;

  /// `peak` is the largest magnitude among the sums, and `total` their weight.
  __device__ Fp8Head(float peak, float total) {
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
    scale = fp8_scale_for(peak * inverse);
    factor = inverse / scale;
  }
  __device__ uint16_t quantize(float2 sums) const { return pack_fp8(sums.x * factor, sums.y * factor); }
};

/// Launches the kernel that reduces the partials.
void combine(const Queue& queue, const Arguments& a, int head_dim);

}  // namespace shunter::cuda::gqa_tasks
