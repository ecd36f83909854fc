// MLA prefill on one chunk of expanded keys and values.

#include "ops/cuda/attention/mla/mla_rope.cuh"
#include "ops/cuda/attention/prefill/sm90_flash_attention.cuh"
#include "ops/mla.h"

namespace shunter::cuda {
namespace {

using flash::Stage;
using flash::Task;

struct ExpandedChunk : flash::Arguments {
  static constexpr int kValueSubtiles = kMlaExpandedDim / 64;
  static constexpr int kKeySubtiles = kValueSubtiles + 1;  // The last has the rope channels.
  static constexpr int kKeyTokens = kContextAlignment;
  static constexpr int kLoaders = 1;
  static constexpr int kProducerRegisters = 24;
  static constexpr bool kQueriesInRegisters = true;
  static constexpr bool kRotatesQueries = true;
  static constexpr bool kClearsValues = false;
  static constexpr int kSubtileBytes = kKeyTokens * kTileRowBytes;
  using Result = flash::Result<kValueSubtiles>;

  CUtensorMap keys;
  CUtensorMap rope_keys;
  CUtensorMap values;
  const float* rotary;
  float4* partial_sums;
  float2* partial_softmax;  // The reference and the total.

  __device__ void load_keys(const Task& task, int tile, const Stage& to) const {
    Mbarrier& full = load_head(keys, task, tile, to, kKeySubtiles);
    tma_load(to.tile + kValueSubtiles * kSubtileBytes, rope_keys, {0, task.first_row + tile * kKeyTokens, 0},
             full);
  }

  __device__ void load_values(const Task& task, int tile, const Stage& to) const {
    load_head(values, task, tile, to, kValueSubtiles);
  }

  __device__ void rotate_queries(const Task& task, uint8_t* tile, int thread) const {
    constexpr int kRowVectors = kMlaRopeDim / Float8::kSize;
#pragma unroll 1
    for (int row = thread / kRowVectors; row < task.token_count;
         row += flash::kRotatingThreads / kRowVectors) {
      uint8_t* at = tile + kValueSubtiles * flash::kQuerySubtileBytes + swizzled(row, thread % kRowVectors);
      store_16_bytes(at, rotate_pairs(load_16_bytes(at), rotary + (task.first_token + row) * kMlaRopeDim,
                                      thread % kRowVectors * Float8::kSize));
    }
  }

  /// Merges in what earlier chunks left, and stores the result or leaves it for the next chunk.
  __device__ void finish(const Task& task, const Result& result) const {
    float totals[] = {result.softmax.total(0), result.softmax.total(1)};
    if (task.has_earlier_keys || task.has_later_keys()) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        carry_over(task, result.sums[0], half, result.softmax.reference[half], totals[half]);
    }
    if (!task.has_later_keys()) result.store(*this, task, totals);
  }

  __device__ Mbarrier& load_head(const CUtensorMap& map, const Task& task, int tile, const Stage& to,
                                 int subtiles) const {
    Mbarrier& full = to.acquire(*this);
    full.arrive_expect_tx(subtiles * kSubtileBytes);
#pragma unroll
    for (int subtile = 0; subtile < kValueSubtiles; ++subtile) {
      tma_load(
          to.tile + subtile * kSubtileBytes, map,
          {(task.head * kValueSubtiles + subtile) * kTileRowBytes, task.first_row + tile * kKeyTokens, 0},
          full);
    }
    return full;
  }

  /// For one of the lane's two rows. A partial row keeps its channels in the order of the lanes' registers.
  __device__ void carry_over(const Task& task, float (&sums)[64], int half, float reference,
                             float& total) const {
    const int lane = threadIdx.x % kWarp;
    const int row = Result::first_row() + lane / 4 + 8 * half;
    const int64_t head_row = int64_t{task.first_token + row} * attention.heads + task.head;
    float4* partial = partial_sums + head_row * (kMlaExpandedDim / 4) + lane % 4;
    const auto sum = [&](int vector, int i) -> float& {
      return sums[8 * vector + i / 2 * 4 + 2 * half + i % 2];
    };
    if (task.has_earlier_keys && row < task.token_count) {
      const float2 earlier = partial_softmax[head_row];
      const float higher = fmaxf(reference, earlier.x);
      const float own = fast_exp2(reference - higher);
      const float other = fast_exp2(earlier.x - higher);
#pragma unroll
      for (int vector = 0; vector < 8; ++vector) {
        const float4 more = partial[4 * vector];
        const float terms[] = {more.x, more.y, more.z, more.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) sum(vector, i) = sum(vector, i) * own + terms[i] * other;
      }
      total = total * own + earlier.y * other;
      reference = higher;
    }
    __syncwarp();  // A row's four lanes have read the pair that one of them writes.
    if (task.has_later_keys() && row < task.token_count) {
#pragma unroll
      for (int vector = 0; vector < 8; ++vector)
        partial[4 * vector] = {sum(vector, 0), sum(vector, 1), sum(vector, 2), sum(vector, 3)};
      if (lane % 4 == 0) partial_softmax[head_row] = {reference, total};
    }
  }
};

CUtensorMap key_tiles_of(const Tensor& rows) {
  return tma_descriptor({rows.data(), rows.size(1) * 2, rows.stride(0) * 2, rows.size(0)}, kContextAlignment);
}

}  // namespace

void expanded_mla(const Queue& queue, const ExpandedMla& op) {
  const Batch& batch = op.chunk.batch;
  const int heads = extent(op.values, 1) / kMlaExpandedDim;
  const Attention attention{.spans = batch.spans.data<Span>(),
                            .span_count = batch.span_count(),
                            .heads = heads,
                            .kv_heads = heads,
                            .skipped_tokens = batch.skipped_tokens,
                            .log2_scale = op.scale * kLog2E};
  const ExpandedChunk problem{flash::Arguments::of(queue, attention, op.queries, {op.out, op.out_scales},
                                                   {op.chunk.first_key, op.chunk.rows}),
                              key_tiles_of(op.keys),
                              key_tiles_of(op.rope_keys),
                              key_tiles_of(op.values),
                              op.rotary.data<float>(),
                              op.partial_sums.data<float4>(),
                              op.partial_softmax.data<float2>()};
  flash::launch_attention(queue, problem, batch.token_count);
}

}  // namespace shunter::cuda
