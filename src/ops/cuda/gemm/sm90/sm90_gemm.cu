// The prefill GEMM, dense or grouped, in BF16 or block FP8. Each SM has one persistent block, whose tiles are
// up to three slabs of 64 input rows by 128 weight rows. A scheduler warp claims tiles, and each slab has a
// loader warp and a consumer warpgroup. With three consumers, the tensor cores stay busy while one of them
// scales its sums or stores them. The gather, the activation, its quantisation and the scatter are fused, so
// groups need no padding or copies.
//
// A gated tile takes two passes along K, each with 64 gate rows and the 64 up rows that go with them.

#include <cmath>

#include "ops/cuda/gemm/sm90/sm90_gemm.h"
#include "ops/cuda/gemm/sm90/sm90_tile_queue.cuh"
#include "ops/cuda/gemm/sm90/sm90_tile_store.cuh"
#include "ops/cuda/launch/launch.cuh"

namespace shunter::cuda {
namespace {

constexpr int kQueuedTiles = 4;
constexpr int kSlabBytes = kSlabRows * kTileRowBytes;
constexpr int kWeightBytes = 2 * kSlabBytes;
constexpr int kRingBytes = 4 * (kWeightBytes + kMaxSlabs * kSlabBytes);
constexpr int kMaxStages = kRingBytes / (kWeightBytes + kSlabBytes);
constexpr int kScaleBuffers = 4;
constexpr int kLoaderThreads = kMaxSlabs * kWarp;
constexpr int kConsumerWarps = kMaxSlabs * kWarpgroup / kWarp;
constexpr int kScaleSteps = 4;  // Scales are loaded for this many steps at once, since those are neighbours.
constexpr int kClaimSteps = 8;  // Claiming a tile and looking up its rows takes about this many steps.
static_assert(kStepBytes == kTileRowBytes);

struct Arguments {
  CUtensorMap weights[2];  // The second is `up`.
  CUtensorMap input;       // For rows that need no gather.
  GemmArgs gemm;
  volatile int* abort_flag;
  TileCounter* counter;
  int slabs;
  int band_tiles;
  int steps;
  int stages;
  int stage_bytes;
  bool has_aligned_scales;  // Whether each run of kScaleSteps scales can be copied as one vector.
};

struct Shared {
  // A stage is the weights and then the slabs, so there are more stages where tiles have fewer slabs.
  uint8_t ring[kRingBytes];
  TileStaging staging[kConsumerWarps];
  // Those of each input row, and then of each half of the weights. See `stages_for`.
  alignas(16) float scales[kScaleBuffers][kMaxTileRows + 2][kScaleSteps];
  QueuedTile tiles[kQueuedTiles];
  Mbarrier full[kMaxStages];
  Mbarrier empty[kMaxStages];
  Pipeline<kQueuedTiles> queue;
  Mbarrier is_nearly_loaded;
};

/// A warp's place in the ring of stages and in that of scales.
struct Progress {
  uint32_t stage = 0;
  uint32_t offset = 0;  // The stage's, in bytes.
  uint32_t parity = 0;
  uint32_t scale_loads = 0;

  __device__ void advance(const Arguments& a) {
    const bool wraps = stage + 1 == a.stages;
    stage = wraps ? 0 : stage + 1;
    offset = wraps ? 0 : offset + a.stage_bytes;
    parity ^= wraps;
  }
};

template <bool kGated>
constexpr int kPasses = kGated ? 2 : 1;

template <bool kGated>
__device__ void run_scheduler(const Arguments& a, Shared& shared) {
  if (!a.gemm.is_settled) pdl_wait();
  TileFinder finder(a.gemm, a.slabs, a.band_tiles);
  for (uint32_t turn = 0;; ++turn) {
    // A tile is claimed as late as can be, so that tiles start in the order of their indices.
    if (turn > 0 && kPasses<kGated> * a.steps > kClaimSteps)
      shared.is_nearly_loaded.wait((turn - 1) % 2, a.abort_flag);
    Mbarrier& full = shared.queue.producer_acquire(turn, a.abort_flag);
    QueuedTile& tile = shared.tiles[shared.queue.stage(turn)];
    const bool is_found = finder.find(turn == 0 ? blockIdx.x : a.counter->claim(), tile);
    full.arrive();
    if (turn == 0) pdl_wait();
    if (!is_found) return a.counter->finish();
  }
}

/// Calls visit(tile) for each of the block's tiles.
__device__ void for_each_tile(const Arguments& a, Shared& shared, auto visit) {
  pdl_wait();
  for (uint32_t turn = 0;; ++turn) {
    shared.queue.consumer_wait(turn, a.abort_flag);
    const QueuedTile& tile = shared.tiles[shared.queue.stage(turn)];
    if (uniform(tile.row_count) == 0) return;
    visit(tile);
    shared.queue.consumer_release(turn);
  }
}

/// Copies the scales of kScaleSteps steps, or of those that are left. `from` has those of the first.
__device__ void load_scales(const Arguments& a, float* to, const float* from, int steps_left) {
  if (a.has_aligned_scales)
    return cp_async(shared_address(to), reinterpret_cast<const uint4*>(from), 0, true);
#pragma unroll
  for (int i = 0; i < kScaleSteps; ++i) {
    if (i < steps_left) cp_async(shared_address(to + i), from + i);
  }
}

// A lone warp is slow, so a loader computes all that it can once a tile. The loaders take turns at the
// weights.
template <bool kFp8, bool kGated, bool kGathers>
__device__ void load_tile(const Arguments& a, Shared& shared, const QueuedTile& queued, int slab,
                          Progress& at) {
  constexpr int kRowsAtOnce = kWarp / 8;
  const GemmArgs& g = a.gemm;
  const int lane = threadIdx.x % kWarp;
  const Tile tile{uniform(queued.expert), uniform(queued.first_row) + slab * kSlabRows,
                  uniform(queued.row_count) - slab * kSlabRows, uniform(queued.column)};
  const bool has_rows = tile.row_count > 0;
  const int* input_rows = queued.input_rows + slab * kSlabRows;
  const uint64_t policy = uniform(queued.shares_weights) ? evict_normally() : evict_first();
  const int row_vectors = g.row_bytes() / 16;
  uint32_t sources[kSlabRows / kRowsAtOnce];
  if constexpr (kGathers) {
#pragma unroll
    for (int i = 0; i < kSlabRows / kRowsAtOnce; ++i)
      sources[i] = input_rows[i * kRowsAtOnce + lane / 8] * row_vectors;
  }
  const int slab_offset = kWeightBytes + slab * kSlabBytes;
  const uint32_t places[] = {
      keep_in_register(shared_address(shared.ring + slab_offset + swizzled(lane / 8, lane % 8))),
      keep_in_register(shared_address(shared.ring + slab_offset + swizzled(lane / 8 + 4, lane % 8)))};
  const int first_scales[] = {input_rows[lane] * a.steps, input_rows[kWarp + lane] * a.steps};
  const float* weight_scales =
      (kGated && lane == 1 ? g.up_scales : g.weight_scales) + g.scale_offset(tile.expert, tile.column);

  int left = kPasses<kGated> * a.steps;
  int turn = 0;
#pragma unroll 1
  for (int pass = 0; pass < kPasses<kGated>; ++pass) {
#pragma unroll 1
    for (int step = 0; step < a.steps; ++step, at.advance(a), --left) {
      turn = turn == 0 ? kMaxSlabs - 1 : turn - 1;
      const bool loads_weights = turn == slab;
      uint8_t* stage = shared.ring + at.offset;
      Mbarrier& full = shared.full[at.stage];
      shared.empty[at.stage].wait(at.parity ^ 1, a.abort_flag);
      if ((loads_weights || !kGathers) && elect_one()) {
        full.arrive_expect_tx((loads_weights ? kWeightBytes : 0) + (!kGathers && has_rows ? kSlabBytes : 0));
        if (loads_weights) {
#pragma unroll
          for (int half = 0; half < kPasses<kGated>; ++half) {
            tma_load(stage + half * kSlabBytes, a.weights[half],
                     {step * kStepBytes, tile.column + pass * kSlabRows, tile.expert}, full, policy);
          }
          if (left == kClaimSteps) shared.is_nearly_loaded.arrive();
        }
        if (!kGathers && has_rows)
          tma_load(stage + slab_offset, a.input, {step * kStepBytes, tile.first_row, 0}, full);
      }
      if (kFp8 && step % kScaleSteps == 0) {
        auto& scales = shared.scales[at.scale_loads++ % kScaleBuffers];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (i * kWarp + lane < tile.row_count)
            load_scales(a, scales[slab * kSlabRows + i * kWarp + lane],
                        g.input_scales + (first_scales[i] + step), a.steps - step);
        }
        if (slab == kMaxSlabs - 1 && lane < kPasses<kGated>)
          load_scales(a, scales[kMaxTileRows + lane], weight_scales + step, a.steps - step);
      }
      if (kGathers && has_rows) {
        const int vector = step * (kStepBytes / 16) + lane % 8;
        const int rows_left = vector < row_vectors ? tile.row_count - lane / 8 : 0;
        const uint4* input = static_cast<const uint4*>(g.input) + min(vector, row_vectors - 1);
#pragma unroll
        for (int i = 0; i < kSlabRows / kRowsAtOnce; ++i) {
          cp_async(places[i % 2] + at.offset + i / 2 * 8 * kTileRowBytes, input, sources[i],
                   i * kRowsAtOnce < rows_left);
        }
      }
      full.arrive_after_copies();
    }
  }
}

/// A consumer warpgroup.
template <bool kFp8, bool kGated>
class Consumer {
 public:
  __device__ Consumer(const Arguments& a, Shared& shared, int slab)
      : a_(a),
        shared_(shared),
        slab_(slab),
        weights_(shared.ring),
        inputs_(shared.ring + kWeightBytes + slab * kSlabBytes),
        store_(shared.staging[uniform(threadIdx.x / kWarp)]) {}

  __device__ void consume(const QueuedTile& tile) {
    const uint32_t scale_loads = ceil_div(a_.steps, kScaleSteps);
    if (uniform(tile.row_count) <= slab_ * kSlabRows) {
      for (int left = kPasses<kGated> * a_.steps; left > 0; --left, at_.advance(a_)) {
        shared_.full[at_.stage].wait(at_.parity, a_.abort_flag);
        shared_.empty[at_.stage].arrive();
        if (!kGated) store_.send_part(a_.gemm);
      }
      at_.scale_loads += kPasses<kGated> * scale_loads;
      return;
    }

    float sums[64];
#pragma unroll 1
    for (int pass = 0; pass < kPasses<kGated>; ++pass, at_.scale_loads += scale_loads) {
      kFp8 ? multiply_fp8(sums) : multiply_bf16(sums);
      if (kFp8 && a_.gemm.has_row_scales()) scale_channels(sums, tile, pass);
      if constexpr (kGated) {
        if (a_.gemm.swiglu_limit != INFINITY) {
#pragma unroll
          for (int i = 0; i < 32; ++i) epilogue::clamp(sums[i], sums[32 + i], a_.gemm.swiglu_limit);
        }
#pragma unroll
        for (int i = 0; i < 32; ++i) sums[i] = epilogue::activate(sums[i], sums[32 + i]);
        if (pass == 0) store_.stash(sums);
      }
    }
    kGated ? store_.unstash(sums) : finish();
    store_.store<kFp8 && kGated>(a_.gemm, sums, tile.output_rows + threadIdx.x / kWarp * 16,
                                 uniform(tile.column));
    if (kGated) finish();
  }

  __device__ void finish() { store_.send_rest(a_.gemm); }

 private:
  /// Whether the current stage is full. It does not wait, so other work can hide its latency.
  __device__ bool is_full() const {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(shared_address(&shared_.full[at_.stage])), "r"(at_.parity)
        : "memory");
    return passed != 0;
  }

  /// Queues the current stage's products, and returns the barrier that releases it. `adds` says whether they
  /// go on top of `sums`.
  __device__ Mbarrier& issue(float (&sums)[64], bool adds) {
    if (!is_known_full_) shared_.full[at_.stage].wait(at_.parity, a_.abort_flag);
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes) {
      wgmma_ss<kFp8>(sums, inputs_.at(at_.offset + byte), weights_.at(at_.offset + byte), adds || byte > 0);
    }
    wgmma_commit();
    Mbarrier& empty = shared_.empty[at_.stage];
    at_.advance(a_);
    is_known_full_ = is_full();
    return empty;
  }

  // Each step has its own scales, so it is summed apart and then promoted on the CUDA cores.
  __device__ void multiply_fp8(float (&sums)[64]) {
    const uint32_t row = keep_in_register(threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4);
    for (float& sum : sums) sum = 0;
    is_known_full_ = false;
    uint32_t step = 0;
#pragma unroll 1
    do {
      float unscaled[64];
      fence_registers(unscaled);
      Mbarrier& empty = issue(unscaled, false);
      const auto& staged = shared_.scales[(at_.scale_loads + step / kScaleSteps) % kScaleBuffers];
      float scales[2][2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float of_weights = staged[kMaxTileRows + (kGated ? half : 0)][step % kScaleSteps];
        for (int i = 0; i < 2; ++i) scales[half][i] = staged[row + 8 * i][step % kScaleSteps] * of_weights;
      }
      if (!kGated) store_.send_part(a_.gemm);
      wgmma_wait<0>();
      fence_registers(unscaled);
      empty.arrive();
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i] += unscaled[i] * scales[i / 32][i / 2 % 2];
      fence_registers(sums);
    } while (++step < a_.steps);
  }

  __device__ void scale_channels(float (&sums)[64], const Tile& tile, int pass) const {
    const int first = tile.column + pass * kSlabRows + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const bool is_up = kGated && i >= 16;
      const auto channel = epilogue::Channel::of<true>(a_.gemm, is_up, tile.expert,
                                                       first + (is_up ? i - 16 : i) / 2 * 8 + i % 2);
      for (const int row : {0, 2}) sums[i / 2 * 4 + row + i % 2] = channel(sums[i / 2 * 4 + row + i % 2]);
    }
  }

  __device__ void multiply_bf16(float (&sums)[64]) {
    fence_registers(sums);
    is_known_full_ = false;
    int step = 0;
#pragma unroll 1
    do {
      Mbarrier& empty = issue(sums, step > 0);
      if (!kGated) store_.send_part(a_.gemm);
      wgmma_wait<0>();
      empty.arrive();
    } while (++step < a_.steps);
    fence_registers(sums);
  }

  const Arguments& a_;
  Shared& shared_;
  int slab_;
  WgmmaOperand weights_;  // These two are in the first stage.
  WgmmaOperand inputs_;
  bool is_known_full_ = false;
  TileStore store_;
  Progress at_;
};

template <bool kFp8, bool kGated, bool kGathers>
__global__ void __launch_bounds__((kMaxSlabs + 1) * kWarpgroup, 1)
    sm90_gemm_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // The shuffle keeps the address in a register. ptxas would otherwise derive it anew in each step, slowly.
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
  prefetch_arguments(a);
  if (threadIdx.x == 0) {
    shared.is_nearly_loaded.init(1);
    shared.queue.init(kWarp, kMaxSlabs + a.slabs * kWarpgroup / kWarp);
  }
  if (threadIdx.x / kWarp == 2 && threadIdx.x % kWarp < kMaxStages) {
    shared.full[threadIdx.x % kWarp].init(kLoaderThreads + (kGathers ? 1 : kMaxSlabs));
    shared.empty[threadIdx.x % kWarp].init(a.slabs * kWarpgroup);
    fence_proxy_async();
  }
  if (threadIdx.x == kWarp) {
    for (const CUtensorMap& map : a.weights) prefetch_tma_descriptor(map);
    if (!kGathers) prefetch_tma_descriptor(a.input);
  }
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == kMaxSlabs) {
    shrink_registers<56>();
    const int slab = uniform(threadIdx.x % kWarpgroup / kWarp);
    if (slab == kMaxSlabs) return run_scheduler<kGated>(a, shared);
    Progress at;
    for_each_tile(a, shared, [&](const QueuedTile& tile) {
      load_tile<kFp8, kGated, kGathers>(a, shared, tile, slab, at);
    });
    cp_async_wait_all();
  } else {
    grow_registers<152>();
    if (warpgroup >= a.slabs) return pdl_wait();
    Consumer<kFp8, kGated> consumer(a, shared, warpgroup);
    for_each_tile(a, shared, [&](const QueuedTile& tile) { consumer.consume(tile); });
    consumer.finish();
  }
}

template <bool kFp8>
auto kernel_for(bool gated, bool gathers) {
  if (gated) return gathers ? sm90_gemm_kernel<kFp8, true, true> : sm90_gemm_kernel<kFp8, true, false>;
  return gathers ? sm90_gemm_kernel<kFp8, false, true> : sm90_gemm_kernel<kFp8, false, false>;
}

/// A buffer of scales is refilled once the stage of its next first step is empty. By then its last step must
/// have left the pipeline, so the three buffers between must cover all stages but one.
int stages_for(int stage_bytes, int steps) { return steps == 1 ? kScaleBuffers : kRingBytes / stage_bytes; }

/// A band's input should stay in L2 while the weights go by. Where K is too long for that, the tiles that run
/// at once should cover a square, which has the fewest bytes to load.
int band_tiles(const Queue& queue, const GemmArgs& g, int slabs) {
  constexpr int kCachedBytes = 14 << 20;
  const auto square = static_cast<int>(std::sqrt(2.0 * queue.sm_count / slabs));
  return std::max(kCachedBytes / (slabs * kSlabRows * g.row_bytes()), square + 2);
}

}  // namespace

void sm90_gemm(const Queue& queue, const GemmArgs& g, int slabs, void* workspace) {
  const auto map_of = [&](const void* matrix, int rows, int matrices, int tile_rows) {
    return tma_descriptor({matrix, g.row_bytes(), g.row_bytes(), rows, matrices}, tile_rows);
  };
  const bool gathers = g.input_rows != nullptr;
  const CUtensorMap weight = map_of(g.weight, g.n, g.expert_count, g.gated() ? kSlabRows : kScaleBlock);
  const int steps = ceil_div(g.row_bytes(), kStepBytes);
  const int stage_bytes = kWeightBytes + slabs * kSlabBytes;
  const auto is_aligned = [](const float* scales) { return reinterpret_cast<uintptr_t>(scales) % 16 == 0; };
  require(int64_t{g.rows} * g.n / 8 < UINT32_MAX, "a GEMM cannot give ", g.rows, " rows of ", g.n);
  static_assert(sizeof(Shared) <= 227 << 10 && sizeof(TileCounter) <= kTileCounterBytes);
  launch(queue,
         g.format == Format::kBlockFp8 ? kernel_for<true>(g.gated(), gathers)
                                       : kernel_for<false>(g.gated(), gathers),
         {.blocks = persistent_blocks(queue, g, slabs * kSlabRows),
          .threads = (kMaxSlabs + 1) * kWarpgroup,
          .shared_bytes = sizeof(Shared)},
         Arguments{.weights = {weight, g.gated() ? map_of(g.up, g.n, g.expert_count, kSlabRows) : weight},
                   .input = gathers ? CUtensorMap{} : map_of(g.input, g.rows, 1, kSlabRows),
                   .gemm = g,
                   .abort_flag = queue.abort_flag,
                   .counter = static_cast<TileCounter*>(workspace),
                   .slabs = slabs,
                   .band_tiles = band_tiles(queue, g, slabs),
                   .steps = steps,
                   .stages = stages_for(stage_bytes, steps),
                   .stage_bytes = stage_bytes,
                   .has_aligned_scales = steps % kScaleSteps == 0 && is_aligned(g.input_scales) &&
                                         is_aligned(g.weight_scales) && is_aligned(g.up_scales)});
}

}  // namespace shunter::cuda
