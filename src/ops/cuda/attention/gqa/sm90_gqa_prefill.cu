// GQA prefill over the paged cache, scheduled like FlashAttention-3. Each SM has one persistent block: a
// producer thread, or for FP8 a warpgroup, loads pages, and two consumer warpgroups take 64 queries of one
// head each. A consumer's softmax overlaps its own P V, and the two ping-pong on the tensor cores.

#include <algorithm>

#include "ops/cuda/attention/sm90_attention.cuh"

namespace shunter::cuda {
namespace {

// With four subtiles of 64 channels, shared memory and registers have room for only 64 keys.
constexpr int kQueryTokens = 128;
constexpr int kQuerySubtileBytes = kQueryTokens * kTileRowBytes;
template <int kSubtiles>
constexpr int kKeyTokens = kSubtiles < 4 ? 128 : 64;
template <int kSubtiles>
constexpr int kKeySubtileBytes = (kKeyTokens<kSubtiles> * kTileRowBytes);
constexpr int kStages = 2;
constexpr int kConsumerWarps = 8;

/// The keys or the values.
struct Source {
  CUtensorMap map;   // For a BF16 cache.
  const Fp8* codes;  // For an FP8 cache.
};

struct Arguments {
  CUtensorMap queries;
  Source keys;
  Source values;
  Attention attention;
  volatile int* abort_flag;
};

template <int kSubtiles>
using Tiles = uint8_t[kStages][kSubtiles * kKeySubtileBytes<kSubtiles>];

template <int kSubtiles>
struct TilePipe {
  Pipeline<kStages>& pipe;
  Tiles<kSubtiles>& tiles;
};

template <int kSubtiles>
struct Shared {
  uint8_t queries[kSubtiles * kQuerySubtileBytes];
  Tiles<kSubtiles> keys;
  Tiles<kSubtiles> values;
  RowStaging staging[kConsumerWarps];
  Pipeline<1> query_pipe;
  Pipeline<kStages> key_pipe;
  Pipeline<kStages> value_pipe;
};

/// One head of one tile of queries.
struct Task {
  int head;
  int first_token;
  int token_count;
  int first_position;
  int first_page;

  __device__ int key_count() const { return first_position + token_count; }
  __device__ int key_tiles(int tile_tokens) const { return max(1, ceil_div(key_count(), tile_tokens)); }
};

/// Hands out a span's tasks longest first, in zigzag order over the blocks, to balance the causal triangle.
class TaskScheduler {
 public:
  __device__ bool next(const Attention& a, Task& task) {
    const int index = round_ * gridDim.x + (round_ % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    ++round_;
    for (; span_ < a.span_count; ++span_) {
      const Span span = a.spans[span_];
      const int tiles = ceil_div(span.token_count, kQueryTokens);
      const int within = index - tasks_before_;
      if (within < tiles * a.heads) {
        const int skipped = (tiles - 1 - within / a.heads) * kQueryTokens;
        task = {within % a.heads, span.first_token + skipped, min(kQueryTokens, span.token_count - skipped),
                span.length - span.token_count + skipped, span.first_page};
        return true;
      }
      tasks_before_ += tiles * a.heads;
    }
    return false;
  }

 private:
  int round_ = 0;
  int span_ = 0;
  int tasks_before_ = 0;
};

/// The matrix of the cache that has the task's page `index`. A missing page is masked, so any other will do.
__device__ int matrix_of(const Attention& a, const Task& task, int index) {
  const int last_page = ceil_div(task.key_count(), kPageTokens) - 1;
  const int page = last_page < 0 ? 0 : a.pages[task.first_page + min(index, last_page)];
  return page * a.kv_heads + task.head / (a.heads / a.kv_heads);
}

/// One thread loads a BF16 tile by TMA.
template <int kSubtiles>
__device__ void copy_tile(const Arguments& a, const Task& task, const Source& source, int tile,
                          TilePipe<kSubtiles> to, uint32_t iter) {
  constexpr int kPages = kKeyTokens<kSubtiles> / kPageTokens;
  int matrices[kPages];
#pragma unroll
  for (int i = 0; i < kPages; ++i) matrices[i] = matrix_of(a.attention, task, tile * kPages + i);
  Mbarrier& full = to.pipe.producer_acquire(iter, a.abort_flag);
  full.arrive_expect_tx(kSubtiles * kKeySubtileBytes<kSubtiles>);
#pragma unroll
  for (int i = 0; i < kSubtiles * kPages; ++i) {
    tma_load(to.tiles[to.pipe.stage(iter)] + i * kPageTokens * kTileRowBytes, source.map,
             {i / kPages * kTileRowBytes, 0, matrices[i % kPages]}, full);
  }
}

/// A warpgroup loads an FP8 tile and dequantises it.
template <int kSubtiles>
__device__ void dequantize_tile(const Arguments& a, const Task& task, const Source& source, int tile,
                                TilePipe<kSubtiles> to, uint32_t iter) {
  constexpr int kPages = kKeyTokens<kSubtiles> / kPageTokens;
  constexpr int kPageBytes = kPageTokens * 64 * kSubtiles;
  const auto page_at = [&](int index) {
    return source.codes + int64_t{matrix_of(a.attention, task, index)} * kPageBytes;
  };
  Fp8Page<kSubtiles> pages[kPages];
#pragma unroll
  for (int i = 0; i < kPages; ++i) pages[i].load(page_at(tile * kPages + i), 64 * kSubtiles);
  if (threadIdx.x < kPages) prefetch_to_l2(page_at((tile + 1) * kPages + threadIdx.x), kPageBytes);
  Mbarrier& full = to.pipe.producer_acquire(iter, a.abort_flag);
#pragma unroll
  for (int i = 0; i < kPages; ++i)
    pages[i].store(to.tiles[to.pipe.stage(iter)] + i * kPageTokens * kTileRowBytes,
                   kKeySubtileBytes<kSubtiles>);
  fence_proxy_async();
  full.arrive();
}

template <int kSubtiles, bool kFp8>
__device__ void load_tasks(const Arguments& a, Shared<kSubtiles>& shared) {
  uint32_t query_iter = 0;
  uint32_t iter = 0;
  TaskScheduler scheduler;
  for (Task task; scheduler.next(a.attention, task); ++query_iter) {
    const auto load_cache = [&](const Source& source, TilePipe<kSubtiles> to, int tile) {
      if constexpr (kFp8) {
        dequantize_tile(a, task, source, tile, to, iter + tile);
      } else {
        copy_tile(a, task, source, tile, to, iter + tile);
      }
    };

    load_cache(a.keys, {shared.key_pipe, shared.keys}, 0);
    if (threadIdx.x == 0) {
      Mbarrier& full = shared.query_pipe.producer_acquire(query_iter, a.abort_flag);
      full.arrive_expect_tx(kSubtiles * kQuerySubtileBytes);
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        tma_load(shared.queries + subtile * kQuerySubtileBytes, a.queries,
                 {(task.head * kSubtiles + subtile) * kTileRowBytes, task.first_token, 0}, full);
      }
    }
    if constexpr (kFp8) __syncwarp();
    const int tiles = task.key_tiles(kKeyTokens<kSubtiles>);
    for (int tile = 0; tile < tiles; ++tile) {
      if (tile + 1 < tiles) load_cache(a.keys, {shared.key_pipe, shared.keys}, tile + 1);
      load_cache(a.values, {shared.value_pipe, shared.values}, tile);
    }
    iter += tiles;
  }
}

/// One consumer warpgroup, numbered 0 or 1.
template <int kSubtiles>
class Consumer {
 public:
  __device__ Consumer(const Arguments& a, Shared<kSubtiles>& shared, int index)
      : a_(a), shared_(shared), index_(index) {}

  __device__ void run() {
    if (index_ == 1) pass_turn();
    TaskScheduler scheduler;
    for (Task task; scheduler.next(a_.attention, task); ++query_iter_) attend(task);
    if (index_ == 0) take_turn();
  }

 private:
  static constexpr int kHeadDim = 64 * kSubtiles;
  static constexpr int kKeys = kKeyTokens<kSubtiles>;
  static constexpr int kSubtileBytes = kKeySubtileBytes<kSubtiles>;
  static constexpr int kRunSubtiles = std::min(kSubtiles, 2);  // The subtiles in one WGMMA of P V.
  using Scores = float[kKeys / 2];
  using Probs = uint4[kKeys / 16];
  using Sums = float[kSubtiles / kRunSubtiles][32 * kRunSubtiles];

  __device__ void attend(const Task& task) {
    const int tiles = __shfl_sync(kAllLanes, task.key_tiles(kKeys), 0);
    OnlineSoftmax softmax;
    Scores scores;
    Probs probs;
    Sums sums = {};

    shared_.query_pipe.consumer_wait(query_iter_, a_.abort_flag);
    shared_.key_pipe.consumer_wait(iter_, a_.abort_flag);
    start_qk(scores, iter_);
    wgmma_wait<0>();
    finish_qk(scores, softmax, task, 0);
    pack_probs(scores, probs);

    for (int tile = 1; tile < tiles; ++tile, ++iter_) {
      shared_.key_pipe.consumer_wait(iter_ + 1, a_.abort_flag);
      shared_.value_pipe.consumer_wait(iter_, a_.abort_flag);
      take_turn();
      start_qk(scores, iter_ + 1);
      rescale(sums, softmax);
      start_pv(sums, probs);
      pass_turn();
      wgmma_wait<1>();
      finish_qk(scores, softmax, task, tile);
      finish_pv(sums);
      pack_probs(scores, probs);
    }

    shared_.query_pipe.consumer_release(query_iter_);
    rescale(sums, softmax);
    shared_.value_pipe.consumer_wait(iter_, a_.abort_flag);
    clear_values_from(task.key_count() - (tiles - 1) * kKeys);
    start_pv(sums, probs);
    finish_pv(sums);
    ++iter_;
    store(task, sums, softmax);
  }

  __device__ void start_qk(Scores& scores, uint32_t iter) {
    const WgmmaOperand queries(shared_.queries + index_ * 64 * kTileRowBytes);
    const WgmmaOperand keys(shared_.keys[Pipeline<kStages>::stage(iter)]);
    issue_qk<kSubtiles, kQuerySubtileBytes, kSubtileBytes>(scores, queries, keys);
  }

  __device__ void finish_qk(Scores& scores, OnlineSoftmax& softmax, const Task& task, int tile) {
    fence_registers(scores);
    shared_.key_pipe.consumer_release(tile == 0 ? iter_ : iter_ + 1);
    // The last key of the tile that the warpgroup's first query may see.
    const int diagonal = task.first_position + index_ * 64 - tile * kKeys;
    if (diagonal < kKeys - 1) {
      const int lane = threadIdx.x % kWarp;
      const int last_visible = diagonal + threadIdx.x % kWarpgroup / kWarp * 16 + lane / 4 - lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last_visible) scores[i] = -INFINITY;
      }
    }
    softmax.update(scores, a_.attention.log2_scale);
    fence_registers(scores);
  }

  __device__ static void rescale(Sums& sums, const OnlineSoftmax& softmax) {
#pragma unroll
    for (auto& run : sums) softmax.rescale(run);
  }

  __device__ void start_pv(Sums& sums, const Probs& probs) {
    const WgmmaOperand values(shared_.values[Pipeline<kStages>::stage(iter_)], kSubtileBytes);
#pragma unroll
    for (auto& run : sums) fence_registers(run);
    issue_pv<kSubtileBytes>(sums, probs, values);
  }

  __device__ void finish_pv(Sums& sums) {
    wgmma_wait<0>();
#pragma unroll
    for (auto& run : sums) fence_registers(run);
    shared_.value_pipe.consumer_release(iter_);
  }

  // The two warpgroups write the same zeros, so neither waits for the other.
  __device__ void clear_values_from(int first_row) {
    if (first_row >= kKeys) return;
    zero_rows_from<kSubtiles, kSubtileBytes>(shared_.values[Pipeline<kStages>::stage(iter_)], first_row);
    named_barrier_sync<kWarpgroup>(3 + index_);
  }

  __device__ void store(const Task& task, const Sums& sums, const OnlineSoftmax& softmax) {
    const int warp = threadIdx.x / kWarp - kWarpgroup / kWarp;
    RowStaging& staging = shared_.staging[warp];
    const float inverse[] = {__frcp_rn(fmaxf(softmax.total(0), 1e-30F)),
                             __frcp_rn(fmaxf(softmax.total(1), 1e-30F))};
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const float* of_subtile = sums[subtile / kRunSubtiles] + subtile % kRunSubtiles * 32;
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        const float scale = inverse[i / 2 % 2];
        staging.pair<uint32_t>(i / 2 % 2, i / 4) =
            pack_bf16(of_subtile[i] * scale, of_subtile[i + 1] * scale);
      }
      staging.flush([&](int row, int byte, const uint4& vector) {
        if (warp * 16 + row >= task.token_count) return;
        const int64_t head_row = int64_t{task.first_token + warp * 16 + row} * a_.attention.heads + task.head;
        store_16_bytes(a_.attention.out + head_row * kHeadDim + subtile * 64 + byte / 2, vector);
      });
    }
  }

  __device__ void take_turn() const { named_barrier_sync<2 * kWarpgroup>(1 + index_); }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - index_), "n"(2 * kWarpgroup) : "memory");
  }

  const Arguments& a_;
  Shared<kSubtiles>& shared_;
  int index_;
  uint32_t query_iter_ = 0;
  uint32_t iter_ = 0;  // It counts value tiles. Keys are one ahead, except at a task's first tile.
};

template <int kSubtiles, bool kFp8>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    sm90_gqa_prefill_kernel(const __grid_constant__ Arguments a) {
  constexpr int kProducerThreads = kFp8 ? kWarpgroup : 1;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSubtiles>*>(memory);
  if (threadIdx.x == 0) {
    shared.query_pipe.init(1, kConsumerWarps);
    shared.key_pipe.init(kProducerThreads, kConsumerWarps);
    shared.value_pipe.init(kProducerThreads, kConsumerWarps);
  }
  __syncthreads();
  pdl_wait();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<kFp8 ? 72 : 40>();
    if (threadIdx.x < kProducerThreads) load_tasks<kSubtiles, kFp8>(a, shared);
  } else {
    grow_registers<kFp8 ? 216 : 232>();
    Consumer<kSubtiles>(a, shared, warpgroup - 1).run();
  }
}

Source source_of(const Tensor& cache) {
  if (cache.dtype() == DType::kFP8) return {.codes = cache.data<Fp8>()};
  const int64_t row_bytes = cache.size(3) * 2;
  return {.map = tma_descriptor(
              {cache.data(), row_bytes, row_bytes, kPageTokens, cache.size(0) * cache.size(1)}, kPageTokens)};
}

}  // namespace

void gqa_prefill(const Queue& queue, const Gqa& op) {
  const Batch& batch = op.batch;
  const Attention attention = Attention::of(op, kQueryTokens).prefill_spans(batch);
  const Tensor& queries = op.queries;
  const int tokens = batch.token_count - batch.decode_count * batch.decode_width;
  const int max_tiles = attention.span_count + tokens / kQueryTokens;
  const Arguments a{
      .queries = tma_descriptor({queries.data(), queries.size(1) * 2, queries.stride(0) * 2, queries.size(0)},
                                kQueryTokens),
      .keys = source_of(op.cache.keys),
      .values = source_of(op.cache.values),
      .attention = attention,
      .abort_flag = queue.abort_flag};
  with_format_of(op.cache, [&]<int kHeadDim, typename Element>() {
    launch(queue, sm90_gqa_prefill_kernel<kHeadDim / 64, kIsFp8<Element>>,
           {.blocks = dim3(std::min(max_tiles * attention.heads, queue.sm_count)),
            .threads = 3 * kWarpgroup,
            .shared_bytes = sizeof(Shared<kHeadDim / 64>)},
           a);
  });
}

}  // namespace shunter::cuda
