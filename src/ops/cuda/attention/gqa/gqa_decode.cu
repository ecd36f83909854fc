// GQA decode over the paged cache. Keys and values go from memory straight to registers, and up to 16 rows of
// (token, query head) of a KV head share one MMA. A second kernel combines the split-KV partials.

#include <algorithm>

#include "ops/cuda/attention/split_kv.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

namespace shunter::cuda {
namespace {

constexpr int kTaskRows = 16;
constexpr int kTileTokens = 16;
constexpr int kMaxWarpChannels = 128;  // A warp has registers for no more.
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlocksPerSm = 2;
constexpr int kCombineWarps = 4;
static_assert(kMaxHeadsPerKvHead <= kTaskRows);

/// A split-KV partial: softmax-weighted sums over some of the keys, not yet divided by the total weight.
template <int kHeadDim>
struct Partial {
  // The padding avoids bank conflicts.
  float4 sums[kTaskRows][std::max(kHeadDim, kMaxWarpChannels) / 4 + 1];
  float2 peak_and_total[kTaskRows];
};

/// How a block's warps share a step along the sequence. A team takes a run of tokens, and each of its warps a
/// part of the channels.
template <int kDim, typename CacheElement>
struct Layout {
  using Element = CacheElement;
  static constexpr int kHeadDim = kDim;
  static constexpr int kWarpChannels = std::min(kHeadDim, kMaxWarpChannels);
  static constexpr int kTeamWarps = kHeadDim / kWarpChannels;
  static constexpr int kTeams = kWarps / kTeamWarps;
  static constexpr int kTiles = kIsFp8<Element> ? 2 : 1;  // FP8 takes two, to keep as many bytes in flight.
  static constexpr int kRunTokens = kTiles * kTileTokens;
  static constexpr int kStepTokens = kTeams * kRunTokens;

  __device__ static int team() { return threadIdx.x / kWarp / kTeamWarps; }
  __device__ static int first_channel() { return threadIdx.x / kWarp % kTeamWarps * kWarpChannels; }
};

struct Arguments : AttentionInputs {
  int width;  // The tokens in a span.
  int blocks;
  void* partials;  // [blocks][2]: for the ranges that the start and the end of a block's share split.

  __device__ int group() const { return attention.heads / attention.kv_heads; }
  __device__ int tasks_of_kv_head() const { return attention.span_tasks / attention.kv_heads; }
  template <int kHeadDim>
  __device__ Partial<kHeadDim>& partial(int block, bool starts_there) const {
    return static_cast<Partial<kHeadDim>*>(partials)[2 * block + starts_there];
  }
};

/// A task's rows, which are some of a KV head's pairs of (token, query head). Without drafts they are all.
template <bool kDrafts>
struct Rows {
  int group;
  int kv_head;
  int first;
  int count;

  __device__ Rows(const Arguments& a, int task)
      : group(a.group()),
        kv_head(kDrafts ? task / a.tasks_of_kv_head() : task),
        first(kDrafts ? task % a.tasks_of_kv_head() * kTaskRows : 0),
        count(kDrafts ? min(a.width * group - first, kTaskRows) : group) {}

  /// The row's token, counted from the span's first.
  __device__ int token(int row) const { return kDrafts ? (first + row) / group : 0; }
  __device__ int head(int row) const { return kv_head * group + first + row - token(row) * group; }
};

/// Adds the products of the team's other warp, so that both get the same scores.
template <int kCount>
__device__ void add_other_channels(float (&products)[kCount][4]) {
  __shared__ float4 of_threads[kCount][kThreads];
  const auto sync_warps = [] { named_barrier_sync<2 * kWarp>(1 + threadIdx.x / (2 * kWarp)); };
  sync_warps();  // The other warp may still be reading the last ones.
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    of_threads[i][threadIdx.x] = {products[i][0], products[i][1], products[i][2], products[i][3]};
  sync_warps();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float4 other = of_threads[i][threadIdx.x ^ kWarp];
    products[i][0] += other.x;
    products[i][1] += other.y;
    products[i][2] += other.z;
    products[i][3] += other.w;
  }
}

/// Channel j of the eight that each of two tokens has here, as a pair of BF16.
__device__ uint32_t channel_of(const uint4& first, const uint4& second, int j) {
  return __byte_perm(word_of(first, j / 2), word_of(second, j / 2), j % 2 == 0 ? 0x5410 : 0x7632);
}

__device__ uint32_t channel_of(const uint2& first, const uint2& second, int j) {
  return bf16_pair_of(j < 4 ? uint2{first.x, second.x} : uint2{first.y, second.y}, j % 4, 4 + j % 4);
}

/// Merges two loads, each of which is zero where the other has a value.
__device__ void overlay(uint2& a, uint2 b) { a = {a.x | b.x, a.y | b.y}; }
__device__ void overlay(uint4& a, uint4 b) { a = {a.x | b.x, a.y | b.y, a.z | b.z, a.w | b.w}; }
template <typename Element, int kCount>
__device__ void overlay(Element (&a)[kCount], const Element (&b)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) overlay(a[i], b[i]);
}

// One warp attends to its runs of pages [first_page, end_page).
template <typename L, bool kDrafts>
__device__ void attend_pages(const Arguments& a, const Span& span, const Rows<kDrafts>& rows, int first_page,
                             int end_page, Partial<L::kHeadDim>& out) {
  using Element = typename L::Element;
  using ValueVector = std::conditional_t<kIsFp8<Element>, uint2, uint4>;
  constexpr int kHeadDim = L::kHeadDim;
  constexpr int kKeyVectorSize = 16 / sizeof(Element);
  constexpr int kQueryVectors = L::kWarpChannels / 32;
  constexpr int kQueriesOfKey = kKeyVectorSize / 8;  // The query vectors that one key vector meets.
  constexpr int kValueVectors = L::kWarpChannels / 64;
  const int g = threadIdx.x % kWarp / 4;
  const int t = threadIdx.x % 4;
  const auto* all_keys = static_cast<const Element*>(a.keys);
  const auto* all_values = static_cast<const Element*>(a.values);

  // A step is named by its first position. This warp's run lies `offset_in_page` into `page_of` it.
  const int end = end_page * kPageTokens;
  const int run_offset = L::team() * L::kRunTokens;
  const auto page_of = [&](unsigned step) -> int {
    return step / kPageTokens + (L::kStepTokens > kPageTokens ? run_offset / kPageTokens : 0);
  };
  const auto offset_in_page = [&](unsigned step) -> int {
    return L::kStepTokens == kPageTokens ? run_offset : (step + run_offset) % kPageTokens;
  };
  const auto page_row = [&](int step) { return cache_row(a.attention, span, rows.kv_head, page_of(step)); };
  const auto live_tokens = [&](int step) {
    return page_of(step) < end_page ? span.length - step - run_offset : 0;
  };

  // Keys: tokens g and g + 8 of each tile. Values: the four whose weights this lane gets from the first
  // product. Those outside tokens [from, to) of the run are zeros.
  using Keys = uint4[2 * L::kTiles][kQueryVectors / kQueriesOfKey];
  using Values = ValueVector[4 * L::kTiles][kValueVectors];
  const auto token_of = [&](int i) { return i / 2 * 8 + 2 * t + i % 2; };
  const auto load_keys = [&](Keys& keys, int step, int64_t row, int to, int from = 0) {
#pragma unroll
    for (int i = 0; i < 2 * L::kTiles; ++i) {
      const int token = g + 8 * i;
      const Element* place = all_keys + (row + offset_in_page(step) + token) * kHeadDim + L::first_channel() +
                             t * kKeyVectorSize;
#pragma unroll
      for (int v = 0; v < kQueryVectors / kQueriesOfKey; ++v)
        keys[i][v] = token >= from && token < to ? stream_16_bytes(place + v * 4 * kKeyVectorSize) : uint4{};
    }
  };
  const auto load_values = [&](Values& values, int step, int64_t row, int to, int from = 0) {
#pragma unroll
    for (int i = 0; i < 4 * L::kTiles; ++i) {
      const int token = token_of(i);
      const Element* place =
          all_values + (row + offset_in_page(step) + token) * kHeadDim + L::first_channel() + g * 8;
#pragma unroll
      for (int v = 0; v < kValueVectors; ++v)
        values[i][v] = token >= from && token < to ? stream_8_elements(place + v * 64) : ValueVector{};
    }
  };

  // Only the span's own tokens need the PDL wait. They go to registers of their own, since a second load to a
  // register would wait for the first.
  const int first_step = first_page * kPageTokens;
  const int64_t first_row = page_row(first_step);
  int64_t next_row = page_row(first_step + L::kStepTokens);
  const int old_tokens = live_tokens(first_step) - a.width;
  Keys keys, new_keys;
  Values values, new_values;
  load_keys(keys, first_step, first_row, old_tokens);
  load_values(values, first_step, first_row, old_tokens);
  pdl_wait();

  uint4 queries[2][kQueryVectors] = {};
  int later_tokens[2] = {};  // The number of the span's tokens that the causal mask hides from the row.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = g + 8 * half;
    if (row >= rows.count) continue;
    if (kDrafts) later_tokens[half] = a.width - 1 - rows.token(row);
    const Bf16* from = a.queries + (span.first_token + rows.token(row)) * a.query_stride +
                       rows.head(row) * kHeadDim + L::first_channel();
#pragma unroll
    for (int v = 0; v < kQueryVectors; ++v)
      queries[half][v] =
          load_16_bytes(from + (v / kQueriesOfKey * 4 + t) * kKeyVectorSize + v % kQueriesOfKey * 8);
  }
  load_keys(new_keys, first_step, first_row, live_tokens(first_step), old_tokens);
  load_values(new_values, first_step, first_row, live_tokens(first_step), old_tokens);
  overlay(keys, new_keys);
  overlay(values, new_values);

  OnlineSoftmax softmax;
  float sums[kValueVectors][8][4] = {};  // [v][j][i]: the warp's channel 64v + 16t + 8 * (i % 2) + j
  const auto attend_step = [&](int step, bool is_last) {
    const int64_t row_after_next = is_last ? 0 : page_row(step + 2 * L::kStepTokens);
    float products[2 * L::kTiles][4] = {};
#pragma unroll
    for (int v = 0; v < kQueryVectors; ++v) {
      const uint4& lower = queries[0][v];
      const uint4& upper = queries[1][v];
#pragma unroll
      for (int i = 0; i < 2 * L::kTiles; ++i) {
        const uint4& loaded = keys[i][v / kQueriesOfKey];
        const uint4 key = kIsFp8<Element> ? bf16_half_of(loaded, v % 2) : loaded;
        mma_bf16(products[i], {lower.x, upper.x, lower.y, upper.y}, key.x, key.y);
        mma_bf16(products[i], {lower.z, upper.z, lower.w, upper.w}, key.z, key.w);
      }
    }
    if (!is_last) load_keys(keys, step + L::kStepTokens, next_row, live_tokens(step + L::kStepTokens));
    if constexpr (L::kTeamWarps > 1) add_other_channels(products);

    float scores[8 * L::kTiles];
#pragma unroll
    for (int i = 0; i < 8 * L::kTiles; ++i) {
      const bool visible = token_of(i / 4 * 2 + i % 2) < live_tokens(step) - later_tokens[i / 2 % 2];
      scores[i] = visible ? products[i / 4][i % 4] : -INFINITY;
    }
    softmax.update(scores, a.attention.log2_scale);
#pragma unroll
    for (int tile = 0; tile < L::kTiles; ++tile) {
      const uint4 probs = as_operand(scores + 8 * tile);
#pragma unroll
      for (int v = 0; v < kValueVectors; ++v) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const auto of_pair = [&](int i) {
            return channel_of(values[4 * tile + i][v], values[4 * tile + i + 1][v], j);
          };
          if (tile == 0) softmax.rescale(sums[v][j]);
          mma_bf16(sums[v][j], probs, of_pair(0), of_pair(2));
        }
      }
    }
    if (!is_last) load_values(values, step + L::kStepTokens, next_row, live_tokens(step + L::kStepTokens));
    next_row = row_after_next;
  };
  // The last step has code of its own, without loads, since with a short context it is the only one.
  int step = first_step;
  for (; step + L::kStepTokens < end; step += L::kStepTokens) attend_step(step, false);
  attend_step(step, true);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax.total(half);
    if (g + 8 * half >= rows.count) continue;
    if (t == 0 && L::first_channel() == 0) out.peak_and_total[g + 8 * half] = {softmax.peak[half], total};
    float4* quads = out.sums[g + 8 * half] + L::first_channel() / 4;
#pragma unroll
    for (int quad = 0; quad < 4 * kValueVectors; ++quad) {
      const auto sum = [&](int j) { return sums[quad / 4][quad % 2 * 4 + j][2 * half + quad / 2 % 2]; };
      quads[quad / 4 * 16 + 4 * t + quad % 4] = {sum(0), sum(1), sum(2), sum(3)};
    }
  }
}

template <typename L, bool kDrafts>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) gqa_decode_kernel(Arguments a) {
  constexpr int kQuads = L::kHeadDim / 4;
  __shared__ Partial<L::kHeadDim> of_teams[L::kTeams];
  if (a.attention.span_count * a.width <= kMaxGemvTokens) pdl_trigger();
  const int length = total_pages(a.attention, a.attention.span_count);
  const int share = ceil_div(length, a.blocks);
  // Little work goes to the last blocks, since the first go in pairs to SMs that the last kernel left idle.
  const int block = a.blocks - 1 - blockIdx.x;
  const int end = min((block + 1) * share, length);
  // Block 0 always has work, so the kernel as a whole does a PDL wait.
  for (int place = block * share; place < end;) {
    const PageRange range = range_at(a.attention, place);
    const Rows<kDrafts> rows(a, range.task);
    const int stop = min(end, range.end);
    attend_pages<L>(a, range.span, rows, place - range.begin, stop - range.begin, of_teams[L::team()]);
    __syncthreads();

    auto& of_block = a.partial<L::kHeadDim>(block, place == range.begin);
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < rows.count * kQuads; i += kThreads) {
      const int row = i / kQuads;
      const int quad = i % kQuads;
      Combined combined;
      for (const auto& part : of_teams) combined.peak = fmaxf(combined.peak, part.peak_and_total[row].x);
      for (const auto& part : of_teams)
        combined.add_below_peak(part.sums[row][quad], part.peak_and_total[row]);
      if (place == range.begin && stop == range.end) {
        const int64_t token = range.span.first_token + rows.token(row);
        combined.store(a.attention.out + (token * a.attention.heads + rows.head(row)) * L::kHeadDim +
                       4 * quad);
      } else {
        of_block.sums[row][quad] = combined.sums;
        if (quad == 0) of_block.peak_and_total[row] = {combined.peak, combined.total};
      }
    }
    __syncthreads();
    place = stop;
  }
}

// Blocks: x over spans, y over a span's (token, head) and their channels. A warp divides the partials of its
// channels among `kWays` sets of lanes, and each lane holds four channels.
template <int kHeadDim, int kWays>
__global__ void __launch_bounds__(kCombineWarps* kWarp) gqa_combine_kernel(Arguments a) {
  constexpr unsigned kLanes = kWarp / kWays;
  constexpr unsigned kRowWarps = ceil_div(kHeadDim / 4, kLanes);
  constexpr int kAtOnce = kWays == 1 ? 3 : 5;
  pdl_trigger();
  const unsigned warp = blockIdx.y * kCombineWarps + threadIdx.x / kWarp;
  const int span_row = min(static_cast<int>(warp / kRowWarps), a.width * a.attention.heads - 1);
  const int quad = min(warp % kRowWarps * kLanes + threadIdx.x % kLanes, kHeadDim / 4 - 1);
  const int share = ceil_div(total_pages(a.attention, a.attention.span_count), a.blocks);
  const int head = span_row % a.attention.heads;
  const int row_of_kv_head = span_row / a.attention.heads * a.group() + head % a.group();
  const PageRange range =
      range_of(a.attention, a.attention.spans[blockIdx.x], total_pages(a.attention, blockIdx.x),
               head / a.group() * a.tasks_of_kv_head() + row_of_kv_head / kTaskRows);
  const int row = row_of_kv_head % kTaskRows;
  const int first_block = range.begin / share;
  const int last_block = (range.end - 1) / share;
  Bf16* const out = a.attention.out +
                    (int64_t{range.span.first_token} * a.attention.heads + span_row) * kHeadDim + 4 * quad;
  const int way = threadIdx.x % kWarp / kLanes;
  pdl_wait();
  if (first_block == last_block) return;

  Combined combined;
#pragma unroll 1
  for (int first = first_block + way; first <= last_block; first += kAtOnce * kWays) {
    float4 sums[kAtOnce];
    float2 peaks_and_totals[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int block = min(first + i * kWays, last_block);
      const auto& part = a.partial<kHeadDim>(block, block == first_block);
      sums[i] = part.sums[row][quad];
      peaks_and_totals[i] = part.peak_and_total[row];
    }
    float peak = combined.peak;
    for (const float2& part : peaks_and_totals) peak = fmaxf(peak, part.x);
    combined.raise_peak(peak);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kWays <= last_block) combined.add_below_peak(sums[i], peaks_and_totals[i]);
    }
  }
  if constexpr (kWays > 1) combined.combine_ways<kLanes>();
  if (way == 0) combined.store(out);  // Lanes and warps past the end repeat the last one's work.
}

}  // namespace

int64_t gqa_decode_scratch_bytes(int sm_count) {
  return 2 * sizeof(Partial<kMaxHeadDim>) * kBlocksPerSm * sm_count;
}

void gqa_decode(const Queue& queue, const Gqa& op, void* scratch) {
  const int width = op.batch.decode_width;
  // A single token's blocks all start beside the previous kernel, and leave half as many partials.
  const int blocks_per_sm = op.batch.decode_count * width == 1 ? 1 : kBlocksPerSm;
  const Arguments a{AttentionInputs::of(op, kTaskRows), width, blocks_per_sm * queue.sm_count, scratch};
  const Attention& attention = a.attention;
  // Lengths are known only on the device, so this goes by the usual number of splits.
  const bool has_many_splits = a.blocks >= 4 * attention.span_count * attention.span_tasks;
  with_format_of(op.cache, [&]<int kHeadDim, typename Element>() {
    using L = Layout<kHeadDim, Element>;
    launch(queue, width > 1 ? gqa_decode_kernel<L, true> : gqa_decode_kernel<L, false>,
           {.blocks = dim3(a.blocks), .threads = kThreads}, a);
    const int warps = width * attention.heads * ceil_div(kHeadDim / 4, has_many_splits ? kWarp / 4 : kWarp);
    launch(queue, has_many_splits ? gqa_combine_kernel<kHeadDim, 4> : gqa_combine_kernel<kHeadDim, 1>,
           {.blocks = dim3(attention.span_count, ceil_div(warps, kCombineWarps)),
            .threads = kCombineWarps * kWarp,
            .max_carveout = true},
           a);
  });
}

}  // namespace shunter::cuda
