// What the indexer does before it scores: the keys' norm, RoPE, quantisation, the cache write, and the plan.

#include "ops/cuda/indexer/block_scan.cuh"
#include "ops/cuda/indexer/plan.h"
#include "ops/cuda/launch/launch.cuh"

namespace shunter::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadLanes = kIndexerDim / Float8::kSize;
constexpr int kRopeLanes = kMlaRopeDim / Float8::kSize;

struct Arguments {
  IndexerPlan plan;
  const Span* spans;
  int span_count;
  ScoredRows decode;
  int tokens;
  int skipped_tokens;
  const int* cache_rows;
  const Bf16* queries;
  const Bf16* keys;
  const float* weights;
  Bf16* poisoned;
  int64_t query_stride;
  int64_t key_stride;
  int64_t weight_stride;
  int64_t poisoned_stride;
  const float* key_norm;
  const float* key_bias;
  float epsilon;
  const float* rotary;
  bool interleaved;
  const float* query_rotary;
  Fp8* cached_keys;
  float* key_scales;
  Fp8* quantized_queries;
  float* scaled_weights;
};

__device__ Span span_of(const Arguments& a, int token) {
  if (token < a.decode.decode_count * a.decode.decode_width) return a.spans[token / a.decode.decode_width];
  int low = a.decode.decode_count;
  for (int high = a.span_count - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    a.spans[middle].first_token <= token + a.skipped_tokens ? low = middle : high = middle - 1;
  }
  return a.spans[low];
}

__device__ void write_plan(const Arguments& a) {
  __shared__ int64_t warp_sums[2][kThreads / kWarp];
  const IndexerPlan& plan = a.plan;
  int64_t all_work = 0;
  int64_t all_tiles = 0;
  for (int first = 0; first < a.tokens; first += kThreads) {
    const int token = first + threadIdx.x;
    const Span span = span_of(a, min(token, a.tokens - 1));
    const int index = token + a.skipped_tokens - span.first_token;
    const int member = index % plan.most_tile_tokens();
    TokenPlan own{.position = -1};
    if (index < span.token_count) {
      own.position = span.length - span.token_count + index;
      own.first_page = span.first_page;
      own.tile_tokens = min(plan.most_tile_tokens(), span.token_count - (index - member));
      const int keys = plan.visible_keys(own.position - member + own.tile_tokens - 1);
      own.key_tiles = keys > plan.top_k ? ceil_div(keys, kIndexerTileKeys) : 0;
    }
    // A query tile's first token counts for all of it.
    const int64_t tiles = int64_t{own.tile_tokens} * own.key_tiles;
    const int64_t work = int64_t{plan.work_of_key_tile(own.tile_tokens)} * own.key_tiles;
    int64_t more_work;
    int64_t more_tiles;
    own.work_end = all_work + block_running_sum(member == 0 ? work : 0, warp_sums[0], more_work);
    const int64_t start =
        all_tiles + block_running_sum(member == 0 ? tiles : 0, warp_sums[1], more_tiles) - tiles;
    all_work += more_work;
    all_tiles += more_tiles;
    const int64_t round = plan.round_count == 1 ? 0 : start / plan.round_tiles;
    const int64_t within = start - round * plan.round_tiles;
    own.first_tile = static_cast<int>(within) + member * own.key_tiles;
    if (token < a.tokens) plan.tokens[token] = own;
    if (member == 0 && tiles > 0 && within + tiles >= plan.round_tiles)
      plan.rounds[round + 1] = {own.work_end, token + own.tile_tokens};
    __syncthreads();
  }
  for (int round = threadIdx.x; round <= plan.round_count; round += kThreads) {
    if (round == 0) plan.rounds[0] = {};
    if (round * plan.round_tiles > all_tiles) plan.rounds[round] = {all_work, a.tokens};
  }
}

__device__ Float8 layer_normalized(Float8 values, const Arguments& a, int channel) {
  float sum = 0;
  for (const float value : values.at) sum += value;
  const float mean = lanes_sum<kHeadLanes>(sum) / kIndexerDim;
  float squares = 0;
  for (float& value : values.at) {
    value -= mean;
    squares += value * value;
  }
  const float factor = norm_factor(lanes_sum<kHeadLanes>(squares) / kIndexerDim + a.epsilon);
  const Float8 gains = load8(a.key_norm + channel);
  const Float8 biases = load8(a.key_bias + channel);
#pragma unroll
  for (int i = 0; i < Float8::kSize; ++i) values.at[i] = values.at[i] * factor * gains.at[i] + biases.at[i];
  return values;
}

/// `rotary` is the token's row of the table, and `lane` counts from the first channel that it turns.
__device__ void rotate_head(Float8& values, const float* rotary, bool interleaved, int lane) {
  constexpr int kPairs = kMlaRopeDim / 2;
  if (interleaved) {
    if (lane < 0 || lane >= kRopeLanes) return;
#pragma unroll
    for (int i = 0; i < Float8::kSize / 2; ++i) {
      const float cosine = rotary[4 * lane + i];
      const float sine = rotary[kPairs + 4 * lane + i];
      const float x = values.at[2 * i];
      const float y = values.at[2 * i + 1];
      values.at[2 * i] = x * cosine - y * sine;
      values.at[2 * i + 1] = y * cosine + x * sine;
    }
    return;
  }
  const Float8 cosines = load8(rotary + lane * Float8::kSize % kPairs);
  const Float8 sines = load8(rotary + kPairs + lane * Float8::kSize % kPairs);
#pragma unroll
  for (int i = 0; i < Float8::kSize; ++i) {
    const float other = __shfl_xor_sync(kAllLanes, values.at[i], kRopeLanes / 2) * sines.at[i];
    if (lane < kRopeLanes)
      values.at[i] = values.at[i] * cosines.at[i] + (lane < kRopeLanes / 2 ? -other : other);
  }
}

__device__ void walsh_hadamard(Float8& values, int lane) {
#pragma unroll
  for (int distance = 1; distance < Float8::kSize; distance *= 2) {
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) {
      if ((i & distance) != 0) continue;
      const float second = values.at[i | distance];
      values.at[i | distance] = values.at[i] - second;
      values.at[i] += second;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kHeadLanes; distance *= 2) {
    const float sign = (lane & distance) != 0 ? -1 : 1;
    for (float& value : values.at) value = __shfl_xor_sync(kAllLanes, value, distance) + sign * value;
  }
}

// Block 0 writes the plan. In the others, 16 lanes take a head, and a token's key counts as its last head.
__global__ void __launch_bounds__(kThreads) prepare_indexer_kernel(const __grid_constant__ Arguments a) {
  pdl_wait();
  if (blockIdx.x == 0) return write_plan(a);
  const unsigned heads = a.plan.heads;
  const unsigned index = (blockIdx.x - 1) * (kThreads / kHeadLanes) + threadIdx.x / kHeadLanes;
  const bool is_live = index < a.tokens * (heads + 1);
  const int64_t token = is_live ? index / (heads + 1) : 0;
  const unsigned head = index % (heads + 1);
  const bool is_key = head == heads;
  const int lane = threadIdx.x % kHeadLanes;
  const int channel = lane * Float8::kSize;
  const int cache_row = a.cache_rows[token];
  const float weight = is_key ? 1 : a.weights[token * a.weight_stride + head];
  Float8 values = load8(is_key ? a.keys + token * a.key_stride + channel
                               : a.queries + token * a.query_stride + head * kIndexerDim + channel);
  if (a.key_norm != nullptr && __any_sync(kAllLanes, is_key)) {
    const Float8 normed = layer_normalized(values, a, channel);
    if (is_key) values = normed;
  }
  if (a.rotary != nullptr) rotate_head(values, a.rotary + token * kMlaRopeDim, a.interleaved, lane);
  if (a.query_rotary != nullptr && !is_key)
    rotate_head(values, a.query_rotary + token * kMlaRopeDim, /*interleaved=*/true,
                lane - (kHeadLanes - kRopeLanes));
  walsh_hadamard(values, lane);

  // The transform has spread any NaN to every channel, and any infinity too.
  float peak = 0;
  for (const float value : values.at) peak = fmaxf(peak, fabsf(value));
  float scale = fp8_scale_for(lanes_max<kHeadLanes>(peak));
  scale += nan_unless_finite(scale) + nan_unless_finite(values.at[0]);
  const float inverse = __frcp_rn(scale);
  for (float& value : values.at) value *= inverse;

  if (!is_live || cache_row < 0 || (is_key && ((cache_row + 1) & ((1 << a.plan.ratio_shift) - 1)) != 0))
    return;
  const int64_t row = is_key ? cache_row >> a.plan.ratio_shift : token * heads + head;
  store_rounded((is_key ? a.cached_keys : a.quantized_queries) + row * kIndexerDim + channel, values);
  if (lane != 0) return;
  (is_key ? a.key_scales : a.scaled_weights)[row] = scale * weight;
  if (!isfinite(scale * weight)) a.poisoned[token * a.poisoned_stride] = __float2bfloat16(NAN);
}

}  // namespace

void prepare_indexer(const Queue& queue, const SelectKeys& op, const IndexerPlan& plan) {
  const Batch& batch = op.batch;
  Grid grid = grid_over(int64_t{batch.token_count} * (plan.heads + 1) * kHeadLanes, kThreads);
  ++grid.blocks.x;
  launch(queue, prepare_indexer_kernel, grid,
         Arguments{.plan = plan,
                   .spans = batch.spans.data<Span>(),
                   .span_count = batch.span_count(),
                   .decode = batch.scored(),
                   .tokens = batch.token_count,
                   .skipped_tokens = batch.skipped_tokens,
                   .cache_rows = op.cache_rows.data<int>(),
                   .queries = op.queries.data<Bf16>(),
                   .keys = op.keys.data<Bf16>(),
                   .weights = op.weights.data<float>(),
                   .poisoned = op.poisoned.data<Bf16>(),
                   .query_stride = op.queries.stride(0),
                   .key_stride = op.keys.stride(0),
                   .weight_stride = op.weights.stride(0),
                   .poisoned_stride = op.poisoned.stride(0),
                   .key_norm = op.key_norm.data<float>(),
                   .key_bias = op.key_bias.data<float>(),
                   .epsilon = op.epsilon,
                   .rotary = op.rotary.data<float>(),
                   .interleaved = op.interleaved,
                   .query_rotary = op.query_rotary.data<float>(),
                   .cached_keys = op.cache.keys.data<Fp8>(),
                   .key_scales = op.cache.scales.data<float>(),
                   .quantized_queries = op.workspace.queries.data<Fp8>(),
                   .scaled_weights = op.workspace.weights.data<float>()});
}

}  // namespace shunter::cuda
