// Prefill attention over the paged cache. One persistent block an SM: a thread streams pages into shared
// memory, and two warpgroups take 64 queries of one head each. A warpgroup's softmax runs beside its own
// product with the values, and the two take turns at the tensor cores.

#include <algorithm>

#include "ops/cuda/attention.cuh"
#include "ops/cuda/sm90_wgmma.cuh"

namespace shunter::cuda {
namespace {

constexpr int kTileTokens = 128;                          // Of queries, and of keys.
constexpr int kPanelBytes = kTileTokens * kTileRowBytes;  // 64 channels of a tile.
constexpr int kStages = 2;
constexpr int kComputingWarps = 8;

struct Arguments {
  CUtensorMap queries;
  CUtensorMap keys;
  CUtensorMap values;
  Attention attention;
  volatile int* abort_flag;
};

template <int kPanels>
struct Shared {
  uint8_t queries[kPanels * kPanelBytes];
  uint8_t keys[kStages][kPanels * kPanelBytes];
  uint8_t values[kStages][kPanels * kPanelBytes];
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
  __device__ int key_tiles() const { return max(1, ceil_div(key_count(), kTileTokens)); }
};

/// Deals a span's tasks longest first, and to the blocks back and forth, which evens out the causal triangle.
class TaskWalk {
 public:
  __device__ bool next(const Attention& a, Task& task) {
    const int index = round_ * gridDim.x + (round_ % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    ++round_;
    for (; span_ < a.span_count; ++span_) {
      const Span span = a.spans[span_];
      const int tiles = ceil_div(span.token_count, kTileTokens);
      const int within = index - tasks_before_;
      if (within < tiles * a.heads) {
        const int skipped = (tiles - 1 - within / a.heads) * kTileTokens;
        task = {within % a.heads, span.first_token + skipped, min(kTileTokens, span.token_count - skipped),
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

template <int kPanels>
__device__ void load_tasks(const Arguments& a, Shared<kPanels>& shared) {
  constexpr int kPagesPerTile = kTileTokens / kPageTokens;
  const Attention& attention = a.attention;
  uint32_t query_turn = 0;
  uint32_t turn = 0;
  TaskWalk walk;
  for (Task task; walk.next(attention, task); ++query_turn) {
    const int kv_head = task.head / (attention.heads / attention.kv_heads);
    const int last_page = ceil_div(task.key_count(), kPageTokens) - 1;
    const auto load_cache = [&](Ring<kStages>& ring, auto& buffers, const CUtensorMap& map, int tile) {
      int matrices[kPagesPerTile];
#pragma unroll
      for (int i = 0; i < kPagesPerTile; ++i) {
        // A missing page is masked, so any other will do in its place.
        const int page =
            last_page < 0 ? 0 : attention.pages[task.first_page + min(tile * kPagesPerTile + i, last_page)];
        matrices[i] = page * attention.kv_heads + kv_head;
      }
      Barrier& filled = ring.claim(turn + tile, a.abort_flag);
      filled.arrive_expecting(kPanels * kPanelBytes);
#pragma unroll
      for (int i = 0; i < kPanels * kPagesPerTile; ++i) {
        load_tile(buffers[ring.stage(turn + tile)] + i * kPageTokens * kTileRowBytes, map,
                  {i / kPagesPerTile * kTileRowBytes, 0, matrices[i % kPagesPerTile]}, filled);
      }
    };

    load_cache(shared.key_ring, shared.keys, a.keys, 0);
    Barrier& filled = shared.query_ring.claim(query_turn, a.abort_flag);
    filled.arrive_expecting(kPanels * kPanelBytes);
    for (int panel = 0; panel < kPanels; ++panel) {
      load_tile(shared.queries + panel * kPanelBytes, a.queries,
                {(task.head * kPanels + panel) * kTileRowBytes, task.first_token, 0}, filled);
    }
    for (int tile = 0; tile < task.key_tiles(); ++tile) {
      if (tile + 1 < task.key_tiles()) load_cache(shared.key_ring, shared.keys, a.keys, tile + 1);
      load_cache(shared.value_ring, shared.values, a.values, tile);
    }
    turn += task.key_tiles();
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
  using Scores = float[kTileTokens / 2];
  using Weights = uint4[kTileTokens / 16];
  using Sums = float[kHeadDim / 2];

  __device__ void attend(const Task& task) {
    const int tiles = __shfl_sync(kAllLanes, task.key_tiles(), 0);
    RunningSoftmax softmax;
    Scores scores;
    Weights weights;
    Sums sums = {};

    shared_.query_ring.await(query_turn_, a_.abort_flag);
    shared_.key_ring.await(turn_, a_.abort_flag);
    start_scores(scores, turn_);
    wgmma_wait<0>();
    finish_scores(scores, softmax, task, 0);
    narrow(scores, weights);

    for (int tile = 1; tile < tiles; ++tile, ++turn_) {
      shared_.key_ring.await(turn_ + 1, a_.abort_flag);
      shared_.value_ring.await(turn_, a_.abort_flag);
      take_turn();
      start_scores(scores, turn_ + 1);
      softmax.correct(sums);
      start_sums(sums, weights);
      pass_turn();
      wgmma_wait<1>();
      finish_scores(scores, softmax, task, tile);
      finish_sums(sums);
      narrow(scores, weights);
    }

    shared_.query_ring.release(query_turn_);
    softmax.correct(sums);
    shared_.value_ring.await(turn_, a_.abort_flag);
    clear_values_from(task.key_count() - (tiles - 1) * kTileTokens);
    start_sums(sums, weights);
    finish_sums(sums);
    ++turn_;
    store(task, sums, softmax);
  }

  __device__ void start_scores(Scores& scores, uint32_t turn) {
    const TileOperand queries(shared_.queries + index_ * 64 * kTileRowBytes);
    const TileOperand keys(shared_.keys[Ring<kStages>::stage(turn)]);
    pin(scores);
    wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < kPanels * kTileRowBytes; byte += kWgmmaBytes) {
      const int offset = byte / kTileRowBytes * kPanelBytes + byte % kTileRowBytes;
      wgmma<false>(scores, queries.at(offset), keys.at(offset), byte > 0);
    }
    wgmma_commit();
  }

  __device__ void finish_scores(Scores& scores, RunningSoftmax& softmax, const Task& task, int tile) {
    pin(scores);
    shared_.key_ring.release(tile == 0 ? turn_ : turn_ + 1);
    // The last key of the tile that the warpgroup's first query may see.
    const int diagonal = task.first_position + index_ * 64 - tile * kTileTokens;
    if (diagonal < kTileTokens - 1) {
      const int lane = threadIdx.x % kWarp;
      const int last_visible = diagonal + threadIdx.x % kWarpgroup / kWarp * 16 + lane / 4 - lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < kTileTokens / 2; ++i) {
        if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last_visible) scores[i] = -INFINITY;
      }
    }
    softmax.absorb(scores, a_.attention.log2_scale);
    pin(scores);
  }

  __device__ static void narrow(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < kTileTokens / 16; ++i) weights[i] = as_operand(scores + 8 * i);
  }

  __device__ void start_sums(Sums& sums, const Weights& weights) {
    const TileOperand values(shared_.values[Ring<kStages>::stage(turn_)], kPanelBytes);
    pin(sums);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kTileTokens / 16; ++i)
      wgmma_from_registers(sums, weights[i], values.at(i * 16 * kTileRowBytes));
    wgmma_commit();
  }

  __device__ void finish_sums(Sums& sums) {
    wgmma_wait<0>();
    pin(sums);
    shared_.value_ring.release(turn_);
  }

  // What a page holds past a sequence's end is another's, and may be NaN, which a weight of 0 would not hide.
  // The two warpgroups write the same zeros, so neither waits for the other.
  __device__ void clear_values_from(int first_row) {
    if (first_row >= kTileTokens) return;
    uint8_t* tile = shared_.values[Ring<kStages>::stage(turn_)];
    for (int byte = first_row * kTileRowBytes + threadIdx.x % kWarpgroup * 16; byte < kPanelBytes;
         byte += kWarpgroup * 16) {
      for (int panel = 0; panel < kPanels; ++panel) store_16_bytes(tile + panel * kPanelBytes + byte, {});
    }
    fence_for_async_units();
    asm volatile("bar.sync %0, %1;" ::"r"(3 + index_), "n"(kWarpgroup) : "memory");
  }

  __device__ void store(const Task& task, const Sums& sums, const RunningSoftmax& softmax) {
    const int warp = threadIdx.x / kWarp - kWarpgroup / kWarp;
    RowStaging& staging = shared_.staging[warp];
    const float inverse[] = {__frcp_rn(fmaxf(softmax.total(0), 1e-30F)),
                             __frcp_rn(fmaxf(softmax.total(1), 1e-30F))};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        const float scale = inverse[i / 2 % 2];
        staging.pair<uint32_t>(i / 2 % 2, i / 4) =
            pack_bf16(sums[32 * panel + i] * scale, sums[32 * panel + i + 1] * scale);
      }
      staging.flush([&](int row, int byte, const uint4& vector) {
        if (warp * 16 + row >= task.token_count) return;
        const int64_t head_row = int64_t{task.first_token + warp * 16 + row} * a_.attention.heads + task.head;
        store_16_bytes(a_.attention.out + head_row * kHeadDim + panel * 64 + byte / 2, vector);
      });
    }
  }

  __device__ void take_turn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + index_), "n"(2 * kWarpgroup) : "memory");
  }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - index_), "n"(2 * kWarpgroup) : "memory");
  }

  const Arguments& a_;
  Shared<kPanels>& shared_;
  int index_;
  uint32_t query_turn_ = 0;
  uint32_t turn_ = 0;  // Of the values. Keys are one ahead, except at a task's first tile.
};

template <int kPanels>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) prefill_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kPanels>*>(memory);
  if (threadIdx.x == 0) {
    shared.query_ring.init(1, kComputingWarps);
    shared.key_ring.init(1, kComputingWarps);
    shared.value_ring.init(1, kComputingWarps);
  }
  __syncthreads();
  await_inputs();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<40>();
    if (threadIdx.x == 0) load_tasks(a, shared);
  } else {
    grow_registers<232>();
    Worker<kPanels>(a, shared, warpgroup - 1).run();
  }
}

CUtensorMap cache_map(const Tensor& cache) {
  const int64_t row_bytes = cache.size(3) * 2;
  return tile_map({cache.data(), row_bytes, row_bytes, kPageTokens, cache.size(0) * cache.size(1)},
                  kPageTokens);
}

}  // namespace

void attend_prefill(const Queue& queue, const Attend& op) {
  const Batch& batch = op.batch;
  const Attention attention =
      Attention::of(op, batch.decode_count, extent(batch.spans, 0) - batch.decode_count);
  const Tensor& queries = op.queries;
  const int most_tiles = attention.span_count + (batch.token_count - batch.decode_count) / kTileTokens;
  const bool narrow = op.cache.keys.size(3) == 64;
  launch(queue, narrow ? prefill_kernel<1> : prefill_kernel<2>,
         {.blocks = dim3(std::min(most_tiles * attention.heads, queue.sm_count)),
          .threads = 3 * kWarpgroup,
          .shared_bytes = static_cast<int>(narrow ? sizeof(Shared<1>) : sizeof(Shared<2>))},
         Arguments{
             .queries = tile_map(
                 {queries.data(), queries.size(1) * 2, queries.stride(0) * 2, queries.size(0)}, kTileTokens),
             .keys = cache_map(op.cache.keys),
             .values = cache_map(op.cache.values),
             .attention = attention,
             .abort_flag = queue.abort_flag});
}

}  // namespace shunter::cuda
