// The GEMM for tens of rows a group, dense or grouped, in BF16 or block FP8. Weights are the M side of WGMMA
// (swap-AB) and never pass through registers. Each SM has one persistent block, with tiles of 128 weight
// rows: a producer warp loads weights by TMA, another gathers the input, and two consumer warpgroups
// multiply. The next kernel's block fits beside it, so a second GEMM prefetches as the first ends: see
// `signal_of_sm`.
//
// A gated block reads all its gate rows, then its up rows: 128 long runs load 5% faster than 256 short ones.

#include <utility>

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/sm90/sm90_gemm.h"
#include "ops/cuda/gemm/tile_scheduler.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/pipeline_state.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

namespace shunter::cuda {
namespace {

constexpr int kColumns = kScaleBlock;
constexpr int kTokens = kSwapAbRows;
constexpr int kStages = 5;
constexpr int kConsumerThreads = 2 * kWarpgroup;
constexpr int kListedTiles = 64;
constexpr int kStoredRows = 16;  // The rows that the epilogue stages at a time.
constexpr int kSignals = 256;

struct alignas(32) Signal {
  volatile int is_set;
};

struct Arguments {
  CUtensorMap weights[2];  // As in TmaGemmArgs.
  GemmArgs gemm;
  volatile int* abort_flag;
  int split_steps;  // The K steps of a split. Under split-K, a tile's `expert` is its split.
  int splits;
  float4* partial_sums;  // [tiles][splits][kTokens / 8][kConsumerThreads]
  int* arrivals;         // [tiles], which are 0 between kernels.
  Signal* signals;       // [kSignals]
  bool is_second;        // Whether this is the second of two grouped GEMMs.
};

struct KSteps {
  int first;
  int end;
  int matrix;

  __device__ KSteps(const Arguments& a, const Tile& tile) {
    const int index = uniform(tile.expert);
    first = a.splits > 1 ? index * a.split_steps : 0;
    end = min(first + a.split_steps, ceil_div(a.gemm.row_bytes(), kStepBytes));
    matrix = a.splits > 1 ? 0 : index;
  }
};

struct Shared {
  uint8_t weights[kStages][kColumns * kStepBytes];
  uint8_t inputs[kStages][kTokens * kStepBytes];
  float scales[kStages][kTokens + 4];        // Each input row's, and then the weights'.
  float results[kStoredRows][kColumns + 4];  // The padding avoids bank conflicts.
  bool is_last_split;
  Tile tiles[kListedTiles];
  int tiles_of_warps[kConsumerThreads / kWarp];
  Mbarrier full[kStages];
  Mbarrier empty[kStages];
  Mbarrier has_inputs;
};

/// The tile scheduler, which the whole block calls. It lists the block's tiles from its `first`, and returns
/// how many are left. Each consumer thread takes two groups, since a serial scan would delay the first load.
__device__ int list_tiles(const Arguments& a, Shared& shared, int first) {
  const GemmArgs& g = a.gemm;
  static_assert(kMaxExperts <= 2 * kConsumerThreads);
  const uint32_t across = ceil_div(g.n, kColumns);
  ExpertGroup groups[2];
  uint32_t runs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int index = threadIdx.x < kConsumerThreads ? 2 * threadIdx.x + i : kMaxExperts;
    groups[i] = index < g.group_count ? load_group(g, index) : ExpertGroup{};
    if (a.splits > 1 && index < a.splits) groups[i] = {index, 0, g.rows};
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) runs[i] = ceil_div(static_cast<uint32_t>(groups[i].row_count), kTokens);
  const uint32_t within_warp = running_sum((runs[0] + runs[1]) * across);
  if (threadIdx.x < kConsumerThreads && threadIdx.x % kWarp == kWarp - 1)
    shared.tiles_of_warps[threadIdx.x / kWarp] = within_warp;
  __syncthreads();

  const int lane = threadIdx.x % kWarp;
  const uint32_t of_warp = lane < kConsumerThreads / kWarp ? shared.tiles_of_warps[lane] : 0;
  uint32_t begin = __reduce_add_sync(kAllLanes, lane < threadIdx.x / kWarp ? of_warp : 0) + within_warp -
                   (runs[0] + runs[1]) * across;
  const auto taken_before = [](uint32_t tile) {
    return static_cast<int>((tile + gridDim.x - 1 - blockIdx.x) / gridDim.x);
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (runs[i] == 0) continue;
    const uint32_t end = begin + runs[i] * across;
    // Neighbouring blocks take the same weights, so HBM delivers them once.
    for (int own = max(taken_before(begin), first); own < first + kListedTiles; ++own) {
      const uint32_t tile = own * gridDim.x + blockIdx.x;
      if (tile >= end) break;
      const int skipped = (tile - begin) % runs[i] * kTokens;
      shared.tiles[own - first] = {groups[i].expert, groups[i].first_row + skipped,
                                   min(kTokens, groups[i].row_count - skipped),
                                   static_cast<int>((tile - begin) / runs[i] * kColumns)};
    }
    begin = end;
  }
  const int left = taken_before(__reduce_add_sync(kAllLanes, of_warp)) - first;
  __syncthreads();
  return left;
}

/// HBM would idle from a first GEMM's last load until the second has its input. So the second fills its
/// pipeline just then, when the first one's block on its SM sets this signal. Filling it any sooner only
/// delays the first. A signal that is stale or missing costs nothing but that time.
__device__ volatile int& signal_of_sm(const Arguments& a) {
  uint32_t sm;
  asm("mov.u32 %0, %%smid;" : "=r"(sm));
  return a.signals[sm % kSignals].is_set;
}

// One producer warp calls each of the next four functions.
__device__ void await_signal(const Arguments& a, Shared& shared) {
  while (uniform(signal_of_sm(a) == 0 && !shared.has_inputs.has_completed())) __nanosleep(100);
}

__device__ void signal_once_empty(const Arguments& a, Shared& shared, PipelineState<kStages> state) {
  for (int i = 0; i < kStages; ++i, state.advance())
    shared.empty[state.stage].wait(state.parity ^ 1, a.abort_flag);
  signal_of_sm(a) = 1;
}

__device__ void load_weights(const Arguments& a, Shared& shared, const Tile& tile,
                             PipelineState<kStages>& state) {
  const int column = uniform(tile.column);
  const KSteps steps(a, tile);
  for (int matrix = 0; matrix <= int{a.gemm.gated()}; ++matrix) {
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step, state.advance()) {
      if (state.parity == 1 && state.stage == 0) pdl_wait();  // The pipeline is full here.
      shared.empty[state.stage].wait(state.parity ^ 1, a.abort_flag);
      if (!elect_one()) continue;
      shared.full[state.stage].arrive_expect_tx(kColumns * kStepBytes);
      tma_load(shared.weights[state.stage], a.weights[matrix], {step * kStepBytes, column, steps.matrix},
               shared.full[state.stage], evict_first());
    }
  }
}

// Rows past the tile's last keep what they had, which reaches only results that are dropped.
template <bool kFp8>
__device__ void load_inputs(const Arguments& a, Shared& shared, const Tile& tile, uint32_t source,
                            PipelineState<kStages>& state) {
  const int row_count = uniform(tile.row_count);
  constexpr int kRowsAtOnce = kWarp / 8;
  const GemmArgs& g = a.gemm;
  const int lane = threadIdx.x % kWarp;
  const uint32_t row_vectors = g.row_bytes() / 16;
  uint32_t sources[kTokens / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kTokens / kRowsAtOnce; ++i)
    sources[i] = __shfl_sync(kAllLanes, source * row_vectors, i * kRowsAtOnce + lane / 8);
  const uint32_t places[] = {
      keep_in_register(shared_address(shared.inputs[0] + swizzled(lane / 8, lane % 8))),
      keep_in_register(shared_address(shared.inputs[0] + swizzled(lane / 8 + 4, lane % 8)))};
  const uint32_t scale_place = keep_in_register(shared_address(&shared.scales[0][lane]));
  const int rows_left = static_cast<int>(keep_in_register(row_count - lane / 8));
  const KSteps steps(a, tile);

  for (int matrix = 0; matrix <= int{g.gated()}; ++matrix) {
    const float* input_scale = g.input_scales + source * ceil_div(g.k, kScaleBlock);
    const float* weight_scale =
        (matrix == 0 ? g.weight_scales : g.up_scales) + g.scale_offset(steps.matrix, tile.column);
#pragma unroll 1
    for (uint32_t step = steps.first; step < steps.end; ++step, state.advance()) {
      const uint32_t vector = 8 * step + lane % 8;
      const uint4* input = static_cast<const uint4*>(g.input) + min(vector, row_vectors - 1);
      shared.empty[state.stage].wait(state.parity ^ 1, a.abort_flag);
#pragma unroll
      for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
        if (i % 4 == 0 && i * kRowsAtOnce >= row_count) break;
        if (i * kRowsAtOnce < rows_left) {
          cp_async(places[i % 2] + (state.stage * kTokens + i / 2 * 8) * kStepBytes, input, sources[i],
                   vector < row_vectors);
        }
      }
      if constexpr (kFp8) {
        const uint32_t place = scale_place + state.stage * sizeof(shared.scales[0]);
        if (lane < row_count) cp_async(place, input_scale + step);
        if (lane == 0) cp_async(place + kTokens * sizeof(float), weight_scale + step);
      }
      shared.full[state.stage].arrive_after_copies();
    }
  }
}

// The main loop over one matrix, for a warpgroup's 64 weight rows.
template <bool kFp8>
__device__ void multiply(float (&sums)[kTokens / 2], const Arguments& a, Shared& shared, const KSteps& steps,
                         PipelineState<kStages>& state) {
  const int half = warpgroup_index() * kColumns / 2 * kStepBytes;
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int left = steps.end - steps.first; left > 0; --left, state.advance()) {
    const WgmmaOperand weights(shared.weights[state.stage] + half);
    const WgmmaOperand inputs(shared.inputs[state.stage]);
    float unscaled[kTokens / 2];
    auto& products = kFp8 ? unscaled : sums;
    shared.full[state.stage].wait(state.parity, a.abort_flag);
    fence_registers(products);
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes) {
      wgmma_ss<kFp8>(products, weights.at(byte), inputs.at(byte), !kFp8 || byte > 0);
    }
    wgmma_commit();
    float2 scales[kTokens / 8];
    if constexpr (kFp8) {
      const float* staged = shared.scales[state.stage];
#pragma unroll
      for (int j = 0; j < kTokens / 8; ++j) {
        const float2 pair = reinterpret_cast<const float2*>(staged)[4 * j + threadIdx.x % 4];
        scales[j] = {pair.x * staged[kTokens], pair.y * staged[kTokens]};
      }
    }
    wgmma_wait<0>();
    fence_registers(products);
    shared.empty[state.stage].arrive();
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i)
        sums[i] += unscaled[i] * (i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y);
    }
  }
}

__device__ void sync_consumers() { named_barrier_sync<kConsumerThreads>(1); }

// The last of a tile's splits to finish adds them up, always in the same order. The others get false.
__device__ bool reduce_split_k(const Arguments& a, Shared& shared, const Tile& tile,
                               float (&sums)[kTokens / 2]) {
  constexpr int kVectors = kTokens / 8;
  const int index = tile.first_row / kTokens * ceil_div(a.gemm.n, kColumns) + tile.column / kColumns;
  const auto place = [&](int split, int i) {
    return a.partial_sums + ((index * a.splits + split) * kVectors + i) * kConsumerThreads + threadIdx.x;
  };
#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    *place(tile.expert, i) = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  sync_consumers();
  if (threadIdx.x == 0) {
    int earlier;  // The count wraps to 0 with the last.
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(a.arrivals + index), "r"(a.splits - 1)
                 : "memory");
    shared.is_last_split = earlier == a.splits - 1;
  }
  sync_consumers();
  if (!uniform(shared.is_last_split)) return false;

  for (float& sum : sums) sum = 0;
#pragma unroll 2
  for (int split = 0; split < a.splits; ++split) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 more = __ldcg(place(split, i));
      sums[4 * i] += more.x, sums[4 * i + 1] += more.y, sums[4 * i + 2] += more.z, sums[4 * i + 3] += more.w;
    }
  }
  return true;
}

template <bool kFp8>
__device__ void consume_tile(const Arguments& a, Shared& shared, const Tile& tile,
                             PipelineState<kStages>& state) {
  constexpr int kRowLanes = kColumns / Float8::kSize;
  constexpr int kPartSums = kStoredRows / 2;
  const GemmArgs& g = a.gemm;
  const int lane = threadIdx.x % kWarp;
  const int row_count = uniform(tile.row_count);
  const int lane_row = epilogue::scatter_row(g, lane, row_count, tile.first_row);
  const KSteps steps(a, tile);
  const auto column_of = [&](int i) { return threadIdx.x / kWarp * 16 + lane / 4 + i / 2 % 2 * 8; };
  const auto project = [&](float(&results)[kTokens / 2], bool is_up) {
    multiply<kFp8>(results, a, shared, steps, state);
    if (kFp8 && g.has_row_scales()) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i)
        results[i] =
            epilogue::Channel::of<true>(g, is_up, steps.matrix, tile.column + column_of(i))(results[i]);
    }
  };
  float sums[kTokens / 2];
  project(sums, false);
  if (g.gated()) {
    float ups[kTokens / 2];
    project(ups, true);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i] = epilogue::activate(sums[i], ups[i], g.swiglu_limit);
  }

  if (a.splits > 1 && !reduce_split_k(a, shared, tile, sums)) return;

  const int row = threadIdx.x / kRowLanes;
  const int offset = threadIdx.x % kRowLanes * Float8::kSize;
#pragma unroll
  for (int part = 0; part < kTokens / kStoredRows; ++part) {
    if (part * kStoredRows >= row_count) break;
    sync_consumers();  // The last results have been read.
#pragma unroll
    for (int i = 0; i < kPartSums; ++i)
      shared.results[i / 4 * 8 + lane % 4 * 2 + i % 2][column_of(i)] = sums[part * kPartSums + i];
    sync_consumers();
    epilogue::store(g, __shfl_sync(kAllLanes, lane_row, part * kStoredRows + row), tile.column + offset,
                    load8(&shared.results[row][offset]));
  }
}

template <bool kFp8>
__global__ void __launch_bounds__(kConsumerThreads + 2 * kWarp, 2)
    sm90_swap_ab_gemm_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const GemmArgs& g = a.gemm;
  const int producer = uniform(threadIdx.x / kWarp) - kConsumerThreads / kWarp;
  prefetch_arguments(a);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(kWarp + 1);
    shared.empty[threadIdx.x].init(kConsumerThreads);
    if (threadIdx.x == 0) shared.has_inputs.init(1);
    fence_proxy_async();
  }
  if (threadIdx.x == kConsumerThreads) {
    for (const CUtensorMap& map : a.weights) prefetch_tma_descriptor(map);
  }
  __syncthreads();
  if (!g.is_settled) pdl_wait();

  PipelineState<kStages> state;
  for (int first = 0;; first += kListedTiles) {
    const int left = uniform(list_tiles(a, shared, first));
    const int count = min(left, kListedTiles);
    if (producer == 0) {
      if (a.is_second && first == 0) await_signal(a, shared);
      for (int i = 0; i < count; ++i) load_weights(a, shared, shared.tiles[i], state);
      if (!g.is_settled && left <= kListedTiles) signal_once_empty(a, shared, state);
    } else if (producer == 1) {
      // A load queues behind all of the SM's earlier ones, so the next tile's rows are looked up ahead.
      const auto source_of = [&](int i) {
        const Tile& tile = shared.tiles[i];
        return i < count ? g.input_row(tile.first_row +
                                       min(static_cast<int>(threadIdx.x % kWarp), tile.row_count - 1))
                         : 0;
      };
      int next = source_of(0);
      pdl_wait();
      if (a.is_second && first == 0 && elect_one()) {
        shared.has_inputs.arrive();
        signal_of_sm(a) = 0;
      }
      for (int i = 0; i < count; ++i)
        load_inputs<kFp8>(a, shared, shared.tiles[i], std::exchange(next, source_of(i + 1)), state);
      cp_async_wait_all();
    } else {
      pdl_wait();
      for (int i = 0; i < count; ++i) consume_tile<kFp8>(a, shared, shared.tiles[i], state);
    }
    if (left <= kListedTiles) return;
  }
}

}  // namespace

int64_t swap_ab_workspace_bytes(int sm_count) {
  return kTileCounterBytes + kSignals * sizeof(Signal) +
         int64_t{sm_count} * (kColumns * kTokens * sizeof(float) + sizeof(int));
}

void swap_ab_gemm(const Queue& queue, const GemmArgs& gemm, int max_k_splits, void* workspace) {
  const int steps = ceil_div(gemm.row_bytes(), kStepBytes);
  const int split_steps = ceil_div(steps, max_k_splits);
  const int splits = ceil_div(steps, split_steps);
  auto* const signals = reinterpret_cast<Signal*>(static_cast<uint8_t*>(workspace) + kTileCounterBytes);
  auto* const partial_sums = reinterpret_cast<float4*>(signals + kSignals);
  auto* const arrivals = reinterpret_cast<int*>(partial_sums + queue.sm_count * kColumns * kTokens / 4);
  const TmaGemmArgs tma = TmaGemmArgs::of(queue, gemm);
  static_assert(sizeof(Shared) <= kSmallBlockBytes);
  const bool is_second = gemm.groups != nullptr && gemm.is_settled;
  launch(queue,
         gemm.format == Format::kBlockFp8 ? sm90_swap_ab_gemm_kernel<true> : sm90_swap_ab_gemm_kernel<false>,
         {.blocks = persistent_blocks(queue, gemm, kTokens, splits),
          .threads = kConsumerThreads + 2 * kWarp,
          .shared_bytes = is_second ? kSmallBlockBytes : kLargeBlockBytes,
          .max_carveout = true},
         Arguments{{tma.weights[0], tma.weights[1]},
                   gemm,
                   queue.abort_flag,
                   split_steps,
                   splits,
                   partial_sums,
                   arrivals,
                   signals,
                   is_second});
}

}  // namespace shunter::cuda
