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
inline constexpr int kKeyStages = 14;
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
  KeyRows keys[kKeyStages];
  float weights[kQueryStages][kScoreWarpgroups * kScoreColumns];
  float key_scales[kKeyStages][kIndexerTileKeys];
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
  const int place = lane * page_keys % kIndexerTileKeys;
  const TokenPlan& token = task.first_token;
  const int last_page = (token.position + token.tile_tokens - 1) / kPageTokens;
  const auto page_from = [&](int tile) {
    return a.plan.pages[token.first_page + min((tile << shift) + lane, last_page)];
  };
  int next_page = page_from(task.first_key_tile);
  for (int first = task.first_key_tile; first < task.end_key_tile; first += kWarp >> shift) {
    const int row = next_page * page_keys;
    next_page = page_from(first + (kWarp >> shift));
    for (int tile = 0; tile < min(kWarp >> shift, task.end_key_tile - first); ++tile, ++iter) {
      Mbarrier& full = shared.key_pipeline.producer_acquire(iter, abort_flag);
      const uint32_t stage = shared.key_pipeline.stage(iter);
      if (lane >> shift == tile) {
        if (place == 0) full.arrive_expect_tx(sizeof(KeyRows) + sizeof(shared.key_scales[0]));
        tma_load(shared.keys[stage] + place * kIndexerDim, a.keys, {.row = row}, full, policy);
        tma_load_1d(shared.key_scales[stage] + place, a.key_scales + row, page_keys * sizeof(float), full);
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

/// Sums two tokens' heads, which start at `first` of the lane's columns. Lane 4g + t gets the score of token
/// t % 2, for row g + 8 * (t / 2). The order of the sums is the same for every token and key.
template <int kHeads>
__device__ float sum_heads(const Products& products, const float (&weights)[kScoreColumns / 4], int first) {
  float sums[2][2] = {};  // [token][row]
#pragma unroll
  for (int i = 0; i < kHeads / 4; ++i) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int column = first + part / 2 * kHeads / 4 + i;
      const float product = products[column / 2 * 4 + part % 2 * 2 + column % 2];
      sums[part / 2][part % 2] += weights[column] * fmaxf(product, 0);
    }
  }
  const auto halve = [](float even, float odd, int distance) {
    const bool is_odd = (threadIdx.x & distance) != 0;
    return (is_odd ? odd : even) + __shfl_xor_sync(kAllLanes, is_odd ? even : odd, distance);
  };
  return halve(halve(sums[0][0], sums[1][0], 1), halve(sums[0][1], sums[1][1], 1), 2);
}

template <int kHeads, typename Multiply>
__device__ void consume(const IndexerPlan& plan, Shared& shared, volatile int* abort_flag) {
  constexpr int kTokens = kScoreColumns / kHeads;
  const int warpgroup = warpgroup_index();
  const int lane = threadIdx.x % kWarp;
  const int row = threadIdx.x % kWarpgroup / kWarp * kIndexerGroupKeys + lane / 4 + lane % 4 / 2 * 8;
  Products products = {};
  uint32_t key_iter = 0;
  for (int number = 0;; ++number) {
    shared.query_pipeline.consumer_wait(number, abort_flag);
    const uint32_t query_stage = shared.query_pipeline.stage(number);
    const Task& task = shared.tasks[query_stage];
    if (uniform(task.number) != number + 1) return;
    const int tile_tokens = uniform(task.first_token.tile_tokens);
    const bool takes_turns = tile_tokens <= kTokens;
    const int part = takes_turns ? 0 : warpgroup;

    float weights[kScoreColumns / 4];
#pragma unroll
    for (int i = 0; i < kScoreColumns / 4; ++i)
      weights[i] = shared.weights[query_stage][part * kScoreColumns + i / 2 * 8 + lane % 4 * 2 + i % 2];
    int first_score[kTokens / 2];  // Negative if the query tile lacks the token.
    int visible[kTokens / 2];
#pragma unroll
    for (int pair = 0; pair < kTokens / 2; ++pair) {
      const int member = part * kTokens + 2 * pair + lane % 2;
      const int first_tile = task.first_token.first_tile + member * task.first_token.key_tiles;
      first_score[pair] = member < tile_tokens ? first_tile * kIndexerTileKeys : -1;
      visible[pair] = plan.visible_keys(task.first_token.position + member);
    }

    const int end = uniform(task.end_key_tile);
    for (int tile = uniform(task.first_key_tile); tile < end; ++tile, ++key_iter) {
      shared.key_pipeline.consumer_wait(key_iter, abort_flag);
      if (takes_turns ? key_iter % kScoreWarpgroups == warpgroup : part * kTokens < tile_tokens) {
        const uint32_t stage = shared.key_pipeline.stage(key_iter);
        const float scale = shared.key_scales[stage][row];
        Multiply{}(products, shared.keys[stage], shared.queries[query_stage][part]);
        const int key = tile * kIndexerTileKeys + row;
#pragma unroll
        for (int pair = 0; pair < kTokens / 2; ++pair) {
          const float score = scale * sum_heads<kHeads>(products, weights, pair * kHeads / 2);
          const uint32_t rank = key < visible[pair] ? rank_of(score) : 0;
          const uint32_t even = __reduce_max_sync(kAllLanes, lane % 2 == 0 ? rank : 0);
          const uint32_t odd = __reduce_max_sync(kAllLanes, lane % 2 == 0 ? 0 : rank);
          const uint32_t place = first_score[pair] + key;
          if (first_score[pair] >= 0) plan.scores[place] = rank;
          if (first_score[pair] >= 0 && lane < 2)
            plan.maxima[place / kIndexerGroupKeys] = lane == 0 ? even : odd;
        }
      }
      shared.key_pipeline.consumer_release(key_iter);
    }
    shared.query_pipeline.consumer_release(number);
  }
}

/// `Multiply{}(products, keys, queries)` is called by a whole warpgroup, and returns with the result.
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
