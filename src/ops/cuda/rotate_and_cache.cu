// The per-head norms, RoPE and the cache write, in one pass over the fused projection.

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch.cuh"

namespace shunter::cuda {
namespace {

/// The queries, the keys or the values.
struct Part {
  Bf16* rows;
  int64_t stride;
  const float* norm;
  Bf16* cache;  // Null for the queries, which stay in place.
};

struct Arguments {
  Part queries;
  Part keys;
  Part values;
  int tokens;
  int heads;
  int kv_heads;
  float epsilon;
  const float* rotary;
  const int* cache_rows;
};

// A lane holds eight channels from each half of a head, so every rotated pair is in one thread.
template <int kHeadDim>
__global__ void rotate_kernel(Arguments a) {
  constexpr int kHalf = kHeadDim / 2;
  constexpr int kLanes = kHalf / Float8::kSize;
  const int all_heads = a.heads + 2 * a.kv_heads;
  const int item = static_cast<int>(thread_in_grid() / kLanes);
  const bool in_range = item < a.tokens * all_heads;  // The others stay for the shuffles.
  const int64_t token = in_range ? item / all_heads : 0;
  const int channel = threadIdx.x % kLanes * Float8::kSize;

  const int index = item % all_heads;
  const bool is_value = index >= a.heads + a.kv_heads;
  const Part part = index < a.heads ? a.queries : is_value ? a.values : a.keys;
  const int head = index < a.heads ? index : (index - a.heads) % a.kv_heads;
  Float8 gains[2] = {};
  if (part.norm != nullptr) {
    gains[0] = load8(part.norm + channel);
    gains[1] = load8(part.norm + kHalf + channel);
  }
  await_inputs();

  Bf16* place = part.rows + token * part.stride + head * kHeadDim + channel;
  Float8 low = in_range ? load8(place) : Float8{};
  Float8 high = in_range ? load8(place + kHalf) : Float8{};
  const Float8 cosine = load8(a.rotary + token * kHeadDim + channel);
  const Float8 sine = load8(a.rotary + token * kHeadDim + kHalf + channel);
  const int cache_row = a.cache_rows[token];

  float squares = 0;
#pragma unroll
  for (int i = 0; i < Float8::kSize; ++i) squares += low.at[i] * low.at[i] + high.at[i] * high.at[i];
  const float inverse_rms = rsqrtf(lanes_sum<kLanes>(squares) / kHeadDim + a.epsilon);
  if (!is_value) {
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) {
      const float x = part.norm != nullptr ? low.at[i] * inverse_rms * gains[0].at[i] : low.at[i];
      const float y = part.norm != nullptr ? high.at[i] * inverse_rms * gains[1].at[i] : high.at[i];
      low.at[i] = x * cosine.at[i] - y * sine.at[i];
      high.at[i] = y * cosine.at[i] + x * sine.at[i];
    }
  }

  if (!in_range) return;
  if (part.cache != nullptr) {
    if (cache_row < 0) return;
    const int64_t page_head = int64_t{cache_row / kPageTokens} * a.kv_heads + head;
    place = part.cache + (page_head * kPageTokens + cache_row % kPageTokens) * kHeadDim + channel;
  }
  store_16_bytes(place, pack(low));
  store_16_bytes(place + kHalf, pack(high));
}

Part part_of(const Tensor& rows, const Tensor& norm, const Tensor& cache) {
  return {rows.data<Bf16>(), rows.stride(0), norm.data<float>(), cache.data<Bf16>()};
}

}  // namespace

void rotate_and_cache(const Queue& queue, const RotateAndCache& op) {
  const int head_dim = extent(op.cache.keys, 3);
  const Arguments arguments{.queries = part_of(op.queries, op.query_norm, {}),
                            .keys = part_of(op.keys, op.key_norm, op.cache.keys),
                            .values = part_of(op.values, {}, op.cache.values),
                            .tokens = extent(op.queries, 0),
                            .heads = extent(op.queries, 1) / head_dim,
                            .kv_heads = extent(op.cache.keys, 1),
                            .epsilon = op.epsilon,
                            .rotary = op.rotary.data<float>(),
                            .cache_rows = op.cache_rows.data<int>()};
  const int64_t elements = op.queries.shape().elements() + 2 * op.keys.shape().elements();
  launch(queue, head_dim == 64 ? rotate_kernel<64> : rotate_kernel<128>,
         grid_over(elements / (2 * Float8::kSize), 128), arguments);
}

}  // namespace shunter::cuda
