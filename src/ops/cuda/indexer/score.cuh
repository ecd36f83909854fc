#pragma once

#include "ops/cuda/indexer/plan.h"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

// The indexer's scores, for any tensor core instruction. Each block takes an equal run of a round's work. One
// warp loads queries and keys with TMA, and three warpgroups multiply them. Keys are the product's rows, so a
// lane finds a quarter of a token's heads in its own registers. While one warpgroup sums those, the others
// keep the tensor cores busy.
namespace shunter::cuda::scoring {

inline constexpr int kConsumers = kScoreWarpgroups * kWarpgroup;
inline constexpr int kThreads = kConsumers + kWarp;
inline constexpr int kQueryStages = 2;
inline constexpr int kKeyStages = 5;
/// A stage has a tile of keys for each warpgroup. With fewer, its barriers would take as long as its loads.
inline constexpr int kStageTiles = kScoreWarpgroups;
/// A stage's scales are used a little after its keys are released, so they have a longer ring.
inline constexpr int kScaleStages = kKeyStages + 1;
static_assert(kIndexerDim == kTileRowBytes);

using QueryRows = Fp8[kScoreColumns * kIndexerDim];
using KeyRows = Fp8[kIndexerTileKeys * kIndexerDim];
/// A lane's part of 64 keys by kScoreColumns, in the layout of sm90_wgmma.cuh.
using Products = float[kScoreColumns / 2];

struct Arguments {
  CUtensorMap queries;
  CUtensorMap keys;
  const float* weights;
  const float* key_scales;
  IndexerPlan plan;
  int round;
  int decode_tokens;
};

/// The part of one query tile's work that falls to a block.
struct Task {
  TokenPlan first_token;
  int number;  // It counts from 1. A stage that comes without the next number ends the block's work.
  int first_key_tile;
  int end_key_tile;
};

struct Shared {
  QueryRows queries[kQueryStages][kScoreWarpgroups];
  KeyRows keys[kKeyStages][kStageTiles];
  float weights[kQueryStages][kScoreWarpgroups * kScoreColumns];
  float key_scales[kScaleStages][kStageTiles * kIndexerTileKeys];
  Task tasks[kQueryStages];
  Pipeline<kQueryStages> query_pipeline;
  Pipeline<kKeyStages> key_pipeline;
};

/// Maps scores to integers that sort alike, with NaN highest. The result is never 0.
__device__ inline uint32_t rank_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0F);  // The sum has no -0, and its NaN is positive.
  return bits ^ (static_cast<uint32_t>(static_cast<int>(bits) >> 31) | 0x80000000U);
}

/// The first token in [low, high) whose work ends after `work`. The warp looks in 32 places at a time.
__device__ inline int token_with(int64_t work, const TokenPlan* tokens, int low, int high) {
  while (high - low > 1) {
    const int step = ceil_div(high - low, kWarp);
    const int last = min(low + static_cast<int>(threadIdx.x % kWarp + 1) * step, high) - 1;
    low += step * (__ffs(__ballot_sync(kAllLanes, tokens[last].work_end > work)) - 1);
    high = min(high, low + step);
  }
  return low;
}

/// Each lane holds the number of one page, and loads that page when its tile's turn comes.
__device__ inline void load_keys(const Arguments& a, Shared& shared, const Task& task, uint64_t policy,
                                 uint32_t& iter, volatile int* abort_flag) {
  const int lane = threadIdx.x % kWarp;
  const int shift = a.plan.ratio_shift;
  const int page_keys = kPageTokens >> shift;
  const int tiles_at_once = (kWarp >> shift) / kStageTiles * kStageTiles;
  const int own_tile = lane >> shift;
  const int place = lane * page_keys % (kStageTiles * kIndexerTileKeys);
  const TokenPlan& token = task.first_token;
  const int last_page = (token.position + token.tile_tokens - 1) / kPageTokens;
  const auto page_from = [&](int tile) {
    return a.plan.pages[token.first_page + min((tile << shift) + lane, last_page)];
  };
  int next_page = page_from(task.first_key_tile);
  for (int first = task.first_key_tile; first < task.end_key_tile; first += tiles_at_once) {
    const int row = next_page * page_keys;
    next_page = page_from(first + tiles_at_once);
    const int end = min(tiles_at_once, task.end_key_tile - first);
    for (int tile = 0; tile < end; tile += kStageTiles, ++iter) {
      Mbarrier& full = shared.key_pipeline.producer_acquire(iter, abort_flag);
      const int tiles = min(kStageTiles, end - tile);
      if (own_tile >= tile && own_tile < tile + tiles) {
        if (place == 0) full.arrive_expect_tx(tiles * kIndexerTileKeys * (kIndexerDim + sizeof(float)));
        tma_load(shared.keys[shared.key_pipeline.stage(iter)][0] + place * kIndexerDim, a.keys, {.row = row},
                 full, policy);
        tma_load_1d(shared.key_scales[iter % kScaleStages] + place, a.key_scales + row,
                    page_keys * sizeof(float), full);
      }
      __syncwarp();
    }
  }
}

__device__ inline void produce(const Arguments& a, Shared& shared, volatile int* abort_flag) {
  const IndexerPlan& plan = a.plan;
  const bool is_first_lane = threadIdx.x % kWarp == 0;
  const RoundStart start = plan.rounds[a.round];
  const RoundStart stop = plan.rounds[a.round + 1];
  const int64_t share = (stop.work - start.work + gridDim.x - 1) / gridDim.x;
  int64_t work = start.work + blockIdx.x * share;
  const int64_t end = min(work + share, stop.work);
  uint32_t key_iter = 0;
  int tasks = 0;
  for (int token = start.token; work < end; ++token) {
    token = token_with(work, plan.tokens, token, stop.token);
    Task task{.first_token = plan.tokens[token], .number = tasks + 1};
    const TokenPlan& own = task.first_token;
    const int each = plan.work_of_key_tile(own.tile_tokens);
    const int64_t before = own.work_end - each * own.key_tiles;
    task.first_key_tile = ceil_div(static_cast<int>(work - before), each);
    task.end_key_tile = ceil_div(static_cast<int>(min(end, own.work_end) - before), each);
    work = own.work_end;

    Mbarrier& full = shared.query_pipeline.producer_acquire(tasks, abort_flag);
    const uint32_t stage = shared.query_pipeline.stage(tasks++);
    if (is_first_lane) {
      const int columns = own.tile_tokens * plan.heads;
      const int parts = ceil_div(columns, kScoreColumns);
      shared.tasks[stage] = task;
      full.arrive_expect_tx(parts * sizeof(QueryRows) + columns * sizeof(float));
      for (int part = 0; part < parts; ++part)
        tma_load(shared.queries[stage][part], a.queries, {.row = token * plan.heads + part * kScoreColumns},
                 full);
      tma_load_1d(shared.weights[stage], a.weights + token * plan.heads, columns * sizeof(float), full);
    }
    __syncwarp();
    // Only a prompt's other query tiles read the same keys again.
    load_keys(a, shared, task, token < a.decode_tokens ? evict_first() : evict_normally(), key_iter,
              abort_flag);
  }
  Mbarrier& full = shared.query_pipeline.producer_acquire(tasks, abort_flag);
  if (is_first_lane) full.arrive();
}

/// The scores that one lane of a warpgroup makes for a task. The order of the sums is the same for every
/// token and key.
template <int kHeads>
class LaneScores {
 public:
  static constexpr int kTokens = kScoreColumns / kHeads;

  /// `part` says which kScoreColumns of the query tile the warpgroup has.
  __device__ LaneScores(const IndexerPlan& plan, const TokenPlan& first_token, const float* weights,
                        int part) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kScoreColumns / 4; ++i)
      weights_[i] = weights[part * kScoreColumns + i / 2 * 8 + lane % 4 * 2 + i % 2];
#pragma unroll
    for (int pair = 0; pair < kTokens / 2; ++pair) {
      const int member = part * kTokens + 2 * pair + lane % 2;
      const int first_tile = first_token.first_tile + member * first_token.key_tiles;
      first_score_[pair] = member < first_token.tile_tokens ? first_tile * kIndexerTileKeys : -1;
      visible_[pair] = plan.visible_keys(first_token.position + member);
    }
  }

  /// The key of a tile whose score this lane stores.
  __device__ static int row() {
    return threadIdx.x % kWarpgroup / kWarp * kIndexerGroupKeys + threadIdx.x % kWarp / 4 +
           threadIdx.x % 4 / 2 * 8;
  }

  /// Sums the lane's own heads, after which `products` is free.
  __device__ void sum_heads(const Products& products) {
#pragma unroll
    for (int pair = 0; pair < kTokens / 2; ++pair) {
      float sums[2][2] = {};  // [token][row]
#pragma unroll
      for (int i = 0; i < kHeads; ++i) {
        const int column = (2 * pair + i % 4 / 2) * kHeads / 4 + i / 4;
        sums[i % 4 / 2][i % 2] +=
            weights_[column] * fmaxf(products[column / 2 * 4 + i % 2 * 2 + column % 2], 0);
      }
      for (int row = 0; row < 2; ++row) sums_[pair][row] = halve(sums[0][row], sums[1][row], 1);
    }
  }

  /// Finishes the last `sum_heads`, which was for this lane's `key`.
  __device__ void store(const IndexerPlan& plan, int key, float scale) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int pair = 0; pair < kTokens / 2; ++pair) {
      const float score = scale * halve(sums_[pair][0], sums_[pair][1], 2);
      const uint32_t rank = key < visible_[pair] ? rank_of(score) : 0;
      const uint32_t even = __reduce_max_sync(kAllLanes, lane % 2 == 0 ? rank : 0);
      const uint32_t odd = __reduce_max_sync(kAllLanes, lane % 2 == 0 ? 0 : rank);
      const uint32_t place = first_score_[pair] + key;
      if (first_score_[pair] >= 0) plan.scores[place] = rank;
      if (first_score_[pair] >= 0 && lane < 2)
        plan.maxima[place / kIndexerGroupKeys] = lane == 0 ? even : odd;
    }
  }

 private:
  /// Of two lanes `distance` apart, the first gets the sum of both `first` values, and the other the rest.
  __device__ static float halve(float first, float second, int distance) {
    const bool is_second = (threadIdx.x & distance) != 0;
    return (is_second ? second : first) + __shfl_xor_sync(kAllLanes, is_second ? first : second, distance);
  }

  float weights_[kScoreColumns / 4];
  // Of each pair of tokens, even lanes take the first.
  int first_score_[kTokens / 2];  // Negative if the query tile lacks the token.
  int visible_[kTokens / 2];
  float sums_[kTokens / 2][2];
};

template <int kHeads, typename Multiply>
__device__ void consume(const IndexerPlan& plan, Shared& shared, volatile int* abort_flag) {
  using Scores = LaneScores<kHeads>;
  const int warpgroup = warpgroup_index();
  const int row = keep_in_register(Scores::row());
  Products products = {};
  uint32_t key_iter = 0;
  for (int number = 0;; ++number) {
    shared.query_pipeline.consumer_wait(number, abort_flag);
    const uint32_t query_stage = shared.query_pipeline.stage(number);
    const Task& task = shared.tasks[query_stage];
    if (uniform(task.number) != number + 1) return;
    const int tile_tokens = uniform(task.first_token.tile_tokens);
    const bool takes_turns = tile_tokens <= Scores::kTokens;
    const int part = takes_turns ? 0 : warpgroup;
    const int own_first = takes_turns ? warpgroup : 0;
    const int own_end = takes_turns ? warpgroup + 1 : part * Scores::kTokens < tile_tokens ? kStageTiles : 0;
    Scores scores(plan, task.first_token, shared.weights[query_stage], part);

    // A tile's scores are stored while the next tile is multiplied.
    int summed_tile = -1;
    const float* summed_scales = nullptr;
    const auto store_summed = [&] {
      if (summed_tile >= 0) scores.store(plan, summed_tile * kIndexerTileKeys + row, summed_scales[row]);
      summed_tile = -1;
    };
    const int end = uniform(task.end_key_tile);
    for (int first = uniform(task.first_key_tile); first < end; first += kStageTiles, ++key_iter) {
      shared.key_pipeline.consumer_wait(key_iter, abort_flag);
      const KeyRows* keys = shared.keys[shared.key_pipeline.stage(key_iter)];
      const float* scales = shared.key_scales[key_iter % kScaleStages];
#pragma unroll 1
      for (int tile = own_first; tile < min(own_end, end - first); ++tile) {
        Multiply{}(products, keys[tile], shared.queries[query_stage][part], store_summed);
        scores.sum_heads(products);
        summed_tile = first + tile;
        summed_scales = scales + tile * kIndexerTileKeys;
      }
      if (first + kStageTiles >= end) store_summed();
      shared.key_pipeline.consumer_release(key_iter);
    }
    shared.query_pipeline.consumer_release(number);
  }
}

/// A whole warpgroup calls `Multiply{}(products, keys, queries, meanwhile)`, which calls `meanwhile()` once
/// and returns with the result.
template <int kHeads, typename Multiply>
__global__ void __launch_bounds__(kThreads, 1)
    score_keys_kernel(const __grid_constant__ Arguments a, volatile int* abort_flag) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    for (Task& task : shared.tasks) task.number = 0;
    shared.query_pipeline.init(1, kConsumers / kWarp);
    shared.key_pipeline.init(1, kConsumers / kWarp);
    prefetch_tma_descriptor(a.queries);
    prefetch_tma_descriptor(a.keys);
  }
  __syncthreads();
  pdl_wait();
  warpgroup_index() == kScoreWarpgroups ? produce(a, shared, abort_flag)
                                        : consume<kHeads, Multiply>(a.plan, shared, abort_flag);
}

template <typename Multiply>
void launch_scoring(const Queue& queue, const SelectKeys& op, const IndexerPlan& plan, int round) {
  const auto rows_of = [](const Tensor& tensor) {
    return MatrixStack{tensor.data(), kIndexerDim, kIndexerDim, tensor.shape().elements() / kIndexerDim};
  };
  launch(queue, plan.heads == 64 ? score_keys_kernel<64, Multiply> : score_keys_kernel<32, Multiply>,
         {.blocks = dim3(queue.sm_count), .threads = kThreads, .shared_bytes = sizeof(Shared)},
         Arguments{.queries = tma_descriptor(rows_of(op.workspace.queries), kScoreColumns),
                   .keys = tma_descriptor(rows_of(op.cache.keys), extent(op.cache.keys, 2)),
                   .weights = op.workspace.weights.data<float>(),
                   .key_scales = op.cache.scales.data<float>(),
                   .plan = plan,
                   .round = round,
                   .decode_tokens = op.batch.decode_count * op.batch.decode_width},
         queue.abort_flag);
}

}  // namespace shunter::cuda::scoring
