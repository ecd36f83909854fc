// Prefill attention over the paged cache. One persistent block an SM: a thread, or for FP8 a warpgroup,
// streams pages into shared memory, and two warpgroups take 64 queries of one head each. A warpgroup's
// softmax runs beside its own product with the values, and the two take turns at the tensor cores.

#include <algorithm>

#include "ops/cuda/attention/sm90_attention.cuh"

namespace shunter::cuda {
namespace {

// A panel is 64 channels of a tile. With four, shared memory and registers have room for only 64 keys.
constexpr int kQueryTokens = 128;
constexpr int kQueryPanelBytes = kQueryTokens * kTileRowBytes;
template <int kPanels>
constexpr int kKeyTokens = kPanels < 4 ? 128 : 64;
template <int kPanels>
constexpr int kKeyPanelBytes = (kKeyTokens<kPanels> * kTileRowBytes);
constexpr int kStages = 2;
constexpr int kComputingWarps = 8;

/// The keys or the values.
struct Source {
  CUtensorMap map;   // If they are BF16.
  const Fp8* codes;  // If not.
};

struct Arguments {
  CUtensorMap queries;
  Source keys;
  Source values;
  Attention attention;
  volatile int* abort_flag;
};

template <int kPanels>
using Tiles = uint8_t[kStages][kPanels * kKeyPanelBytes<kPanels>];

template <int kPanels>
struct TileRing {
  Ring<kStages>& ring;
  Tiles<kPanels>& tiles;
};

template <int kPanels>
struct Shared {
  uint8_t queries[kPanels * kQueryPanelBytes];
  Tiles<kPanels> keys;
  Tiles<kPanels> values;
  RowStaging staging[kComputingWarps];
  Ring<1> query_ring;
  Ring<kStages> key_ring;
  Ring<kStages> value_ring;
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

/// Deals a span's tasks longest first, and to the blocks back and forth, which evens out the causal triangle.
class TaskWalk {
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

/// One thread has the copy engine bring a tile.
template <int kPanels>
__device__ void copy_tile(const Arguments& a, const Task& task, const Source& source, int tile,
                          TileRing<kPanels> to, uint32_t turn) {
  constexpr int kPages = kKeyTokens<kPanels> / kPageTokens;
  int matrices[kPages];
#pragma unroll
  for (int i = 0; i < kPages; ++i) matrices[i] = matrix_of(a.attention, task, tile * kPages + i);
  Barrier& filled = to.ring.claim(turn, a.abort_flag);
  filled.arrive_expecting(kPanels * kKeyPanelBytes<kPanels>);
#pragma unroll
  for (int i = 0; i < kPanels * kPages; ++i) {
    load_tile(to.tiles[to.ring.stage(turn)] + i * kPageTokens * kTileRowBytes, source.map,
              {i / kPages * kTileRowBytes, 0, matrices[i % kPages]}, filled);
  }
}

/// A warpgroup brings a tile of FP8.
template <int kPanels>
__device__ void widen_tile(const Arguments& a, const Task& task, const Source& source, int tile,
                           TileRing<kPanels> to, uint32_t turn) {
  constexpr int kPages = kKeyTokens<kPanels> / kPageTokens;
  constexpr int kPageBytes = kPageTokens * 64 * kPanels;
  const auto page_at = [&](int index) {
    return source.codes + int64_t{matrix_of(a.attention, task, index)} * kPageBytes;
  };
  Fp8Page<kPanels> pages[kPages];
#pragma unroll
  for (int i = 0; i < kPages; ++i) pages[i].load(page_at(tile * kPages + i), 64 * kPanels);
  if (threadIdx.x < kPages) prefetch_to_l2(page_at((tile + 1) * kPages + threadIdx.x), kPageBytes);
  Barrier& filled = to.ring.claim(turn, a.abort_flag);
#pragma unroll
  for (int i = 0; i < kPages; ++i)
    pages[i].store(to.tiles[to.ring.stage(turn)] + i * kPageTokens * kTileRowBytes, kKeyPanelBytes<kPanels>);
  fence_for_async_units();
  filled.arrive();
}

template <int kPanels, bool kFp8>
__device__ void load_tasks(const Arguments& a, Shared<kPanels>& shared) {
  uint32_t query_turn = 0;
  uint32_t turn = 0;
  TaskWalk walk;
  for (Task task; walk.next(a.attention, task); ++query_turn) {
    const auto load_cache = [&](const Source& source, TileRing<kPanels> to, int tile) {
      if constexpr (kFp8) {
        widen_tile(a, task, source, tile, to, turn + tile);
      } else {
        copy_tile(a, task, source, tile, to, turn + tile);
      }
    };

    load_cache(a.keys, {shared.key_ring, shared.keys}, 0);
    if (threadIdx.x == 0) {
      Barrier& filled = shared.query_ring.claim(query_turn, a.abort_flag);
      filled.arrive_expecting(kPanels * kQueryPanelBytes);
      for (int panel = 0; panel < kPanels; ++panel) {
        load_tile(shared.queries + panel * kQueryPanelBytes, a.queries,
                  {(task.head * kPanels + panel) * kTileRowBytes, task.first_token, 0}, filled);
      }
    }
    if constexpr (kFp8) __syncwarp();
    const int tiles = task.key_tiles(kKeyTokens<kPanels>);
    for (int tile = 0; tile < tiles; ++tile) {
      if (tile + 1 < tiles) load_cache(a.keys, {shared.key_ring, shared.keys}, tile + 1);
      load_cache(a.values, {shared.value_ring, shared.values}, tile);
    }
    turn += tiles;
  }
}

/// One computing warpgroup, numbered 0 or 1.
template <int kPanels>
class Worker {
 public:
  __device__ Worker(const Arguments& a, Shared<kPanels>& shared, int index)
      : a_(a), shared_(shared), index_(index) {}

  __device__ void run() {
    if (index_ == 1) pass_turn();
    TaskWalk walk;
    for (Task task; walk.next(a_.attention, task); ++query_turn_) attend(task);
    if (index_ == 0) take_turn();
  }

 private:
  static constexpr int kHeadDim = 64 * kPanels;
  static constexpr int kKeys = kKeyTokens<kPanels>;
  static constexpr int kPanelBytes = kKeyPanelBytes<kPanels>;
  static constexpr int kRunPanels = std::min(kPanels, 2);  // That one instruction sums.
  using Scores = float[kKeys / 2];
  using Weights = uint4[kKeys / 16];
  using Sums = float[kPanels / kRunPanels][32 * kRunPanels];

  __device__ void attend(const Task& task) {
    const int tiles = __shfl_sync(kAllLanes, task.key_tiles(kKeys), 0);
    RunningSoftmax softmax;
    Scores scores;
    Weights weights;
    Sums sums = {};

    shared_.query_ring.await(query_turn_, a_.abort_flag);
    shared_.key_ring.await(turn_, a_.abort_flag);
    start_scores(scores, turn_);
    wgmma_wait<0>();
    finish_scores(scores, softmax, task, 0);
    pack_weights(scores, weights);

    for (int tile = 1; tile < tiles; ++tile, ++turn_) {
      shared_.key_ring.await(turn_ + 1, a_.abort_flag);
      shared_.value_ring.await(turn_, a_.abort_flag);
      take_turn();
      start_scores(scores, turn_ + 1);
      correct(sums, softmax);
      start_sums(sums, weights);
      pass_turn();
      wgmma_wait<1>();
      finish_scores(scores, softmax, task, tile);
      finish_sums(sums);
      pack_weights(scores, weights);
    }

    shared_.query_ring.release(query_turn_);
    correct(sums, softmax);
    shared_.value_ring.await(turn_, a_.abort_flag);
    clear_values_from(task.key_count() - (tiles - 1) * kKeys);
    start_sums(sums, weights);
    finish_sums(sums);
    ++turn_;
    store(task, sums, softmax);
  }

  __device__ void start_scores(Scores& scores, uint32_t turn) {
    const TileOperand queries(shared_.queries + index_ * 64 * kTileRowBytes);
    const TileOperand keys(shared_.keys[Ring<kStages>::stage(turn)]);
    issue_qk<kPanels, kQueryPanelBytes, kPanelBytes>(scores, queries, keys);
  }

  __device__ void finish_scores(Scores& scores, RunningSoftmax& softmax, const Task& task, int tile) {
    pin(scores);
    shared_.key_ring.release(tile == 0 ? turn_ : turn_ + 1);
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
    softmax.absorb(scores, a_.attention.log2_scale);
    pin(scores);
  }

  __device__ static void correct(Sums& sums, const RunningSoftmax& softmax) {
#pragma unroll
    for (auto& run : sums) softmax.correct(run);
  }

  __device__ void start_sums(Sums& sums, const Weights& weights) {
    const TileOperand values(shared_.values[Ring<kStages>::stage(turn_)], kPanelBytes);
#pragma unroll
    for (auto& run : sums) pin(run);
    issue_pv<kPanelBytes>(sums, weights, values);
  }

  __device__ void finish_sums(Sums& sums) {
    wgmma_wait<0>();
#pragma unroll
    for (auto& run : sums) pin(run);
    shared_.value_ring.release(turn_);
  }

  // The two warpgroups write the same zeros, so neither waits for the other.
  __device__ void clear_values_from(int first_row) {
    if (first_row >= kKeys) return;
    zero_rows_from<kPanels, kPanelBytes>(shared_.values[Ring<kStages>::stage(turn_)], first_row);
    named_barrier_sync<kWarpgroup>(3 + index_);
  }

  __device__ void store(const Task& task, const Sums& sums, const RunningSoftmax& softmax) {
    const int warp = threadIdx.x / kWarp - kWarpgroup / kWarp;
    RowStaging& staging = shared_.staging[warp];
    const float inverse[] = {__frcp_rn(fmaxf(softmax.total(0), 1e-30F)),
                             __frcp_rn(fmaxf(softmax.total(1), 1e-30F))};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const float* of_panel = sums[panel / kRunPanels] + panel % kRunPanels * 32;
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        const float scale = inverse[i / 2 % 2];
        staging.pair<uint32_t>(i / 2 % 2, i / 4) = pack_bf16(of_panel[i] * scale, of_panel[i + 1] * scale);
      }
      staging.flush([&](int row, int byte, const uint4& vector) {
        if (warp * 16 + row >= task.token_count) return;
        const int64_t head_row = int64_t{task.first_token + warp * 16 + row} * a_.attention.heads + task.head;
        store_16_bytes(a_.attention.out + head_row * kHeadDim + panel * 64 + byte / 2, vector);
      });
    }
  }

  __device__ void take_turn() const { named_barrier_sync<2 * kWarpgroup>(1 + index_); }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - index_), "n"(2 * kWarpgroup) : "memory");
  }

  const Arguments& a_;
  Shared<kPanels>& shared_;
  int index_;
  uint32_t query_turn_ = 0;
  uint32_t turn_ = 0;  // Of the values. Keys are one ahead, except at a task's first tile.
};

template <int kPanels, bool kFp8>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) prefill_kernel(const __grid_constant__ Arguments a) {
  constexpr int kLoadingThreads = kFp8 ? kWarpgroup : 1;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kPanels>*>(memory);
  if (threadIdx.x == 0) {
    shared.query_ring.init(1, kComputingWarps);
    shared.key_ring.init(kLoadingThreads, kComputingWarps);
    shared.value_ring.init(kLoadingThreads, kComputingWarps);
  }
  __syncthreads();
  pdl_wait();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<kFp8 ? 72 : 40>();
    if (threadIdx.x < kLoadingThreads) load_tasks<kPanels, kFp8>(a, shared);
  } else {
    grow_registers<kFp8 ? 216 : 232>();
    Worker<kPanels>(a, shared, warpgroup - 1).run();
  }
}

Source source_of(const Tensor& cache) {
  if (cache.dtype() == DType::kFP8) return {.codes = cache.data<Fp8>()};
  const int64_t row_bytes = cache.size(3) * 2;
  return {.map = tile_map({cache.data(), row_bytes, row_bytes, kPageTokens, cache.size(0) * cache.size(1)},
                          kPageTokens)};
}

}  // namespace

void gqa_prefill(const Queue& queue, const Gqa& op) {
  const Batch& batch = op.batch;
  const Attention attention = Attention::of(op, kQueryTokens).prefill_spans(batch);
  const Tensor& queries = op.queries;
  const int tokens = batch.token_count - batch.decode_count * batch.decode_width;
  const int most_tiles = attention.span_count + tokens / kQueryTokens;
  const Arguments a{
      .queries = tile_map({queries.data(), queries.size(1) * 2, queries.stride(0) * 2, queries.size(0)},
                          kQueryTokens),
      .keys = source_of(op.cache.keys),
      .values = source_of(op.cache.values),
      .attention = attention,
      .abort_flag = queue.abort_flag};
  with_format_of(op.cache, [&]<int kHeadDim, typename Element>() {
    launch(queue, prefill_kernel<kHeadDim / 64, kIsFp8<Element>>,
           {.blocks = dim3(std::min(most_tiles * attention.heads, queue.sm_count)),
            .threads = 3 * kWarpgroup,
            .shared_bytes = sizeof(Shared<kHeadDim / 64>)},
           a);
  });
}

}  // namespace shunter::cuda
