// GQA's per-head norms, RoPE and the cache write, in one pass over the fused QKV.

#include "ops/cuda/attention/attention.cuh"
#include "ops/gqa.h"

namespace shunter::cuda {
namespace {

// In steps of this size, decode attention gains by loading its first pages during the GEMM before this
// kernel.
constexpr int kMostTokensToTriggerEarly = 512;

/// The queries, the keys or the values.
struct Part {
  Bf16* rows;
  int64_t stride;
  const float* norm;
  void* cache;  // Null for the queries, which stay in place.
  float factor;
};

struct Arguments {
  Part queries;
  Part keys;
  Part values;
  int tokens;
  int heads;
  int kv_heads;
  int rope_dim;
  float epsilon;
  const float* rotary;
  const int* cache_rows;
};

/// Returns NaN if a key's or value's 8 channels from `channel` are not all finite, or would overflow a norm.
__device__ float fault_in(const Arguments& a, int64_t token, int head_start, int channel) {
  const Float8 key = load8(a.keys.rows + token * a.keys.stride + head_start + channel);
  const Float8 value = load8(a.values.rows + token * a.values.stride + head_start + channel);
  const Float8 gains = a.keys.norm != nullptr ? load8(a.keys.norm + channel) : Float8{};
  float fault = 0;
#pragma unroll
  for (int i = 0; i < Float8::kSize; ++i)
    fault += nan_unless_finite(key.at[i] * key.at[i] + value.at[i] + gains.at[i]);
  return fault;
}

// A lane holds eight channels from each half of a head's rope part, so that every pair is in one thread, or
// else eight from each half of the nope part.
template <int kHeadDim, typename Element, bool kPartial>
__global__ void rope_and_cache_kernel(Arguments a) {
  if (a.tokens <= kMostTokensToTriggerEarly) pdl_trigger();
  constexpr int kHalf = kHeadDim / 2;
  constexpr int kLanes = kHalf / Float8::kSize;
  const int all_heads = a.heads + 2 * a.kv_heads;
  const int item = static_cast<int>(thread_in_grid() / kLanes);
  const bool in_range = item < a.tokens * all_heads;  // Other lanes stay for the shuffles.
  const int64_t token = in_range ? item / all_heads : 0;
  const int channel = threadIdx.x % kLanes * Float8::kSize;
  const int rope_dim = kPartial ? a.rope_dim : kHeadDim;
  const bool is_rope = !kPartial || channel < rope_dim / 2;
  const int low_channel = is_rope ? channel : channel + rope_dim / 2;
  const int high_channel = channel + (is_rope ? rope_dim / 2 : kHalf);

  const int index = item % all_heads;
  const bool is_value = index >= a.heads + a.kv_heads;
  const Part part = index < a.heads ? a.queries : is_value ? a.values : a.keys;
  const int head = index < a.heads ? index : (index - a.heads) % a.kv_heads;
  Float8 gains[2] = {};
  if (part.norm != nullptr) {
    gains[0] = load8(part.norm + low_channel);
    gains[1] = load8(part.norm + high_channel);
  }
  pdl_wait();

  Bf16* place = part.rows + token * part.stride + head * kHeadDim;
  Float8 low = in_range ? load8(place + low_channel) : Float8{};
  Float8 high = in_range ? load8(place + high_channel) : Float8{};
  const Float8 cosine = is_rope ? load8(a.rotary + token * rope_dim + low_channel) : Float8{};
  const Float8 sine = is_rope ? load8(a.rotary + token * rope_dim + high_channel) : Float8{};
  const int cache_row = a.cache_rows[token];

  // Attention reads FP8's NaN as a number, so one query of each group takes on its key's and value's NaN.
  if (const int group = a.heads / a.kv_heads; kIsFp8<Element> && index < a.heads && index % group == 0) {
    const int head_start = index / group * kHeadDim;
    low.at[0] += fault_in(a, token, head_start, low_channel) + fault_in(a, token, head_start, high_channel);
  }

  float squares = 0;
#pragma unroll
  for (int i = 0; i < Float8::kSize; ++i) squares += low.at[i] * low.at[i] + high.at[i] * high.at[i];
  const float inverse_rms = norm_factor(lanes_sum<kLanes>(squares) / kHeadDim + a.epsilon);
  if (!is_value) {
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) {
      const float x = part.norm != nullptr ? low.at[i] * inverse_rms * gains[0].at[i] : low.at[i];
      const float y = part.norm != nullptr ? high.at[i] * inverse_rms * gains[1].at[i] : high.at[i];
      low.at[i] = is_rope ? x * cosine.at[i] - y * sine.at[i] : x;
      high.at[i] = is_rope ? y * cosine.at[i] + x * sine.at[i] : y;
    }
  }

  if (!in_range) return;
  const auto store = [&](auto* to) {
    store_rounded(to + low_channel, low);
    store_rounded(to + high_channel, high);
  };
  if (part.cache == nullptr) return store(place);
  if (cache_row < 0) return;
  if constexpr (kIsFp8<Element>) {
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) {
      low.at[i] *= part.factor;
      high.at[i] *= part.factor;
    }
  }
  const int64_t page_head = int64_t{cache_row / kPageTokens} * a.kv_heads + head;
  store(static_cast<Element*>(part.cache) + (page_head * kPageTokens + cache_row % kPageTokens) * kHeadDim);
}

Part part_of(const Tensor& rows, const Tensor& norm, const Tensor& cache, float factor) {
  return {rows.data<Bf16>(), rows.stride(0), norm.data<float>(), cache.data(), factor};
}

}  // namespace

void rope_and_cache(const Queue& queue, const RopeAndCache& op) {
  const int head_dim = extent(op.cache.keys, 3);
  const Arguments arguments{.queries = part_of(op.queries, op.query_norm, {}, 1),
                            .keys = part_of(op.keys, op.key_norm, op.cache.keys, op.key_factor),
                            .values = part_of(op.values, {}, op.cache.values, op.value_factor),
                            .tokens = extent(op.queries, 0),
                            .heads = extent(op.queries, 1) / head_dim,
                            .kv_heads = extent(op.cache.keys, 1),
                            .rope_dim = extent(op.rotary, 1),
                            .epsilon = op.epsilon,
                            .rotary = op.rotary.data<float>(),
                            .cache_rows = op.cache_rows.data<int>()};
  const int64_t elements = op.queries.shape().elements() + 2 * op.keys.shape().elements();
  Grid grid = grid_over(elements / (2 * Float8::kSize), 128);
  grid.max_carveout = true;
  with_format_of(op.cache, [&]<int kHeadDim, typename Element>() {
    launch(queue,
           arguments.rope_dim < kHeadDim ? rope_and_cache_kernel<kHeadDim, Element, true>
                                         : rope_and_cache_kernel<kHeadDim, Element, false>,
           grid, arguments);
  });
}

}  // namespace shunter::cuda
