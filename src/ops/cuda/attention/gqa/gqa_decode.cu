// GQA decode over the paged cache. One warp of a block streams its pages into shared memory with TMA, without
// a pause between sequences. Four more attend to them, with up to 16 rows of (token, query head) of a KV head
// in one MMA. A second kernel combines the split-KV partials.

#include <algorithm>

#include "ops/cuda/attention/gqa/gqa_tasks.cuh"
#include "ops/cuda/ptx/pipeline.cuh"
#include "ops/elementwise.h"

namespace shunter::cuda {
namespace {

using namespace gqa_tasks;

constexpr int kWarps =
    4;  // That attend. Each scores a quarter of a page, and sums a quarter of the channels.
constexpr int kWarpTokens = kPageTokens / kWarps;
constexpr int kMostTokensToTriggerEarly = 16;
constexpr int kRingBytes = 96 << 10;  // So that two blocks fit an SM, or one beside a GEMM's.

/// A stage holds one KV head's keys or values of a page, in swizzled rows of 128 bytes. A token is one row of
/// each of several subtiles, or half a row.
template <int kDim, typename CacheElement>
struct Layout {
  using Element = CacheElement;
  static constexpr int kHeadDim = kDim;
  static constexpr int kTokenBytes = kHeadDim * sizeof(Element);
  static constexpr int kStageBytes = kPageTokens * kTokenBytes;
  static constexpr int kStages = kRingBytes / kStageBytes;
  static constexpr int kMaxBlocksPerSm = kHeadDim < kMaxHeadDim ? 2 : 1;  // Registers set this.
  static constexpr int kSubtiles = std::max(kTokenBytes / kTileRowBytes, 1);
  static constexpr int kSubtileBytes = kStageBytes / kSubtiles;
  static constexpr int kSubtileRows = kSubtileBytes / kTileRowBytes;

  /// Where a chunk of 16 bytes of a token lies in the stage.
  __device__ static int offset(int token, int chunk) {
    if (kTokenBytes < kTileRowBytes) return swizzled(token / 2, token % 2 * 4 + chunk);
    return chunk / 8 * kSubtileBytes + swizzled(token, chunk % 8);
  }
};

/// Each has the keys' map and then the values'.
struct CacheMaps {
  CUtensorMap pages[2];
  CUtensorMap quarters[2];  // For a sequence's last page, which is seldom full.
};

template <typename L>
struct Shared {
  uint8_t stages[L::kStages][L::kStageBytes];
  uint4 probs[kWarps][kWarp];      // Each warp's tokens, as the A operand of P V.
  float4 peaks[kTaskRows];         // Each warp's highest score.
  float4 result_peaks[kTaskRows];  // Each warp's largest result, for FP8's scale.
  Mbarrier full[L::kStages];
  Mbarrier empty[L::kStages];
};

/// A warp's place in the ring of stages.
template <typename L>
class Ring {
 public:
  __device__ Ring(const Arguments& a, Shared<L>& shared) : a_(a), shared_(shared) {}

  __device__ Shared<L>& shared() const { return shared_; }
  __device__ uint8_t* stage() const { return shared_.stages[stage_]; }
  __device__ void wait_until_full() const { shared_.full[stage_].wait(parity_, a_.abort_flag); }
  /// Returns the mbarrier that the stage's loads must signal.
  __device__ Mbarrier& wait_until_empty() const {
    shared_.empty[stage_].wait(parity_ ^ 1, a_.abort_flag);
    return shared_.full[stage_];
  }
  /// The warps that attend call this just after a barrier.
  __device__ void release() {
    if (threadIdx.x == 0) shared_.empty[stage_].arrive();
    advance();
  }
  __device__ void advance() {
    if (++stage_ < L::kStages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  const Arguments& a_;
  Shared<L>& shared_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

/// The part of a task's pages that falls in a block's share.
struct Piece {
  Span span;
  int kv_head;
  int first_row;  // Among the KV head's pairs of (token, query head).
  int first_page;
  int end_page;
};

template <typename L>
__device__ void load_pages(const Arguments& a, const CacheMaps& maps, const Piece& piece, Ring<L>& ring) {
  const int lane = threadIdx.x % kWarp;
  int numbers = 0;
  for (int page = piece.first_page; page < piece.end_page; ++page) {
    const int index = (page - piece.first_page) % kWarp;
    if (index == 0 && (page + lane) * kPageTokens < piece.span.length)
      numbers = a.attention.pages[piece.span.first_page + page + lane];
    const int matrix = __shfl_sync(kAllLanes, numbers, index) * a.attention.kv_heads + piece.kv_head;
    const int tokens = piece.span.length - page * kPageTokens;
    const int quarters = ceil_div(min(tokens, kPageTokens), kWarpTokens);
    if (tokens - a.width < kPageTokens) pdl_wait();  // Only the span's own tokens need it.
#pragma unroll 1
    for (int part = 0; part < 2; ++part, ring.advance(), __syncwarp()) {
      if (!elect_one()) continue;
      Mbarrier& full = ring.wait_until_empty();
      full.arrive_expect_tx(quarters * L::kStageBytes / kWarps);
      const CUtensorMap& map = quarters == kWarps ? maps.pages[part] : maps.quarters[part];
#pragma unroll 1
      for (int copy = 0; copy < (quarters == kWarps ? 1 : quarters); ++copy) {
        const int row = copy * L::kSubtileRows / kWarps;
#pragma unroll
        for (int subtile = 0; subtile < L::kSubtiles; ++subtile) {
          tma_load(ring.stage() + subtile * L::kSubtileBytes + row * kTileRowBytes, map,
                   {subtile * kTileRowBytes, row, matrix}, full, evict_first());
        }
      }
    }
  }
}

/// One warp's part in a piece. A lane has rows g and g + 8, which `half` chooses between.
template <typename L>
class Attender {
 public:
  __device__ Attender(const Arguments& a, const Piece& piece, Ring<L>& ring)
      : a_(a), piece_(piece), ring_(ring) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = piece.first_row + g() + 8 * half;
      const int token = a.width == 1 ? row >= a.group() : row / a.group();
      const int head = piece.kv_head * a.group() + row - token * a.group();
      out_rows_[half] = token < a.width ? (piece.span.first_token + token) * a.attention.heads + head : -1;
      visible_[half] = piece.span.length - max(a.width - 1 - token, 0);
      query_offsets_[half] = (piece.span.first_token + token) * a.query_stride + head * L::kHeadDim;
    }
  }

  __device__ void attend() {
    pdl_wait();
    load_queries();
    for (int page = piece_.first_page; page < piece_.end_page; ++page) {
      // A stage is released after a barrier, because an arrival alone can overtake the loads from it.
      Scores scores;
      score(scores, page * kPageTokens + warp() * kWarpTokens);
      share_peaks(scores);
      sync_warps();
      ring_.release();
      Values values;
      load_values(values);
      share_probabilities(scores);
      sync_warps();
      ring_.release();
      if constexpr (!kFp8) clear_values_from(values, piece_.span.length - page * kPageTokens);
      add_values(values);
    }
  }

  /// `partial` is null if the piece is a whole task.
  template <bool kQuantizes>
  __device__ void store(Partial<L::kHeadDim>* partial) const {
    if (kQuantizes && partial == nullptr) return store_fp8();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (out_rows_[half] < 0) continue;
      const float total = totals_[2 * half];
      const float inverse = total == 0 ? 0 : __fdividef(1, total);
      if (partial != nullptr && warp() == 0 && t() == 0)
        partial->peak_and_total[g() + 8 * half] = {peaks_[half], total};
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        const int channel = channel_of(j);
        const float2 pair = pair_of(j, half);
        if (partial != nullptr) {
          reinterpret_cast<float2*>(partial->sums[g() + 8 * half])[channel / 2] = pair;
        } else {
          *reinterpret_cast<uint32_t*>(a_.attention.out + int64_t{out_rows_[half]} * L::kHeadDim + channel) =
              pack_bf16(pair.x * inverse, pair.y * inverse);
        }
      }
    }
  }

 private:
  static constexpr bool kFp8 = kIsFp8<typename L::Element>;
  static constexpr int kQueryVectors = L::kHeadDim / 32;
  static constexpr int kQueriesOfKey = kFp8 ? 2 : 1;       // The query vectors that 16 bytes of a key meet.
  static constexpr int kTiles = L::kHeadDim / kWarps / 8;  // Of eight channels, that a warp sums.
  static constexpr int kChunks = kTiles / kQueriesOfKey;
  using Scores = float[8];
  using Values = uint4[2][kChunks];  // For each 32 tokens. A word has two of each eight.

  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ static int g() { return threadIdx.x % kWarp / 4; }
  __device__ static int t() { return threadIdx.x % 4; }
  /// The chunk of each key that is this lane's `i`th. Eight lanes then read from different banks.
  __device__ static int key_chunk(int i) {
    return L::kTokenBytes < kTileRowBytes ? t() : i / 2 * 8 + 2 * t() + i % 2;
  }
  __device__ static void sync_warps() { named_barrier_sync<kWarps * kWarp>(1); }

  /// The first of the two channels that `pair_of` gives. With FP8, two tiles have the even and the odd ones
  /// of 16 channels.
  __device__ static int channel_of(int tile) {
    return warp() * kTiles * 8 + (kFp8 ? tile / 2 * 16 + 4 * t() + tile % 2 * 2 : 8 * tile + 2 * t());
  }
  __device__ float2 pair_of(int tile, int half) const {
    if (!kFp8) return {sums_[tile][2 * half], sums_[tile][2 * half + 1]};
    return {sums_[tile & ~1][2 * half + tile % 2], sums_[tile | 1][2 * half + tile % 2]};
  }

  __device__ void store_fp8() const {
    float4* const peaks = ring_.shared().result_peaks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = 0;
      for (const auto& tile : sums_)
        peak = fmaxf(peak, fmaxf(fabsf(tile[2 * half]), fabsf(tile[2 * half + 1])));
      peak = lanes_max<4>(peak);
      if (t() == 0) reinterpret_cast<float*>(&peaks[g() + 8 * half])[warp()] = peak;
    }
    sync_warps();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (out_rows_[half] < 0) continue;
      const float4 all = peaks[g() + 8 * half];
      const Fp8Head head(fmaxf(fmaxf(all.x, all.y), fmaxf(all.z, all.w)), totals_[2 * half]);
      if (warp() == 0 && t() == 0) a_.scales[out_rows_[half]] = head.scale;
      auto* const codes = reinterpret_cast<uint16_t*>(a_.codes + int64_t{out_rows_[half]} * kScaleBlock);
#pragma unroll
      for (int j = 0; j < kTiles; ++j) codes[channel_of(j) / 2] = head.quantize(pair_of(j, half));
    }
  }

  __device__ void load_queries() {
#pragma unroll
    for (int i = 0; i < 2 * kQueryVectors; ++i) {
      const int half = i / kQueryVectors;
      const int v = i % kQueryVectors;
      const int channel = (key_chunk(v / kQueriesOfKey) * kQueriesOfKey + v % kQueriesOfKey) * 8;
      queries_[half][v] =
          out_rows_[half] < 0 ? uint4{} : load_16_bytes(a_.queries + query_offsets_[half] + channel);
    }
  }

  __device__ void score(Scores& scores, int first_key) {
    float products[2][2][4] = {};  // For each eight keys. Two sums of each halve the chain of MMAs.
    ring_.wait_until_full();
#pragma unroll
    for (int v = 0; v < kQueryVectors; ++v) {
      const uint4& lower = queries_[0][v];
      const uint4& upper = queries_[1][v];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 loaded = load_16_bytes(
            ring_.stage() + L::offset(warp() * kWarpTokens + 8 * i + g(), key_chunk(v / kQueriesOfKey)));
        const uint4 key = kFp8 ? bf16_half_of(loaded, v % 2) : loaded;
        mma_bf16(products[i][0], {lower.x, upper.x, lower.y, upper.y}, key.x, key.y);
        mma_bf16(products[i][1], {lower.z, upper.z, lower.w, upper.w}, key.z, key.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool visible = first_key + i / 4 * 8 + 2 * t() + i % 2 < visible_[i / 2 % 2];
      scores[i] = visible ? products[i / 4][0][i % 4] + products[i / 4][1][i % 4] : -INFINITY;
    }
  }

  __device__ void share_peaks(const Scores& scores) const {
    Shared<L>& shared = ring_.shared();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = scores + 2 * half;
      const float best = lanes_max<4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5])));
      if (t() == 0) reinterpret_cast<float*>(&shared.peaks[g() + 8 * half])[warp()] = best;
    }
  }

  __device__ void share_probabilities(Scores& scores) {
    Shared<L>& shared = ring_.shared();
    float corrections[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 all = shared.peaks[g() + 8 * half];
      const float peak =
          fmaxf(peaks_[half], fmaxf(fmaxf(all.x, all.y), fmaxf(all.z, all.w)) * a_.attention.log2_scale);
      corrections[half] = fast_exp2(peaks_[half] - peak);
      peaks_[half] = peak;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scores[i] = fast_exp2(scores[i] * a_.attention.log2_scale - peaks_[i / 2 % 2]);
    shared.probs[warp()][threadIdx.x % kWarp] = as_operand(scores);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      totals_[i] *= corrections[i / 2];
      for (auto& tile : sums_) tile[i] *= corrections[i / 2];
    }
  }

  __device__ void load_values(Values& values) const {
    ring_.wait_until_full();
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      values[i / kChunks][i % kChunks] =
          ldmatrix<true>(shared_address(ring_.stage()) + L::offset(i / kChunks * kWarp + threadIdx.x % kWarp,
                                                                   warp() * kChunks + i % kChunks));
    }
  }

  /// A weight of 0 would not hide a NaN past the sequence's end. FP8's NaN is read as a number.
  __device__ static void clear_values_from(Values& values, int token) {
    if (token >= kPageTokens) return;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto mask = [&](int word) {
        const int left = token - (run * kWarp + 8 * word + 2 * t());
        return left > 1 ? ~0U : left == 1 ? 0xFFFFU : 0U;
      };
      for (uint4& v : values[run]) v = {v.x & mask(0), v.y & mask(1), v.z & mask(2), v.w & mask(3)};
    }
  }

  __device__ void add_values(const Values& values) {
    constexpr uint32_t kOnes = 0x3F803F80;
#pragma unroll
    for (int step = 0; step < kWarps; ++step) {
      const uint4 probs = ring_.shared().probs[step][threadIdx.x % kWarp];
      mma_bf16(totals_, probs, kOnes, kOnes);
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        const uint4& loaded = values[step / 2][j / kQueriesOfKey];
        const uint2 words = step % 2 == 0 ? uint2{loaded.x, loaded.y} : uint2{loaded.z, loaded.w};
        mma_bf16(sums_[j], probs, kFp8 ? bf16_pair_of(words, j % 2, 2 + j % 2) : words.x,
                 kFp8 ? bf16_pair_of(words, 4 + j % 2, 6 + j % 2) : words.y);
      }
    }
  }

  const Arguments& a_;
  const Piece& piece_;
  Ring<L>& ring_;
  int out_rows_[2];  // Among the step's pairs of (token, head), or -1 past the task's last.
  int visible_[2];
  int64_t query_offsets_[2];
  uint4 queries_[2][kQueryVectors];
  float peaks_[2] = {OnlineSoftmax::kNothingSeen, OnlineSoftmax::kNothingSeen};
  float totals_[4] = {};  // The product with a column of ones.
  float sums_[kTiles][4] = {};
};

template <typename L, bool kQuantizes>
__global__ void __launch_bounds__((kWarps + 1) * kWarp, L::kMaxBlocksPerSm)
    gqa_decode_kernel(const __grid_constant__ Arguments a, const __grid_constant__ CacheMaps maps) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Ring<L> ring(a, *reinterpret_cast<Shared<L>*>(memory));
  if (a.attention.span_count * a.width <= kMostTokensToTriggerEarly) pdl_trigger();
  if (threadIdx.x < L::kStages) {
    ring.shared().full[threadIdx.x].init(1);
    ring.shared().empty[threadIdx.x].init(1);
    fence_proxy_async();
  } else if (threadIdx.x == kWarp) {
    for (int part = 0; part < 2; ++part)
      prefetch_tma_descriptor(maps.pages[part]), prefetch_tma_descriptor(maps.quarters[part]);
  }
  const PageNumbering numbering(a.attention);
  const int length = numbering.total();
  const int share = ceil_div(length, a.blocks);
  // Little work goes to the last blocks, since the first go in pairs to SMs that the last kernel left idle.
  const int block = a.blocks - 1 - blockIdx.x;
  const int begin = block * share;
  const int end = min(begin + share, length);
  if (begin >= end) return;  // The last block always has work, so the kernel does a PDL wait.
  PageRange range = numbering.range_at(a.attention, begin);
  __syncthreads();

  for (const bool loads = uniform(threadIdx.x / kWarp) == kWarps;; range = range_after(a.attention, range)) {
    const Piece piece{.span = range.span,
                      .kv_head = range.task / a.tasks_of_kv_head(),
                      .first_row = range.task % a.tasks_of_kv_head() * kTaskRows,
                      .first_page = max(begin - range.begin, 0),
                      .end_page = min(end, range.end) - range.begin};
    if (loads) {
      load_pages(a, maps, piece, ring);
    } else {
      Attender<L> attender(a, piece, ring);
      attender.attend();
      const bool starts = begin <= range.begin;
      attender.template store<kQuantizes>(
          starts && range.end <= end ? nullptr : &a.partial<L::kHeadDim>(block, starts));
    }
    if (range.end >= end) return;
  }
}

template <typename L>
CacheMaps maps_of(const KvCache& cache) {
  const auto map = [](const Tensor& tensor, int tile_rows) {
    constexpr int kRowBytes = L::kSubtiles * kTileRowBytes;
    return tma_descriptor(
        {tensor.data(), kRowBytes, kRowBytes, L::kSubtileRows, tensor.size(0) * tensor.size(1)}, tile_rows);
  };
  return {
      .pages = {map(cache.keys, L::kSubtileRows), map(cache.values, L::kSubtileRows)},
      .quarters = {map(cache.keys, L::kSubtileRows / kWarps), map(cache.values, L::kSubtileRows / kWarps)}};
}

}  // namespace

int64_t gqa_decode_scratch_bytes(int sm_count) {
  return 2 * sizeof(Partial<kMaxHeadDim>) * Layout<64, Bf16>::kMaxBlocksPerSm * sm_count;
}

void gqa_decode(const Queue& queue, const Gqa& op, void* scratch) {
  Arguments a{AttentionInputs::of(op, kTaskRows), op.batch.decode_width, 0, scratch, queue.abort_flag};
  const Matrix& fp8 = op.quantized;
  const int head_dim = extent(op.cache.keys, 3);
  if (head_dim == kScaleBlock) a.codes = fp8.values.data<Fp8>(), a.scales = fp8.scales.data<float>();
  with_format_of(op.cache, [&]<int kHeadDim, typename Element>() {
    using L = Layout<kHeadDim, Element>;
    static_assert(sizeof(Shared<L>) <= kSmallBlockBytes);
    // One block keeps up with memory unless its pages are small, or drafts make several tasks read each.
    const bool needs_two = L::kStageBytes <= 8 << 10 || a.attention.span_tasks > a.attention.kv_heads;
    const int blocks_per_sm = needs_two ? L::kMaxBlocksPerSm : 1;
    a.blocks = blocks_per_sm * queue.sm_count;
    launch(queue,
           a.codes != nullptr ? gqa_decode_kernel<L, kHeadDim == kScaleBlock> : gqa_decode_kernel<L, false>,
           {.blocks = dim3(a.blocks),
            .threads = (kWarps + 1) * kWarp,
            .shared_bytes = blocks_per_sm == 1 ? kLargeBlockBytes : int{sizeof(Shared<L>)},
            .max_carveout = true},
           a, maps_of<L>(op.cache));
  });
  combine(queue, a, head_dim);
  if (const int rows = op.batch.decode_count * a.width; fp8 && a.codes == nullptr)
    quantize(queue, {op.out.first(rows), {fp8.values.first(rows), fp8.scales.first(rows)}});
}

}  // namespace shunter::cuda
