// What DeepSeek-V4 does before attention. One kernel takes a token in each block, and is all that a decode
// step needs. A prefill span overwrites what its first tokens read, so in its step a second kernel writes the
// rings.

#include "device/cuda/rows.cuh"
#include "ops/cuda/attention/compressor/compressor.h"
#include "ops/cuda/launch/launch.cuh"

namespace shunter::cuda {
namespace {

using Sequence = CompressorPlan::Sequence;

/// A thread holds one pair of channels of the token's row and of each entry, which is what RoPE turns.
constexpr int kThreads = kWindowHeadDim / 2;
constexpr int kQueryVectors = kMaxQueryRank / (kThreads * Float8::kSize);
constexpr int kTokensAtOnce = 8;
static_assert(pooled_tokens(kSparseRatio) % kTokensAtOnce == 0 && kDenseRatio % kTokensAtOnce == 0);

struct Pooling {
  int width;  // 0 if the compressor is absent.
  int value_column;
  int gate_column;
  int bias_stride;
  const float* bias;
  const float* norm;
};

/// A tensor of rings, and the step's rows that enter them. Sizes are in 16-byte vectors.
struct Rings {
  uint4* entries;
  int length;
  int width;
  const uint4* rows;
  int64_t row_stride;

  [[nodiscard]] __device__ uint4* at(int state, int entry) const {
    return entries + (int64_t{state} * length + entry) * width;
  }
};

struct TokenArguments {
  CompressorPlan plan;
  const Bf16* queries;
  int64_t query_stride;
  const float* query_norm;
  const Bf16* keys;
  int64_t key_stride;
  const float* key_norm;
  float epsilon;
  const float* rotary;
  int rope_pairs;
  int ratio;
  Rings window;
  Rings projected;
  bool is_staged;
  Pooling entries;
  Pooling indexer;
  const float* frequencies;
  float rope_scale;
  Bf16* normed_queries;  // Null if they are quantised.
  Fp8Rows quantized_queries;
  bool is_fp8;
  void* key_rows;  // The op's `window_table()`.
  void* cached_entries;
  Bf16* index_keys;
};

__device__ float2 load_pair(const float* row) { return reinterpret_cast<const float2*>(row)[threadIdx.x]; }

__device__ bool has_pair(int width) { return 2 * static_cast<int>(threadIdx.x) < width; }

/// A running softmax over one channel of the tokens.
struct Pooled {
  float peak = -INFINITY;
  float total = 0;
  float sum = 0;

  __device__ void add(const float (&values)[kTokensAtOnce], const float (&gates)[kTokensAtOnce]) {
    const float before = peak;
    for (const float gate : gates) peak = fmaxf(peak, gate);
    const float kept = __expf(before - peak);
    total *= kept;
    sum *= kept;
#pragma unroll
    for (int i = 0; i < kTokensAtOnce; ++i) {
      const float weight = __expf(gates[i] - peak);
      total += weight;
      sum += weight * values[i];
    }
  }
};

/// This thread's channels of the entry that `position` completes, before the norm.
__device__ float2 pool(const TokenArguments& a, const Pooling& pooling, const Sequence& sequence,
                       int position) {
  if (!has_pair(pooling.width)) return {};
  const int own_run = position + 1 - a.ratio;
  const Rings& rings = a.projected;
  Pooled pooled[2];
  float fault = 0;
  for (int first = position + 1 - pooled_tokens(a.ratio); first <= position; first += kTokensAtOnce) {
    float values[2][kTokensAtOnce];
    float gates[2][kTokensAtOnce];
#pragma unroll
    for (int i = 0; i < kTokensAtOnce; ++i) {
      const int at = max(first + i, 0);
      const int half = at >= own_run ? pooling.bias_stride - pooling.width : 0;
      const uint4* vectors = at >= sequence.start ? rings.rows + sequence.row_of(at) * rings.row_stride
                                                  : rings.at(sequence.earlier_state(), at % rings.length);
      const float* row = reinterpret_cast<const float*>(vectors) + half;
      const float2 value = load_pair(row + pooling.value_column);
      const float2 gate = load_pair(row + pooling.gate_column);
      const float2 bias = load_pair(pooling.bias + (at & (a.ratio - 1)) * pooling.bias_stride + half);
      fault += nan_unless_finite(gate.x + gate.y);
      values[0][i] = value.x;
      values[1][i] = value.y;
      // The first entry has no run before its own.
      gates[0][i] = first + i < 0 ? -INFINITY : gate.x + bias.x;
      gates[1][i] = first + i < 0 ? -INFINITY : gate.y + bias.y;
    }
    pooled[0].add(values[0], gates[0]);
    pooled[1].add(values[1], gates[1]);
  }
  return {pooled[0].sum / pooled[0].total + fault, pooled[1].sum / pooled[1].total};
}

/// Sums each of four values over the block.
__device__ void sum_four(float (&values)[4]) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ float of_warp[4][kWarps];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float sum = lanes_sum(values[i]);
    if (threadIdx.x % kWarp == 0) of_warp[i][threadIdx.x / kWarp] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = lanes_sum<kWarps>(of_warp[i][threadIdx.x % kWarps]);
}

/// What turns a thread's pair of a row into its result: the norm's weights, and then RoPE.
struct Finish {
  float2 gains{};
  float cosine = 1;
  float sine = 0;

  /// The number of this thread's pair among the rotated ones of a row, or less than 0.
  static __device__ int rope_pair(const TokenArguments& a, int width) {
    return static_cast<int>(threadIdx.x) - (width / 2 - a.rope_pairs);
  }

  static __device__ Finish of_entry(const TokenArguments& a, const Pooling& pooling, int position) {
    if (!has_pair(pooling.width)) return {};
    Finish finish{load_pair(pooling.norm)};
    if (const int pair = rope_pair(a, pooling.width); pair >= 0) {
      sincosf(static_cast<float>(position + 1 - a.ratio) * a.frequencies[pair], &finish.sine, &finish.cosine);
      finish.cosine *= a.rope_scale;
      finish.sine *= a.rope_scale;
    }
    return finish;
  }

  /// Returns whether the pair that it stores is finite.
  __device__ bool store(float2 pair, float factor, void* rows, int64_t row, int width, bool is_fp8) const {
    if (!has_pair(width)) return true;
    const float x = pair.x * factor * gains.x;
    const float y = pair.y * factor * gains.y;
    const float2 turned{x * cosine - y * sine, y * cosine + x * sine};
    const int64_t at = row * (width / 2) + threadIdx.x;
    if (is_fp8) {
      static_cast<uint16_t*>(rows)[at] = pack_fp8(turned.x, turned.y);
    } else {
      static_cast<uint32_t*>(rows)[at] = pack_bf16(turned.x, turned.y);
    }
    return isfinite(turned.x) && isfinite(turned.y);
  }
};

/// Gives a decoding sequence's slot its snapshot's ring, but for the entries that the span writes.
__device__ void restore(const Rings& rings, const Sequence& sequence) {
  for (int item = threadIdx.x; item < (rings.length - sequence.span.token_count) * rings.width;
       item += kThreads) {
    const int entry = (sequence.end + item / rings.width) % rings.length;
    rings.at(sequence.span.slot, entry)[item % rings.width] =
        rings.at(sequence.earlier_state(), entry)[item % rings.width];
  }
}

/// Puts a decoding token's compressor inputs into their ring.
__device__ void keep_projected(const Rings& rings, const Sequence& sequence, int token) {
  constexpr int kAtOnce = 3;
  uint4* const to = rings.at(sequence.span.slot, sequence.position_of(token) % rings.length);
  for (int first = threadIdx.x; first < rings.width; first += kAtOnce * kThreads) {
    uint4 vectors[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      vectors[i] = rings.rows[token * rings.row_stride + min(first + i * kThreads, rings.width - 1)];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < rings.width) to[first + i * kThreads] = vectors[i];
    }
  }
}

__device__ float squares_of(float2 pair) { return pair.x * pair.x + pair.y * pair.y; }

__global__ void __launch_bounds__(kThreads, 2)
    compress_tokens_kernel(const __grid_constant__ TokenArguments a) {
  const int token = blockIdx.x;
  const int rank = a.quantized_queries.width;
  const Sequence sequence = a.plan.sequence_of(token);
  const int position = sequence.position_of(token);
  const bool completes = a.plan.completes_entry(sequence, token);
  const int64_t entry_row = completes ? a.plan.entry_row(sequence, position) : 0;
  const Finish entry_finish = completes ? Finish::of_entry(a, a.entries, position) : Finish{};
  const Finish index_finish = completes ? Finish::of_entry(a, a.indexer, position) : Finish{};
  Finish key_finish{load_pair(a.key_norm)};
  Float8 gains[kQueryVectors];
  ResidualNorm{.weight = a.query_norm, .hidden = rank}.load_gains(gains);
  pdl_wait();

  uint4 packed_query[kQueryVectors];
#pragma unroll
  for (int v = 0; v < kQueryVectors; ++v)
    packed_query[v] =
        column_of(v) < rank ? load_16_bytes(a.queries + token * a.query_stride + column_of(v)) : uint4{};
  const auto packed_key = reinterpret_cast<const __nv_bfloat162*>(a.keys + token * a.key_stride)[threadIdx.x];
  if (const int pair = Finish::rope_pair(a, kWindowHeadDim); pair >= 0) {
    key_finish.cosine = a.rotary[int64_t{token} * 2 * a.rope_pairs + pair];
    key_finish.sine = a.rotary[(int64_t{token} * 2 + 1) * a.rope_pairs + pair];
  }
  a.plan.write_lists(sequence, token, threadIdx.x, kThreads);
  const bool writes_rings = !a.is_staged && sequence.has(token);
  if (writes_rings && a.ratio > 0) keep_projected(a.projected, sequence, token);
  if (writes_rings && sequence.span.snapshots.from_row != 0 && position == sequence.start) {
    restore(a.window, sequence);
    restore(a.projected, sequence);
  }
  const float2 entry = completes ? pool(a, a.entries, sequence, position) : float2{};
  const float2 index_key = completes ? pool(a, a.indexer, sequence, position) : float2{};

  const float2 key = __bfloat1622float2(packed_key);
  float squares[4] = {0, squares_of(key), squares_of(entry), squares_of(index_key)};
  for (const uint4& packed : packed_query) {
    for (const float value : unpack(packed).at) squares[0] += value * value;
  }
  sum_four(squares);
  const auto factor = [&](int part, int width) {
    return norm_factor(squares[part] / static_cast<float>(width) + a.epsilon);
  };
  bool is_finite = true;
  if (a.is_staged || writes_rings) {
    const int row = a.is_staged ? token : a.plan.window_row(sequence, position);
    is_finite = key_finish.store(key, factor(1, kWindowHeadDim), a.key_rows, row, kWindowHeadDim, a.is_fp8);
  }
  if (completes) {
    is_finite &= entry_finish.store(entry, factor(2, kWindowHeadDim), a.cached_entries, entry_row,
                                    kWindowHeadDim, a.is_fp8);
    is_finite &= index_finish.store(index_key, factor(3, a.indexer.width), a.index_keys, token,
                                    a.indexer.width, /*is_fp8=*/false);
  }

  const float query_factor = __syncthreads_and(is_finite) ? factor(0, rank) : NAN;
#pragma unroll
  for (int v = 0; v < kQueryVectors; ++v) {
    if (v * kThreads * Float8::kSize >= rank) break;
    Float8 query = unpack(packed_query[v]);
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) query.at[i] *= gains[v].at[i] * query_factor;
    if (a.normed_queries == nullptr) {
      a.quantized_queries.store(token, column_of(v), query);
    } else if (column_of(v) < rank) {
      store_rounded(a.normed_queries + int64_t{token} * rank + column_of(v), query);
    }
  }
}

struct RingArguments {
  CompressorPlan plan;
  Rings rings[2];  // The window's, and the compressors'.
  uint4* staged;
};

// Blocks: x over spans, y over parts of a ring, z over the rings. A thread alone reads and writes its vector
// of an entry in every row of state, so it needs no barrier between a snapshot and the slot's update.
__global__ void __launch_bounds__(kThreads) update_rings_kernel(const __grid_constant__ RingArguments a) {
  const Sequence sequence = a.plan.sequence(blockIdx.x);
  const Rings& rings = a.rings[blockIdx.z];
  const Snapshots& snapshots = sequence.span.snapshots;
  const bool stages = blockIdx.z == 0;
  bool copies = stages || snapshots.from_row != 0;
  for (const SnapshotTarget& to : snapshots.to) copies |= to.row != 0;
  // Most spans change only the entries of their own few tokens.
  const int first = copies ? 0 : sequence.start;
  const int count = copies ? rings.length : min(sequence.span.token_count, rings.length);
  pdl_wait();
  if (sequence.end == 0) return;
  for (int item = blockIdx.y * kThreads + threadIdx.x; item < count * rings.width;
       item += gridDim.y * kThreads) {
    const int entry = (first + item / rings.width) % rings.length;
    const int column = item % rings.width;
    const uint4 earlier = copies ? rings.at(sequence.earlier_state(), entry)[column] : uint4{};
    const auto update = [&](int state, int length) {
      const int row = sequence.row_for(entry, rings.length, length);
      if (row < 0 && state == sequence.earlier_state()) return;
      rings.at(state, entry)[column] = row >= 0 ? rings.rows[row * rings.row_stride + column] : earlier;
    };
    update(sequence.span.slot, sequence.end);
#pragma unroll
    for (const SnapshotTarget& to : snapshots.to) {
      if (to.row != 0) update(to.row, to.length);
    }
    if (stages) a.staged[int64_t{a.plan.staged_row(sequence, entry)} * rings.width + column] = earlier;
  }
}

Rings rings_of(const Tensor& rings, const Tensor& rows) {
  if (!rings) return {};
  const int64_t in_vector = int64_t{sizeof(uint4)} / size_of(rings.dtype());
  require(rings.size(3) % in_vector == 0 && rows.stride(0) % in_vector == 0,
          "a ring's rows must be whole vectors of 16 bytes, but have ", rings.size(3), " channels");
  return {rings.data<uint4>(), extent(rings, 2), static_cast<int>(rings.size(3) / in_vector),
          rows.data<uint4>(), rows.stride(0) / in_vector};
}

Pooling pooling_of(const Compressor& compressor) {
  if (!compressor) return {};
  return {extent(compressor.norm, 0), compressor.value_column,       compressor.gate_column,
          extent(compressor.bias, 1), compressor.bias.data<float>(), compressor.norm.data<float>()};
}

}  // namespace

void compress_and_cache(const Queue& queue, const CompressAndCache& op) {
  require(op.keys.size(1) == kWindowHeadDim && op.queries.size(1) <= kMaxQueryRank,
          "cannot compress rows of ", op.keys.size(1), " channels beside queries of ", op.queries.size(1));
  const CompressorPlan plan(op);
  const Rings window = rings_of(op.cache.window, op.staged);
  const Rings projected = rings_of(op.cache.projected, op.projected);
  const Matrix& normed = op.normed_queries;
  launch(queue, compress_tokens_kernel, {.blocks = dim3(op.batch.token_count), .threads = dim3(kThreads)},
         TokenArguments{.plan = plan,
                        .queries = op.queries.data<Bf16>(),
                        .query_stride = op.queries.stride(0),
                        .query_norm = op.query_norm.data<float>(),
                        .keys = op.keys.data<Bf16>(),
                        .key_stride = op.keys.stride(0),
                        .key_norm = op.key_norm.data<float>(),
                        .epsilon = op.epsilon,
                        .rotary = op.rotary.data<float>(),
                        .rope_pairs = extent(op.rotary, 1) / 2,
                        .ratio = op.ratio,
                        .window = window,
                        .projected = projected,
                        .is_staged = op.is_staged(),
                        .entries = pooling_of(op.entries),
                        .indexer = pooling_of(op.indexer),
                        .frequencies = op.frequencies.data<float>(),
                        .rope_scale = op.rope_scale,
                        .normed_queries = normed.scales ? nullptr : normed.values.data<Bf16>(),
                        .quantized_queries = {normed.values.data<Fp8>(), normed.scales.data<float>(),
                                              extent(op.queries, 1)},
                        .is_fp8 = op.staged.dtype() == DType::kFP8,
                        .key_rows = op.window_table().data(),
                        .cached_entries = op.cache.entries.data(),
                        .index_keys = op.index_keys.data<Bf16>()});

  if (!op.is_staged()) return;
  // A prefill span moves whole rings, which takes many blocks. Beside many spans, most of those would be
  // idle.
  const int parts = std::clamp(4 * queue.sm_count / op.batch.span_count(), 8, 64);
  launch(queue, update_rings_kernel,
         {.blocks = dim3(op.batch.span_count(), parts, op.ratio > 0 ? 2 : 1), .threads = dim3(kThreads)},
         RingArguments{plan, {window, projected}, op.staged.data<uint4>()});
}

}  // namespace shunter::cuda
