// The GEMM for tens of rows a group, dense or grouped, in BF16 or block FP8. Weights sit on the M side of the
// tensor-core instruction and never pass through registers. One persistent block an SM takes tiles of 128
// weight rows: a warp streams the weights, another gathers the input, and two warpgroups multiply. The next
// kernel's block fits beside it, so a second projection's weights are on their way as the first ends: see
// `cue_of_sm`.
//
// A gated block reads all of its gate rows and then its up rows: memory delivers 128 long runs 5% faster than
// 256 short ones.

#include <utility>

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/tile_scheduler.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

namespace shunter::cuda {
namespace {

constexpr int kColumns = kScaleBlock;
constexpr int kTokens = kSwapAbRows;
constexpr int kStages = 5;
constexpr int kComputingThreads = 2 * kWarpgroup;
constexpr int kListedTiles = 64;
constexpr int kStoredRows = 16;  // At once.
constexpr int kCues = 256;

struct alignas(32) Cue {
  volatile int is_given;
};

struct Arguments {
  CUtensorMap weights[2];  // The second is `up`.
  GemmArgs gemm;
  volatile int* abort_flag;
  int part_steps;  // A dense product with few tiles cuts K into parts. A tile's `expert` is then its part.
  int parts;
  float4* partial_sums;  // [tiles][parts][kTokens / 8][kComputingThreads]
  int* arrivals;         // [tiles], which are 0 between kernels.
  Cue* cues;             // [kCues]
  bool is_second;        // Of two grouped projections.
};

/// The steps along K that a tile takes.
struct Steps {
  int first;
  int end;
  int matrix;

  __device__ Steps(const Arguments& a, const Tile& tile) {
    const int index = uniform(tile.expert);
    first = a.parts > 1 ? index * a.part_steps : 0;
    end = min(first + a.part_steps, ceil_div(a.gemm.row_bytes(), kStepBytes));
    matrix = a.parts > 1 ? 0 : index;
  }
};

struct Shared {
  uint8_t weights[kStages][kColumns * kStepBytes];
  uint8_t inputs[kStages][kTokens * kStepBytes];
  float scales[kStages][kTokens + 4];        // Of each input row, and then of the weights.
  float results[kStoredRows][kColumns + 4];  // The spare vector spreads the rows over the banks.
  bool is_last_part;
  Tile tiles[kListedTiles];
  int tiles_of_warps[kComputingThreads / kWarp];
  Barrier filled[kStages];
  Barrier drained[kStages];
  Barrier has_inputs;
};

/// A place in the ring. Each loop here is one warp's chain of instructions, which `Ring`'s division would
/// lengthen.
struct Turn {
  uint32_t stage = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    parity ^= stage == kStages - 1;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
};

/// The whole block calls it. It lists the block's tiles from its `first`, and returns how many it has left.
/// Each computing thread looks at two groups, since a walk through them would hold up the first load.
__device__ int list_tiles(const Arguments& a, Shared& shared, int first) {
  const GemmArgs& g = a.gemm;
  static_assert(kMaxExperts <= 2 * kComputingThreads);
  const uint32_t across = ceil_div(g.n, kColumns);
  ExpertGroup groups[2];
  uint32_t runs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int index = threadIdx.x < kComputingThreads ? 2 * threadIdx.x + i : kMaxExperts;
    groups[i] = index < g.group_count ? fresh_group(g, index) : ExpertGroup{};
    if (a.parts > 1 && index < a.parts) groups[i] = {index, 0, g.rows};
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) runs[i] = ceil_div(static_cast<uint32_t>(groups[i].row_count), kTokens);
  const uint32_t within_warp = running_sum((runs[0] + runs[1]) * across);
  if (threadIdx.x < kComputingThreads && threadIdx.x % kWarp == kWarp - 1)
    shared.tiles_of_warps[threadIdx.x / kWarp] = within_warp;
  __syncthreads();

  const int lane = threadIdx.x % kWarp;
  const uint32_t of_warp = lane < kComputingThreads / kWarp ? shared.tiles_of_warps[lane] : 0;
  uint32_t begin = __reduce_add_sync(kAllLanes, lane < threadIdx.x / kWarp ? of_warp : 0) + within_warp -
                   (runs[0] + runs[1]) * across;
  const auto taken_before = [](uint32_t tile) {
    return static_cast<int>((tile + gridDim.x - 1 - blockIdx.x) / gridDim.x);
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (runs[i] == 0) continue;
    const uint32_t end = begin + runs[i] * across;
    // Neighbouring blocks take the same weights, so memory delivers them once.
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

/// Memory would idle from a first projection's last load until the second has its input. So the second fills
/// its ring just then, when the first one's block on its SM gives this cue. Filling it any sooner only delays
/// the first. A cue that is stale or missing costs nothing but that time.
__device__ volatile int& cue_of_sm(const Arguments& a) {
  uint32_t sm;
  asm("mov.u32 %0, %%smid;" : "=r"(sm));
  return a.cues[sm % kCues].is_given;
}

// One warp.
__device__ void await_cue(const Arguments& a, Shared& shared) {
  while (uniform(cue_of_sm(a) == 0 && !shared.has_inputs.has_completed())) __nanosleep(100);
}

// One warp.
__device__ void cue_once_drained(const Arguments& a, Shared& shared, Turn turn) {
  for (int i = 0; i < kStages; ++i, turn.advance())
    shared.drained[turn.stage].wait(turn.parity ^ 1, a.abort_flag);
  cue_of_sm(a) = 1;
}

// One warp.
__device__ void load_weights(const Arguments& a, Shared& shared, const Tile& tile, Turn& turn) {
  const int column = uniform(tile.column);
  const Steps steps(a, tile);
  for (int matrix = 0; matrix <= int{a.gemm.gated()}; ++matrix) {
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step, turn.advance()) {
      if (turn.parity == 1 && turn.stage == 0) pdl_wait();  // The ring is full by now.
      shared.drained[turn.stage].wait(turn.parity ^ 1, a.abort_flag);
      if (!is_elected()) continue;
      shared.filled[turn.stage].arrive_expecting(kColumns * kStepBytes);
      load_tile(shared.weights[turn.stage], a.weights[matrix], {step * kStepBytes, column, steps.matrix},
                shared.filled[turn.stage], evict_first());
    }
  }
}

// One warp. Rows past the tile's last keep what they had, which reaches only results that are dropped.
template <bool kFp8>
__device__ void load_inputs(const Arguments& a, Shared& shared, const Tile& tile, uint32_t source,
                            Turn& turn) {
  const int row_count = uniform(tile.row_count);
  constexpr int kRowsAtOnce = kWarp / 8;
  const GemmArgs& g = a.gemm;
  const int lane = threadIdx.x % kWarp;
  const uint32_t row_vectors = g.row_bytes() / 16;
  uint32_t sources[kTokens / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kTokens / kRowsAtOnce; ++i)
    sources[i] = __shfl_sync(kAllLanes, source * row_vectors, i * kRowsAtOnce + lane / 8);
  const uint32_t places[] = {held(shared_address(shared.inputs[0] + swizzled(lane / 8, lane % 8))),
                             held(shared_address(shared.inputs[0] + swizzled(lane / 8 + 4, lane % 8)))};
  const uint32_t scale_place = held(shared_address(&shared.scales[0][lane]));
  const int rows_left = static_cast<int>(held(row_count - lane / 8));
  const Steps steps(a, tile);

  for (int matrix = 0; matrix <= int{g.gated()}; ++matrix) {
    const float* input_scale = g.input_scales + source * ceil_div(g.k, kScaleBlock);
    const float* weight_scale =
        (matrix == 0 ? g.weight_scales : g.up_scales) + g.scale_offset(steps.matrix, tile.column);
#pragma unroll 1
    for (uint32_t step = steps.first; step < steps.end; ++step, turn.advance()) {
      const uint32_t vector = 8 * step + lane % 8;
      const uint4* input = static_cast<const uint4*>(g.input) + min(vector, row_vectors - 1);
      shared.drained[turn.stage].wait(turn.parity ^ 1, a.abort_flag);
#pragma unroll
      for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
        if (i % 4 == 0 && i * kRowsAtOnce >= row_count) break;
        if (i * kRowsAtOnce < rows_left) {
          copy_async(places[i % 2] + (turn.stage * kTokens + i / 2 * 8) * kStepBytes, input, sources[i],
                     vector < row_vectors);
        }
      }
      if constexpr (kFp8) {
        const uint32_t place = scale_place + turn.stage * sizeof(shared.scales[0]);
        if (lane < row_count) copy_async(place, input_scale + step);
        if (lane == 0) copy_async(place + kTokens * sizeof(float), weight_scale + step);
      }
      shared.filled[turn.stage].arrive_after_copies();
    }
  }
}

// One matrix's products, for a warpgroup's 64 weight rows.
template <bool kFp8>
__device__ void multiply(float (&sums)[kTokens / 2], const Arguments& a, Shared& shared, const Steps& steps,
                         Turn& turn) {
  const int half = warpgroup_index() * kColumns / 2 * kStepBytes;
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int left = steps.end - steps.first; left > 0; --left, turn.advance()) {
    const TileOperand weights(shared.weights[turn.stage] + half);
    const TileOperand inputs(shared.inputs[turn.stage]);
    float unscaled[kTokens / 2];
    auto& products = kFp8 ? unscaled : sums;
    shared.filled[turn.stage].wait(turn.parity, a.abort_flag);
    pin(products);
    wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes) {
      wgmma_ss<kFp8>(products, weights.at(byte), inputs.at(byte), !kFp8 || byte > 0);
    }
    wgmma_commit();
    float2 scales[kTokens / 8];
    if constexpr (kFp8) {
      const float* staged = shared.scales[turn.stage];
#pragma unroll
      for (int j = 0; j < kTokens / 8; ++j) {
        const float2 pair = reinterpret_cast<const float2*>(staged)[4 * j + threadIdx.x % 4];
        scales[j] = {pair.x * staged[kTokens], pair.y * staged[kTokens]};
      }
    }
    wgmma_wait<0>();
    pin(products);
    shared.drained[turn.stage].arrive();
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i)
        sums[i] += unscaled[i] * (i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y);
    }
  }
}

__device__ void meet() { named_barrier_sync<kComputingThreads>(1); }

// The last of a tile's parts to finish adds them up, always in the same order. The others get false.
__device__ bool join_parts(const Arguments& a, Shared& shared, const Tile& tile, float (&sums)[kTokens / 2]) {
  constexpr int kVectors = kTokens / 8;
  const int index = tile.first_row / kTokens * ceil_div(a.gemm.n, kColumns) + tile.column / kColumns;
  const auto place = [&](int part, int i) {
    return a.partial_sums + ((index * a.parts + part) * kVectors + i) * kComputingThreads + threadIdx.x;
  };
#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    *place(tile.expert, i) = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  meet();
  if (threadIdx.x == 0) {
    int earlier;  // The count wraps to 0 with the last.
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(a.arrivals + index), "r"(a.parts - 1)
                 : "memory");
    shared.is_last_part = earlier == a.parts - 1;
  }
  meet();
  if (!uniform(shared.is_last_part)) return false;

  for (float& sum : sums) sum = 0;
#pragma unroll 2
  for (int part = 0; part < a.parts; ++part) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 more = __ldcg(place(part, i));
      sums[4 * i] += more.x, sums[4 * i + 1] += more.y, sums[4 * i + 2] += more.z, sums[4 * i + 3] += more.w;
    }
  }
  return true;
}

template <bool kFp8>
__device__ void compute_tile(const Arguments& a, Shared& shared, const Tile& tile, Turn& turn) {
  constexpr int kRowLanes = kColumns / Float8::kSize;
  constexpr int kPartSums = kStoredRows / 2;
  const GemmArgs& g = a.gemm;
  const int lane = threadIdx.x % kWarp;
  const int row_count = uniform(tile.row_count);
  const int lane_row = epilogue::scatter_row(g, lane, row_count, tile.first_row);
  const Steps steps(a, tile);
  const auto column_of = [&](int i) { return threadIdx.x / kWarp * 16 + lane / 4 + i / 2 % 2 * 8; };
  const auto result = [&](bool is_up, int i, float sum) {
    return epilogue::Channel::of<false>(g, is_up, steps.matrix, tile.column + column_of(i))(sum);
  };
  float sums[kTokens / 2];
  multiply<kFp8>(sums, a, shared, steps, turn);
  if (g.gated()) {
    float ups[kTokens / 2];
    multiply<kFp8>(ups, a, shared, steps, turn);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      sums[i] = epilogue::activate(result(false, i, sums[i]), result(true, i, ups[i]));
  }

  if (a.parts > 1 && !join_parts(a, shared, tile, sums)) return;

  const int row = threadIdx.x / kRowLanes;
  const int offset = threadIdx.x % kRowLanes * Float8::kSize;
#pragma unroll
  for (int part = 0; part < kTokens / kStoredRows; ++part) {
    if (part * kStoredRows >= row_count) break;
    meet();  // The last results have been read.
#pragma unroll
    for (int i = 0; i < kPartSums; ++i) {
      const float sum = sums[part * kPartSums + i];
      shared.results[i / 4 * 8 + lane % 4 * 2 + i % 2][column_of(i)] =
          g.gated() ? sum : result(false, i, sum);
    }
    meet();
    epilogue::store(g, __shfl_sync(kAllLanes, lane_row, part * kStoredRows + row), tile.column + offset,
                    load8(&shared.results[row][offset]));
  }
}

template <bool kFp8>
__global__ void __launch_bounds__(kComputingThreads + 2 * kWarp, 2)
    slim_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const GemmArgs& g = a.gemm;
  const int loader = uniform(threadIdx.x / kWarp) - kComputingThreads / kWarp;
  touch(a);
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(kWarp + 1);
    shared.drained[threadIdx.x].init(kComputingThreads);
    if (threadIdx.x == 0) shared.has_inputs.init(1);
    fence_for_async_units();
  }
  if (threadIdx.x == kComputingThreads) {
    for (const CUtensorMap& map : a.weights) prefetch_tile_map(map);
  }
  __syncthreads();
  if (!g.is_settled) pdl_wait();

  Turn turn;
  for (int first = 0;; first += kListedTiles) {
    const int left = uniform(list_tiles(a, shared, first));
    const int count = min(left, kListedTiles);
    if (loader == 0) {
      if (a.is_second && first == 0) await_cue(a, shared);
      for (int i = 0; i < count; ++i) load_weights(a, shared, shared.tiles[i], turn);
      if (!g.is_settled && left <= kListedTiles) cue_once_drained(a, shared, turn);
    } else if (loader == 1) {
      // A load waits behind all that the SM has asked for, so the next tile's rows are looked up ahead.
      const auto source_of = [&](int i) {
        const Tile& tile = shared.tiles[i];
        return i < count ? g.input_row(tile.first_row +
                                       min(static_cast<int>(threadIdx.x % kWarp), tile.row_count - 1))
                         : 0;
      };
      int next = source_of(0);
      pdl_wait();
      if (a.is_second && first == 0 && is_elected()) {
        shared.has_inputs.arrive();
        cue_of_sm(a) = 0;
      }
      for (int i = 0; i < count; ++i)
        load_inputs<kFp8>(a, shared, shared.tiles[i], std::exchange(next, source_of(i + 1)), turn);
      await_async_copies();
    } else {
      pdl_wait();
      for (int i = 0; i < count; ++i) compute_tile<kFp8>(a, shared, shared.tiles[i], turn);
    }
    if (left <= kListedTiles) return;
  }
}

}  // namespace

int64_t swap_ab_workspace_bytes(int sm_count) {
  return kCues * sizeof(Cue) + int64_t{sm_count} * (kColumns * kTokens * sizeof(float) + sizeof(int));
}

void swap_ab_gemm(const Queue& queue, const GemmArgs& gemm, int most_parts, void* workspace) {
  const int steps = ceil_div(gemm.row_bytes(), kStepBytes);
  const int part_steps = ceil_div(steps, most_parts);
  const int parts = ceil_div(steps, part_steps);
  auto* const cues = static_cast<Cue*>(workspace);
  auto* const partial_sums = reinterpret_cast<float4*>(cues + kCues);
  auto* const arrivals = reinterpret_cast<int*>(partial_sums + queue.sm_count * kColumns * kTokens / 4);
  const TmaGemmArgs tma = TmaGemmArgs::of(queue, gemm);
  static_assert(sizeof(Shared) <= kSmallBlockBytes);
  const bool is_second = gemm.groups != nullptr && gemm.is_settled;
  launch(queue, gemm.format == Format::kBlockFp8 ? slim_kernel<true> : slim_kernel<false>,
         {.blocks = persistent_blocks(queue, gemm, kTokens, parts),
          .threads = kComputingThreads + 2 * kWarp,
          .shared_bytes = is_second ? kSmallBlockBytes : kLargeBlockBytes,
          .leaves_room = true},
         Arguments{{tma.weights[0], tma.weights[1]},
                   gemm,
                   queue.abort_flag,
                   part_steps,
                   parts,
                   partial_sums,
                   arrivals,
                   cues,
                   is_second});
}

}  // namespace shunter::cuda
