#pragma once

#include <type_traits>

#include "device/cuda/numbers.cuh"
#include "ops/batch.h"
#include "ops/cuda/launch/launch.cuh"
#include "ops/gqa.h"
#include "ops/matrix.h"

namespace shunter::cuda {

struct Attention {
  const Span* spans;
  int span_count;
  const int* pages;
  int heads;
  int kv_heads;
  int span_tasks;  // The number of tasks in a decode span.
  int skipped_tokens;
  float log2_scale;  // Scores are in base 2, where the exponential is one instruction.
  Bf16* out;

  /// Describes the decode spans. A task is up to `task_rows` rows of (token, query head) of one KV head.
  static Attention of(const Gqa& op, int task_rows) {
    const int heads = extent(op.queries, 1) / extent(op.cache.keys, 3);
    const int kv_heads = extent(op.cache.keys, 1);
    return {.spans = op.batch.spans.data<Span>(),
            .span_count = op.batch.decode_count,
            .pages = op.batch.pages.data<int>(),
            .heads = heads,
            .kv_heads = kv_heads,
            .span_tasks = kv_heads * ceil_div(op.batch.decode_width * heads / kv_heads, task_rows),
            .skipped_tokens = op.batch.skipped_tokens,
            .log2_scale = op.scale * kLog2E,
            .out = op.out.data<Bf16>()};
  }

  Attention prefill_spans(const Batch& batch) const {
    Attention rest = *this;
    rest.spans += span_count;
    rest.span_count = batch.span_count() - span_count;
    return rest;
  }
};

/// The arguments of the kernels that read queries and the cache without TMA.
struct AttentionInputs {
  Attention attention;
  const Bf16* queries;
  int64_t query_stride;
  const void* keys;
  const void* values;

  static AttentionInputs of(const Gqa& op, int task_rows) {
    return {Attention::of(op, task_rows), op.queries.data<Bf16>(), op.queries.stride(0), op.cache.keys.data(),
            op.cache.values.data()};
  }
};

template <typename Element>
inline constexpr bool kIsFp8 = std::is_same_v<Element, Fp8>;

/// Calls body<kHeadDim, Element>(), since GQA kernels are compiled for each head size and cache type.
void with_format_of(const KvCache& cache, auto body) {
  const auto with_head_dim = [&]<int kHeadDim>() {
    if (cache.keys.dtype() == DType::kFP8) return body.template operator()<kHeadDim, Fp8>();
    body.template operator()<kHeadDim, Bf16>();
  };
  if (cache.keys.size(3) == 64) return with_head_dim.template operator()<64>();
  if (cache.keys.size(3) == 128) return with_head_dim.template operator()<128>();
  with_head_dim.template operator()<256>();
}

/// The online softmax of the two rows of scores that a lane shares with its three neighbours. Element i of an
/// array belongs to row i / 2 % 2, as the tensor cores lay accumulators out.
struct OnlineSoftmax {
  static constexpr float kNothingSeen = -1e30F;  // Finite, so that differences of peaks are never NaN.

  float peak[2] = {kNothingSeen, kNothingSeen};  // These include the softmax scale.
  float lane_total[2] = {};
  float correction[2] = {};

  /// Turns scores into probabilities relative to the new peak. Earlier sums must then go through `rescale`.
  template <int kCount>
  __device__ void update(float (&scores)[kCount], float log2_scale) {
    float best[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount; ++i) best[i / 2 % 2] = fmaxf(best[i / 2 % 2], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_peak = fmaxf(peak[row], lanes_max<4>(best[row]) * log2_scale);
      correction[row] = fast_exp2(peak[row] - new_peak);
      lane_total[row] *= correction[row];
      peak[row] = new_peak;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(scores[i] * log2_scale - peak[i / 2 % 2]);
      lane_total[i / 2 % 2] += scores[i];
    }
  }

  template <int kCount>
  __device__ void rescale(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= correction[i / 2 % 2];
  }

  __device__ float total(int row) const { return lanes_sum<4>(lane_total[row]); }
};

/// Combines split-KV partial results, for four channels of one head.
struct Combined {
  float4 sums{};
  float peak = OnlineSoftmax::kNothingSeen;
  float total = 0;

  /// `higher` is at least the peak.
  __device__ void raise_peak(float higher) {
    const float factor = fast_exp2(peak - higher);
    sums = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
    total *= factor;
    peak = higher;
  }

  __device__ void add_below_peak(float4 more, float2 peak_and_total) {
    const float factor = fast_exp2(peak_and_total.x - peak);
    sums = {sums.x + more.x * factor, sums.y + more.y * factor, sums.z + more.z * factor,
            sums.w + more.w * factor};
    total += peak_and_total.y * factor;
  }

  __device__ void add(float4 more, float2 peak_and_total) {
    raise_peak(fmaxf(peak, peak_and_total.x));
    add_below_peak(more, peak_and_total);
  }

  /// Combines the results of the lanes that are a multiple of `kLanes` apart.
  template <int kLanes>
  __device__ void combine_ways() {
    float highest = peak;
#pragma unroll
    for (int apart = kLanes; apart < kWarp; apart *= 2)
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, apart));
    raise_peak(highest);
#pragma unroll
    for (int apart = kLanes; apart < kWarp; apart *= 2) {
      const auto add = [&](float& value) { value += __shfl_xor_sync(kAllLanes, value, apart); };
      add(sums.x), add(sums.y), add(sums.z), add(sums.w), add(total);
    }
  }

  __device__ void store(Bf16* out) const {
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
    *reinterpret_cast<uint2*>(out) = {pack_bf16(sums.x * inverse, sums.y * inverse),
                                      pack_bf16(sums.z * inverse, sums.w * inverse)};
  }
};

/// Packs sixteen columns of probabilities as the A operand of P V.
__device__ inline uint4 as_operand(const float* probs) {
  return {pack_bf16(probs[0], probs[1]), pack_bf16(probs[2], probs[3]), pack_bf16(probs[4], probs[5]),
          pack_bf16(probs[6], probs[7])};
}

template <int kSteps>
__device__ void pack_probs(const float (&scores)[8 * kSteps], uint4 (&probs)[kSteps]) {
#pragma unroll
  for (int i = 0; i < kSteps; ++i) probs[i] = as_operand(scores + 8 * i);
}

}  // namespace shunter::cuda
