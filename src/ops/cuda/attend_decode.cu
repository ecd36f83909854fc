// Decode attention over the paged cache. The pages of all sequences and KV heads form one line, cut evenly
// among the blocks on the device, so a captured launch stays balanced at any mix of lengths. Where a cut
// falls inside a sequence, the last block to finish merges the parts. Keys and values go from memory
// straight to registers, and all query heads of a KV head share one tensor-core instruction.

#include "ops/cuda/attention.cuh"

namespace shunter::cuda {
namespace {

constexpr int kWarpTokens = 16;
constexpr int kWarps = kPageTokens / kWarpTokens;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlocksPerSm = 2;

/// Softmax-weighted sums over some of the keys, not yet divided by the total weight.
struct Partial {
  float4 sums[kMaxHeadsPerKvHead][kMaxHeadDim / 4 + 1];  // The spare vector spreads rows over the banks.
  float2 peak_and_total[kMaxHeadsPerKvHead];
};

struct BlockScratch {
  Partial partials[2];  // Of the sequences that are cut by the start and by the end of the block's share.
  int arrivals;         // For the sequence that begins in this block and goes on past it.
};

struct Arguments {
  Attention attention;
  const Bf16* queries;
  int64_t query_stride;
  const Bf16* keys;
  const Bf16* values;
  BlockScratch* scratch;
};

/// Four channels of one head, gathered from partials.
struct Merged {
  float4 sums{};
  float peak = RunningSoftmax::kNothingSeen;
  float total = 0;

  __device__ void add(float4 more, float2 peak_and_total) {
    const float new_peak = fmaxf(peak, peak_and_total.x);
    const float mine = fast_exp2(peak - new_peak);
    const float theirs = fast_exp2(peak_and_total.x - new_peak);
    sums = {sums.x * mine + more.x * theirs, sums.y * mine + more.y * theirs, sums.z * mine + more.z * theirs,
            sums.w * mine + more.w * theirs};
    total = total * mine + peak_and_total.y * theirs;
    peak = new_peak;
  }

  __device__ void store(Bf16* out) const {
    const float inverse = total == 0 ? 0 : 1 / total;
    *reinterpret_cast<uint2*>(out) = {pack_bf16(sums.x * inverse, sums.y * inverse),
                                      pack_bf16(sums.z * inverse, sums.w * inverse)};
  }
};

// Padding counts as one page, so that some block writes its zeros.
__device__ int pages_of(int length) { return max(1, ceil_div(length, kPageTokens)); }

/// One KV head of one sequence, and where its pages lie on the line.
struct Stretch {
  Span span;
  int kv_head;
  int begin;
  int end;
};

__device__ int line_length(const Attention& a) {
  int pages = 0;
  for (int i = threadIdx.x % kWarp; i < a.span_count; i += kWarp) pages += pages_of(a.spans[i].length);
  return __reduce_add_sync(kAllLanes, pages) * a.kv_heads;
}

// `place` must lie on the line.
__device__ Stretch stretch_at(const Attention& a, int place) {
  for (int first = 0, before = 0;; first += kWarp) {
    const int index = first + threadIdx.x % kWarp;
    const int size = index < a.span_count ? pages_of(a.spans[index].length) * a.kv_heads : 0;
    const int end = before + running_sum(size);
    const unsigned beyond = __ballot_sync(kAllLanes, end > place);
    if (beyond != 0) {
      const Span span = a.spans[first + __ffs(beyond) - 1];
      const int span_begin = __shfl_sync(kAllLanes, end - size, __ffs(beyond) - 1);
      const int pages = pages_of(span.length);
      const int kv_head = (place - span_begin) / pages;
      return {span, kv_head, span_begin + kv_head * pages, span_begin + (kv_head + 1) * pages};
    }
    before = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
}

// Where a page of a stretch starts in the cache, in rows.
__device__ int64_t cache_row(const Attention& a, const Stretch& stretch, int page) {
  if (page * kPageTokens >= stretch.span.length) return 0;
  return (int64_t{a.pages[stretch.span.first_page + page]} * a.kv_heads + stretch.kv_head) * kPageTokens;
}

// One warp attends to its 16 tokens of each of pages [first_page, end_page).
template <int kHeadDim>
__device__ void attend_pages(const Arguments& a, const Stretch& stretch, int first_page, int end_page,
                             Partial& out) {
  constexpr int kKeyVectors = kHeadDim / 32;
  constexpr int kValueVectors = kHeadDim / 64;
  const int group = a.attention.heads / a.attention.kv_heads;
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

  uint4 queries[2][kKeyVectors] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (g + 8 * half >= group) continue;
    const Bf16* from = a.queries + stretch.span.first_token * a.query_stride +
                       (stretch.kv_head * group + g + 8 * half) * kHeadDim;
#pragma unroll
    for (int v = 0; v < kKeyVectors; ++v) queries[half][v] = load_16_bytes(from + v * 32 + t * 8);
  }
  const int64_t first_row = cache_row(a.attention, stretch, first_page);
  int64_t next_row = cache_row(a.attention, stretch, first_page + 1);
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

// Merges the warps' partials, and then the blocks' if the stretch was cut. `share` is the pages a block
// takes.
template <int kHeadDim>
__device__ void finish_stretch(const Arguments& a, const Stretch& stretch, int share,
                               const Partial (&of_warps)[kWarps]) {
  constexpr int kQuads = kHeadDim / 4;
  const int group = a.attention.heads / a.attention.kv_heads;
  Bf16* out = a.attention.out +
              (int64_t{stretch.span.first_token} * a.attention.heads + stretch.kv_head * group) * kHeadDim;
  const int first_block = stretch.begin / share;
  const int last_block = (stretch.end - 1) / share;
  const auto partial_of = [&](int block) -> Partial& {
    return a.scratch[block].partials[block == first_block ? 1 : 0];
  };

  for (int i = threadIdx.x; i < group * kQuads; i += kThreads) {
    Merged merged;
    for (const Partial& part : of_warps)
      merged.add(part.sums[i / kQuads][i % kQuads], part.peak_and_total[i / kQuads]);
    if (first_block == last_block) {
      merged.store(out + 4 * i);
    } else {
      partial_of(blockIdx.x).sums[i / kQuads][i % kQuads] = merged.sums;
      if (i % kQuads == 0) partial_of(blockIdx.x).peak_and_total[i / kQuads] = {merged.peak, merged.total};
    }
  }
  __syncthreads();
  if (first_block == last_block) return;

  bool is_last = false;
  if (threadIdx.x == 0) {
    // The count wraps to 0 at the last arrival, ready for the next launch.
    const unsigned others = last_block - first_block;
    __threadfence();
    is_last = atomicInc(reinterpret_cast<unsigned*>(&a.scratch[first_block].arrivals), others) == others;
    __threadfence();
  }
  if (__syncthreads_or(is_last) == 0) return;

  constexpr int kInFlight = 18;
  for (int i = threadIdx.x; i < group * kQuads; i += kThreads) {
    Merged merged;
    for (int block = first_block; block <= last_block; block += kInFlight) {
      float4 sums[kInFlight];
      float2 peak_and_total[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const Partial& part = partial_of(min(block + j, last_block));
        sums[j] = __ldcg(&part.sums[i / kQuads][i % kQuads]);
        peak_and_total[j] = __ldcg(&part.peak_and_total[i / kQuads]);
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (block + j <= last_block) merged.add(sums[j], peak_and_total[j]);
      }
    }
    merged.store(out + 4 * i);
  }
}

template <int kHeadDim>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) decode_kernel(Arguments a) {
  __shared__ Partial of_warps[kWarps];
  const int length = line_length(a.attention);
  const int share = ceil_div(length, static_cast<int>(gridDim.x));
  int place = blockIdx.x * share;
  const int end = min(place + share, length);
  if (place >= end) return;  // Block 0 always has work, so the kernel as a whole still awaits its inputs.

  Stretch stretch = stretch_at(a.attention, place);
  if (threadIdx.x < 2) {
    const int64_t row = cache_row(a.attention, stretch, place - stretch.begin);
    prefetch_to_l2((threadIdx.x == 0 ? a.keys : a.values) + row * kHeadDim,
                   kPageTokens * kHeadDim * sizeof(Bf16));
  }
  await_inputs();

  while (true) {
    const int stop = min(end, stretch.end);
    attend_pages<kHeadDim>(a, stretch, place - stretch.begin, stop - stretch.begin,
                           of_warps[threadIdx.x / kWarp]);
    __syncthreads();
    finish_stretch<kHeadDim>(a, stretch, share, of_warps);
    if (stop == end) return;
    place = stop;
    stretch = stretch_at(a.attention, place);
  }
}

}  // namespace

int64_t attend_decode_scratch_bytes(int sm_count) { return sizeof(BlockScratch) * kBlocksPerSm * sm_count; }

void attend_decode(const Queue& queue, const Attend& op, void* scratch) {
  launch(queue, op.cache.keys.size(3) == 64 ? decode_kernel<64> : decode_kernel<128>,
         {.blocks = dim3(kBlocksPerSm * queue.sm_count), .threads = kThreads},
         Arguments{.attention = Attention::of(op, 0, op.batch.decode_count),
                   .queries = op.queries.data<Bf16>(),
                   .query_stride = op.queries.stride(0),
                   .keys = op.cache.keys.data<Bf16>(),
                   .values = op.cache.values.data<Bf16>(),
                   .scratch = static_cast<BlockScratch*>(scratch)});
}

}  // namespace shunter::cuda
