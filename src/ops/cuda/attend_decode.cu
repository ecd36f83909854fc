// Decode attention over the paged cache. Keys and values go from memory straight to registers, and all query
// heads of a KV head share one tensor-core instruction. A second kernel joins the sequences that were cut
// between blocks.

#include <algorithm>

#include "ops/cuda/attention.cuh"
#include "ops/cuda/page_line.cuh"

namespace shunter::cuda {
namespace {

constexpr int kWarpTokens = 16;
constexpr int kWarps = kPageTokens / kWarpTokens;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlocksPerSm = 2;
constexpr int kMostJoiningWarps = 16;

/// Softmax-weighted sums over some of the keys, not yet divided by the total weight.
struct Partial {
  float4 sums[kMaxHeadsPerKvHead][kMaxHeadDim / 4 + 1];  // The spare vector spreads rows over the banks.
  float2 peak_and_total[kMaxHeadsPerKvHead];
};

struct Arguments {
  Attention attention;
  const Bf16* queries;
  int64_t query_stride;
  const Bf16* keys;
  const Bf16* values;
  int blocks;
  Partial* partials;  // [blocks][2]: of the stretches that the start and the end of a block's share cut.

  __device__ int group() const { return attention.heads / attention.kv_heads; }
  __device__ Partial& partial(int block, bool starts_there) const {
    return partials[2 * block + starts_there];
  }
  /// The first of the stretch's query heads, counted over all tokens.
  __device__ int64_t head_row(const Stretch& stretch) const {
    return int64_t{stretch.span.first_token} * attention.heads + stretch.kv_head * group();
  }
};

// One warp attends to its 16 tokens of each of pages [first_page, end_page).
template <int kHeadDim>
__device__ void attend_pages(const Arguments& a, const Stretch& stretch, int first_page, int end_page,
                             Partial& out) {
  constexpr int kKeyVectors = kHeadDim / 32;
  constexpr int kValueVectors = kHeadDim / 64;
  const int group = a.group();
  const int g = threadIdx.x % kWarp / 4;
  const int t = threadIdx.x % 4;
  const int warp_offset = threadIdx.x / kWarp * kWarpTokens;

  // Keys: tokens g and g + 8. Values: the four tokens whose weights this lane gets from the first product.
  uint4 keys[2][kKeyVectors];
  uint4 values[4][kValueVectors];
  const auto token_of = [&](int i) { return i / 2 * 8 + 2 * t + i % 2; };
  const auto live_tokens = [&](int page) {
    return page < end_page ? stretch.span.length - page * kPageTokens - warp_offset : 0;
  };
  const auto load_keys = [&](int page, int64_t row) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Bf16* from = a.keys + (row + warp_offset + g + 8 * i) * kHeadDim + t * 8;
#pragma unroll
      for (int v = 0; v < kKeyVectors; ++v)
        keys[i][v] = g + 8 * i < live_tokens(page) ? stream_16_bytes(from + v * 32) : uint4{};
    }
  };
  const auto load_values = [&](int page, int64_t row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Bf16* from = a.values + (row + warp_offset + token_of(i)) * kHeadDim + g * 8;
#pragma unroll
      for (int v = 0; v < kValueVectors; ++v)
        values[i][v] = token_of(i) < live_tokens(page) ? stream_16_bytes(from + v * 64) : uint4{};
    }
  };

  const int64_t first_row = cache_row(a.attention, stretch, first_page);
  int64_t next_row = cache_row(a.attention, stretch, first_page + 1);
  if (threadIdx.x < 2) {  // Safe before the wait: a later write goes through L2 too.
    prefetch_to_l2((threadIdx.x == 0 ? a.keys : a.values) + first_row * kHeadDim,
                   kPageTokens * kHeadDim * sizeof(Bf16));
  }
  await_inputs();

  uint4 queries[2][kKeyVectors] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (g + 8 * half >= group) continue;
    const Bf16* from = a.queries + stretch.span.first_token * a.query_stride +
                       (stretch.kv_head * group + g + 8 * half) * kHeadDim;
#pragma unroll
    for (int v = 0; v < kKeyVectors; ++v) queries[half][v] = load_16_bytes(from + v * 32 + t * 8);
  }
  load_keys(first_page, first_row);
  load_values(first_page, first_row);

  RunningSoftmax softmax;
  float sums[kValueVectors][8][4] = {};  // [v][j][i]: channel 64v + 16t + 8 * (i % 2) + j
  for (int page = first_page; page < end_page; ++page) {
    const int64_t row_after_next = cache_row(a.attention, stretch, page + 2);
    float products[2][4] = {};
#pragma unroll
    for (int v = 0; v < kKeyVectors; ++v) {
      const uint4& lower = queries[0][v];
      const uint4& upper = queries[1][v];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        mma_bf16(products[i], {lower.x, upper.x, lower.y, upper.y}, keys[i][v].x, keys[i][v].y);
        mma_bf16(products[i], {lower.z, upper.z, lower.w, upper.w}, keys[i][v].z, keys[i][v].w);
      }
    }
    load_keys(page + 1, next_row);

    float scores[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scores[i] = token_of(i / 4 * 2 + i % 2) < live_tokens(page) ? products[i / 4][i % 4] : -INFINITY;
    softmax.absorb(scores, a.attention.log2_scale);
    const uint4 weights = as_operand(scores);
#pragma unroll
    for (int v = 0; v < kValueVectors; ++v) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const auto channel_of_pair = [&](int i) {
          return __byte_perm(word_of(values[i][v], j / 2), word_of(values[i + 1][v], j / 2),
                             j % 2 == 0 ? 0x5410 : 0x7632);
        };
        softmax.correct(sums[v][j]);
        mma_bf16(sums[v][j], weights, channel_of_pair(0), channel_of_pair(2));
      }
    }
    load_values(page + 1, next_row);
    next_row = row_after_next;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax.total(half);
    if (g + 8 * half >= group) continue;
    if (t == 0) out.peak_and_total[g + 8 * half] = {softmax.peak[half], total};
#pragma unroll
    for (int quad = 0; quad < 4 * kValueVectors; ++quad) {
      const auto sum = [&](int j) { return sums[quad / 4][quad % 2 * 4 + j][2 * half + quad / 2 % 2]; };
      out.sums[g + 8 * half][quad / 4 * 16 + 4 * t + quad % 4] = {sum(0), sum(1), sum(2), sum(3)};
    }
  }
}

template <int kHeadDim>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) decode_kernel(Arguments a) {
  constexpr int kQuads = kHeadDim / 4;
  __shared__ Partial of_warps[kWarps];
  const int length = line_length(a.attention, a.attention.span_count);
  const int share = ceil_div(length, a.blocks);
  const int end = min((static_cast<int>(blockIdx.x) + 1) * share, length);
  // Block 0 always has work, so the kernel as a whole awaits its inputs.
  for (int place = blockIdx.x * share; place < end;) {
    const Stretch stretch = stretch_at(a.attention, place);
    const int stop = min(end, stretch.end);
    attend_pages<kHeadDim>(a, stretch, place - stretch.begin, stop - stretch.begin,
                           of_warps[threadIdx.x / kWarp]);
    __syncthreads();

    Partial& of_block = a.partial(blockIdx.x, place == stretch.begin);
    for (int i = threadIdx.x; i < a.group() * kQuads; i += kThreads) {
      Merged merged;
      for (const Partial& part : of_warps)
        merged.add(part.sums[i / kQuads][i % kQuads], part.peak_and_total[i / kQuads]);
      if (place == stretch.begin && stop == stretch.end) {
        merged.store(a.attention.out + a.head_row(stretch) * kHeadDim + 4 * i);
      } else {
        of_block.sums[i / kQuads][i % kQuads] = merged.sums;
        if (i % kQuads == 0) of_block.peak_and_total[i / kQuads] = {merged.peak, merged.total};
      }
    }
    __syncthreads();
    place = stop;
  }
}

// Blocks: x over spans, y over query heads. Threads: x over fours of channels, y over the partials.
__global__ void __launch_bounds__(kMostJoiningWarps* kWarp) join_kernel(Arguments a, int head_dim) {
  extern __shared__ Merged of_warps[][kWarp];
  const int share = ceil_div(line_length(a.attention, a.attention.span_count), a.blocks);
  const int span_begin = line_length(a.attention, blockIdx.x);
  const Stretch stretch = stretch_of(a.attention.spans[blockIdx.x], span_begin, blockIdx.y / a.group());
  const int head = blockIdx.y % a.group();
  const int first_block = stretch.begin / share;
  const int last_block = (stretch.end - 1) / share;
  await_inputs();
  if (first_block == last_block) return;

  Merged merged;
  for (int block = first_block + threadIdx.y; block <= last_block; block += blockDim.y) {
    const Partial& part = a.partial(block, block == first_block);
    merged.add(part.sums[head][threadIdx.x], part.peak_and_total[head]);
  }
  of_warps[threadIdx.y][threadIdx.x] = merged;
  __syncthreads();
  if (threadIdx.y > 0 || threadIdx.x >= head_dim / 4) return;
#pragma unroll 4
  for (unsigned warp = 1; warp < blockDim.y; ++warp) {
    const Merged& other = of_warps[warp][threadIdx.x];
    merged.add(other.sums, {other.peak, other.total});
  }
  merged.store(a.attention.out + (a.head_row(stretch) + head) * head_dim + 4 * threadIdx.x);
}

}  // namespace

int64_t attend_decode_scratch_bytes(int sm_count) { return 2 * sizeof(Partial) * kBlocksPerSm * sm_count; }

void attend_decode(const Queue& queue, const Attend& op, void* scratch) {
  const Attention attention = Attention::of(op, 0, op.batch.decode_count);
  const int head_dim = extent(op.cache.keys, 3);
  const Arguments a{.attention = attention,
                    .queries = op.queries.data<Bf16>(),
                    .query_stride = op.queries.stride(0),
                    .keys = op.cache.keys.data<Bf16>(),
                    .values = op.cache.values.data<Bf16>(),
                    .blocks = kBlocksPerSm * queue.sm_count,
                    .partials = static_cast<Partial*>(scratch)};
  launch(queue, head_dim == 64 ? decode_kernel<64> : decode_kernel<128>,
         {.blocks = dim3(a.blocks), .threads = kThreads}, a);
  // Lengths are known only on the device, so this allows for the usual number of cuts, and at least a few.
  const int warps = std::clamp(a.blocks / (attention.span_count * attention.kv_heads), 2, kMostJoiningWarps);
  launch(queue, join_kernel,
         {.blocks = dim3(attention.span_count, attention.heads),
          .threads = dim3(kWarp, warps),
          .shared_bytes = warps * kWarp * static_cast<int>(sizeof(Merged))},
         a, head_dim);
}

}  // namespace shunter::cuda
