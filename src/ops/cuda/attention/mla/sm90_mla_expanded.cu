// MLA prefill on one chunk of expanded keys and values.

#include "ops/cuda/attention/mla/mla_form.h"
#include "ops/cuda/attention/mla/mla_rope.cuh"
#include "ops/cuda/attention/prefill/sm90_flash_attention.cuh"
#include "ops/mla.h"

namespace shunter::cuda {
namespace {

using flash::Stage;
using flash::Task;

struct ChunkArguments : flash::Arguments {
  CUtensorMap keys;
  CUtensorMap rope_keys;
  CUtensorMap values;
  const float* rotary;
  float4* partial_sums;
  float2* partial_softmax;  // The reference and the total.
  const uint16_t* masks;
  uint32_t last_mask;  // The place of the last word, in halves.
  int tokens;
};

/// With values of 256 channels, shared memory and registers have room for only 64 keys.
constexpr int key_tokens_for(int value_dim) { return value_dim > 128 ? 64 : kContextAlignment; }

template <int kNopeDim, int kValueDim, bool kMasked>
struct ExpandedChunk : ChunkArguments {
  static constexpr int kNopeSubtiles = kNopeDim / 64;
  static constexpr int kValueSubtiles = kValueDim / 64;
  static constexpr int kKeySubtiles = kNopeSubtiles + 1;  // The last has the rope channels.
  static constexpr int kKeyTokens = key_tokens_for(kValueDim);
  static constexpr bool kHasMasks = kMasked;
  static constexpr int kLoaders = 1;
  static constexpr int kProducerRegisters = 24;
  static constexpr bool kQueriesInRegisters = kValueDim <= 128;
  static constexpr bool kRotatesQueries = true;
  static constexpr bool kClearsValues = false;
  static constexpr int kSubtileBytes = kKeyTokens * kTileRowBytes;
  using Result = flash::Result<kValueSubtiles>;

  __device__ void load_keys(const Task& task, int tile, const Stage& to) const {
    Mbarrier& full = load_head<kNopeSubtiles>(keys, task, tile, to, kKeySubtiles);
    tma_load(to.tile + kNopeSubtiles * kSubtileBytes, rope_keys, {0, task.first_row + tile * kKeyTokens, 0},
             full);
  }

  __device__ void load_values(const Task& task, int tile, const Stage& to) const {
    load_head<kValueSubtiles>(values, task, tile, to, kValueSubtiles);
  }

  __device__ void rotate_queries(const Task& task, uint8_t* tile, int thread) const {
    constexpr int kRowVectors = kMlaRopeDim / Float8::kSize;
#pragma unroll 1
    for (int row = thread / kRowVectors; row < task.token_count;
         row += flash::kRotatingThreads / kRowVectors) {
      uint8_t* at = tile + kNopeSubtiles * flash::kQuerySubtileBytes + swizzled(row, thread % kRowVectors);
      store_16_bytes(at, rotate_pairs(load_16_bytes(at), rotary + (task.first_token + row) * kMlaRopeDim,
                                      thread % kRowVectors * Float8::kSize));
    }
  }

  /// Where the masks of the lane's upper row start, in halves of words.
  __device__ uint32_t masks_of(const Task& task) const {
    return ((task.first_token + Result::first_row()) * MaskBit::kTileWords + threadIdx.x % kWarp) * 2;
  }

  /// Loads a tile's bits, and moves on to the next tile. Rows past a task's last get any bits.
  __device__ void load_masks(uint32_t& place, uint32_t (&bits)[2]) const {
    constexpr int kTokenHalves = 2 * MaskBit::kTileWords;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint16_t* from = masks + min(place + 8 * row * kTokenHalves, last_mask + place % 2);
      bits[row] = kKeyTokens == kContextAlignment ? *reinterpret_cast<const uint32_t*>(from) : *from;
    }
    place =
        kKeyTokens == kContextAlignment || place % 2 == 1 ? (place & ~1U) + tokens * kTokenHalves : place + 1;
  }

  /// Merges in what earlier chunks left, and stores the result or leaves it for the next chunk.
  __device__ void finish(const Task& task, const Result& result) const {
    float totals[] = {result.softmax.total(0), result.softmax.total(1)};
    if (task.has_earlier_keys || task.has_later_keys()) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        carry_over(task, result.sums, half, result.softmax.reference[half], totals[half]);
    }
    if (!task.has_later_keys()) result.store(*this, task, totals);
  }

  template <int kSubtiles>
  __device__ Mbarrier& load_head(const CUtensorMap& map, const Task& task, int tile, const Stage& to,
                                 int subtiles) const {
    Mbarrier& full = to.acquire(*this);
    full.arrive_expect_tx(subtiles * kSubtileBytes);
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      tma_load(to.tile + subtile * kSubtileBytes, map,
               {(task.head * kSubtiles + subtile) * kTileRowBytes, task.first_row + tile * kKeyTokens, 0},
               full);
    }
    return full;
  }

  /// For one of the lane's two rows. A partial row keeps its channels in the order of the lanes' registers.
  __device__ void carry_over(const Task& task, typename Result::Sums& sums, int half, float reference,
                             float& total) const {
    const int lane = threadIdx.x % kWarp;
    const int row = Result::first_row() + lane / 4 + 8 * half;
    const int64_t head_row = int64_t{task.first_token + row} * attention.heads + task.head;
    float4* partial = partial_sums + head_row * (kValueDim / 4) + lane % 4;
    const auto sum = [&](int vector, int i) -> float& {
      return sums[vector / 8][vector % 8 * 8 + i / 2 * 4 + 2 * half + i % 2];
    };
    if (task.has_earlier_keys && row < task.token_count) {
      const float2 earlier = partial_softmax[head_row];
      const float higher = fmaxf(reference, earlier.x);
      const float own = fast_exp2(reference - higher);
      const float other = fast_exp2(earlier.x - higher);
#pragma unroll
      for (int vector = 0; vector < kValueDim / 16; ++vector) {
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
      for (int vector = 0; vector < kValueDim / 16; ++vector)
        partial[4 * vector] = {sum(vector, 0), sum(vector, 1), sum(vector, 2), sum(vector, 3)};
      if (lane % 4 == 0) partial_softmax[head_row] = {reference, total};
    }
  }
};

template <int kNopeDim, int kValueDim>
void launch_chunk(const Queue& queue, const ChunkArguments& a) {
  if (a.masks != nullptr)
    return flash::launch_attention(queue, ExpandedChunk<kNopeDim, kValueDim, true>{a}, a.tokens);
  flash::launch_attention(queue, ExpandedChunk<kNopeDim, kValueDim, false>{a}, a.tokens);
}

}  // namespace

void expanded_mla(const Queue& queue, const ExpandedMla& op) {
  const Batch& batch = op.chunk.batch;
  const int heads = extent(op.partial_softmax, 1) / 2;
  const int nope_dim = extent(op.keys, 1) / heads;
  const int value_dim = extent(op.values, 1) / heads;
  require(has_expanded_kernel(nope_dim, value_dim), "no kernel expands heads of ", nope_dim, " and ",
          value_dim);
  const auto key_tiles_of = [&](const Tensor& rows) {
    return tma_descriptor({rows.data(), rows.size(1) * 2, rows.stride(0) * 2, rows.size(0)},
                          key_tokens_for(value_dim));
  };
  const Attention attention{.spans = batch.spans.data<Span>(),
                            .span_count = batch.span_count(),
                            .heads = heads,
                            .kv_heads = heads,
                            .skipped_tokens = batch.skipped_tokens,
                            .log2_scale = op.scale * kLog2E};
  const ChunkArguments arguments{flash::Arguments::of(queue, attention, op.queries, {op.out, op.out_scales},
                                                      {op.chunk.first_key, op.chunk.rows}),
                                 key_tiles_of(op.keys),
                                 key_tiles_of(op.rope_keys),
                                 key_tiles_of(op.values),
                                 op.rotary.data<float>(),
                                 op.partial_sums.data<float4>(),
                                 op.partial_softmax.data<float2>(),
                                 op.masks.data<uint16_t>(),
                                 static_cast<uint32_t>(op.masks ? op.masks.bytes() / 2 - 2 : 0),
                                 batch.token_count};
  if (value_dim == kMlaExpandedDim) return launch_chunk<kMlaExpandedDim, kMlaExpandedDim>(queue, arguments);
  launch_chunk<kGlmNopeDim, kGlmValueDim>(queue, arguments);
}

}  // namespace shunter::cuda
