// What MLA does before attention: the norms, RoPE, the cache write and the split of the queries.

#include "device/cuda/rows.cuh"
#include "ops/cuda/attention/mla/mla_rope.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/gemm.h"

namespace shunter::cuda {
namespace {

struct Compressed {
  const Bf16* rows;
  int64_t stride;
  ResidualNorm norm;  // It has no residual.
};

/// As `ResidualNorm::normalize`, but into an FP8 cache. Returns whether this thread's part is finite.
__device__ bool normalize_to_fp8(const Bf16* row, const Float8& gains, float epsilon, Fp8* out) {
  const int column = column_of(0);
  Float8 values = column < kMlaLatentDim ? load8(row + column) : Float8{};
  float squares = 0;
  for (const float value : values.at) squares += value * value;
  const float inverse_rms = norm_factor(block_sum(squares) / kMlaLatentDim + epsilon);
  float fault = 0;
#pragma unroll
  for (int i = 0; i < Float8::kSize; ++i)
    fault += nan_unless_finite(values.at[i] *= gains.at[i] * inverse_rms);
  if (column < kMlaLatentDim) store_rounded(out + column, values);
  return fault == 0;
}

// Blocks: x over tokens; y is 0 for the keys and values, and 1 for the queries.
template <bool kFp8Cache>
__global__ void __launch_bounds__(kMostRowThreads)
    mla_rope_and_cache_kernel(Compressed keys, Compressed queries, const float* rotary, const int* cache_rows,
                              Bf16* rope, float cache_factor) {
  const Compressed part = blockIdx.y == 0 ? keys : queries;
  Float8 gains[1];
  part.norm.load_gains(gains);
  pdl_wait();
  const int64_t token = blockIdx.x;
  const int64_t to = blockIdx.y == 0 ? cache_rows[token] : token;
  if (to < 0) return;
  const Bf16* row = part.rows + token * part.stride;
  if (const int channel = column_of(0); blockIdx.y == 0 && channel < kMlaRopeDim) {
    store_16_bytes(rope + to * kMlaRopeDim + channel,
                   rotate_pairs(load_16_bytes(row + kMlaLatentDim + channel), rotary + token * kMlaRopeDim,
                                channel, cache_factor));
  }
  if (kFp8Cache && blockIdx.y == 0) {
    for (float& gain : gains[0].at) gain *= cache_factor;
    // The barrier in `normalize_to_fp8` puts this store after that of the rope key.
    if (!normalize_to_fp8(row, gains[0], part.norm.epsilon,
                          reinterpret_cast<Fp8*>(part.norm.out) + to * kMlaLatentDim))
      rope[to * kMlaRopeDim] = __float2bfloat16(NAN);
    return;
  }
  part.norm.normalize(to, gains, [&](int column) { return load8(row + column); });
}

struct SplitArguments {
  const Bf16* queries;
  int64_t stride;
  int tokens;
  int heads;
  int nope_dim;
  const float* rotary;
  Bf16* nope;
  Bf16* rope;
  ExpertGroup* groups;
  int* rows;
};

// A thread takes eight channels.
__global__ void mla_split_queries_kernel(SplitArguments a) {
  pdl_wait();
  const int width = a.nope_dim + kMlaRopeDim;
  const int64_t row = thread_in_grid() * Float8::kSize / width;
  const int channel = thread_in_grid() * Float8::kSize % width;
  const auto token = static_cast<int>(row / a.heads);
  const auto head = static_cast<int>(row % a.heads);
  if (token >= a.tokens) return;
  if (channel == 0) a.rows[head * a.tokens + token] = static_cast<int>(row);
  if (channel == 0 && token == 0) a.groups[head] = {head, head * a.tokens, a.tokens};

  const uint4 packed = load_16_bytes(a.queries + token * a.stride + head * width + channel);
  if (channel < a.nope_dim) return store_16_bytes(a.nope + row * a.nope_dim + channel, packed);
  const int within = channel - a.nope_dim;
  store_16_bytes(a.rope + row * kMlaRopeDim + within,
                 rotate_pairs(packed, a.rotary + int64_t{token} * kMlaRopeDim, within));
}

Compressed compressed(const Tensor& rows, const Tensor& norm, float epsilon, const Tensor& out) {
  if (!rows) return {};
  return {
      rows.data<Bf16>(),
      rows.stride(0),
      {.weight = norm.data<float>(), .epsilon = epsilon, .hidden = extent(norm, 0), .out = out.data<Bf16>()}};
}

}  // namespace

void mla_rope_and_cache(const Queue& queue, const MlaRopeAndCache& op) {
  static_assert(kMaxQueryRank <= kMostRowThreads * Float8::kSize);
  const Compressed keys = compressed(op.keys, op.key_norm, op.epsilon, op.cache.latents);
  const Compressed queries = compressed(op.queries, op.query_norm, op.epsilon, op.normed_queries);
  const int threads = round_up(ceil_div(max(kMlaLatentDim, queries.norm.hidden), Float8::kSize), kWarp);
  launch(queue,
         op.cache.latents.dtype() == DType::kFP8 ? mla_rope_and_cache_kernel<true>
                                                 : mla_rope_and_cache_kernel<false>,
         {.blocks = dim3(extent(op.keys, 0), op.queries ? 2 : 1), .threads = dim3(threads)}, keys, queries,
         op.rotary.data<float>(), op.cache_rows.data<int>(), op.cache.rope_keys.data<Bf16>(),
         op.cache_factor);
}

void split_queries(const Queue& queue, const SplitQueries& op) {
  launch(queue, mla_split_queries_kernel, grid_over(op.queries.shape().elements() / Float8::kSize),
         SplitArguments{.queries = op.queries.data<Bf16>(),
                        .stride = op.queries.stride(0),
                        .tokens = extent(op.queries, 0),
                        .heads = extent(op.groups, 0),
                        .nope_dim = extent(op.nope, 1),
                        .rotary = op.rotary.data<float>(),
                        .nope = op.nope.data<Bf16>(),
                        .rope = op.rope.data<Bf16>(),
                        .groups = op.groups.data<ExpertGroup>(),
                        .rows = op.rows.data<int>()});
}

}  // namespace shunter::cuda
