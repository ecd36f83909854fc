// The weight-only GEMM for microscaled formats and a few rows a group, dense or grouped. With so few rows the
// work is dequantising, and mma.sync suits that better than WGMMA: no warp waits for another, and a lane can
// take 16 consecutive bytes of a row, which share their scales.
//
// Two persistent blocks share an SM, so when one ends the next kernel's loads its weights in its place. In a
// block, one producer warp loads weights and scales, another gathers the input, and four consumers multiply.

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/microscaled/tile_loop.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/dequantize.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

namespace shunter::cuda {
namespace {

// A tile has two subtiles of weight rows: when gated, one of each matrix.
constexpr int kSubtileRows = 64;
constexpr int kTokens = kMicroscaledDecodeRows;
constexpr int kMmaTokens = 8;
constexpr int kConsumerWarps = 4;
constexpr int kThreads = (kConsumerWarps + 2) * kWarp;

template <Format kFormat>
struct Shared {
  static constexpr int kStepValues = kStepBytes * Microscaled<kFormat>::kValuesInByte;
  static constexpr int kStepVectors = kStepValues / Float8::kSize;
  static constexpr int kChunkVectors = Microscaled<kFormat>::kPairsInWord;  // The input of 16 weight bytes.
  static constexpr int kScaleTiles = kStepValues / scale_tile_values(kFormat);

  struct alignas(1024) Stage {
    uint8_t weights[2][kSubtileRows * kStepBytes];
    uint4 inputs[kTokens][kStepVectors];
    uint4 scales[kScaleTiles][kWarp];  // Each tile has a word for each row of both subtiles.
  };
  static constexpr int kStages = (kSmallBlockBytes - kMaxExperts * sizeof(ExpertGroup) - 256) / sizeof(Stage);

  /// Where a token's `vector`th 16 bytes lie in its row of `inputs`. It spreads a warp's reads over the
  /// banks.
  __device__ static int input_place(int token, int vector) {
    return vector ^ (is_4bit(kFormat) ? vector / 8 % 2 + token % 2 * 2 : token % 2);
  }

  Stage stages[kStages];
  ExpertGroup groups[kMaxExperts];
  Tile tiles[kStages];  // The tile that starts in each stage. One without rows ends the block's work.
  Mbarrier full[kStages];
  Mbarrier empty[kStages];
};

template <bool kGated>
constexpr int kTileColumns = kGated ? kSubtileRows : 2 * kSubtileRows;

template <Format kFormat, bool kGated>
__device__ void load_weights(const TmaGemmArgs& a, Shared<kFormat>& shared) {
  using Layout = Shared<kFormat>;
  constexpr int kSubtileLanes = kWarp / 2;
  const GemmArgs& g = a.gemm;
  const int lane = threadIdx.x % kWarp;
  const auto tiles_across = static_cast<int>(scale_tiles_across(kFormat, g.k));
  const int second_offset = kGated ? 0 : kSubtileRows;
  const int subtile = lane / kSubtileLanes;
  const int lane_row = subtile * second_offset + lane % kSubtileLanes * (kSubtileRows / kSubtileLanes);
  const uint8_t* all_scales = kGated && subtile == 1 ? g.up_micro_scales : g.weight_micro_scales;
  PipelineState<Layout::kStages> state;
  WarpTileScheduler<kTokens> scheduler;
  for (Tile tile; (tile = scheduler.next(g, shared.groups, kTileColumns<kGated>)).row_count > 0;) {
    const uint32_t row = tile.expert * round_up(g.n, kScaleTileRows) + tile.column + lane_row;
    const auto* scales =
        reinterpret_cast<const uint4*>(all_scales + repacked_scale_offset(row, tiles_across));
    const int column = uniform(tile.column);
    const int expert = uniform(tile.expert);
#pragma unroll 1
    for (int step = 0; step * Layout::kScaleTiles < tiles_across; ++step, state.advance()) {
      auto& stage = shared.stages[state.stage];
      Mbarrier& full = shared.full[state.stage];
      shared.empty[state.stage].wait(state.parity ^ 1, a.abort_flag);
      if (elect_one()) {
        if (step == 0) shared.tiles[state.stage] = tile;
        full.arrive_expect_tx(sizeof(stage.weights));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          tma_load(stage.weights[i], a.weights[i], {step * kStepBytes, column + i * second_offset, expert},
                   full, evict_first());
        }
      }
      // Past a row's end the inputs are zeros, so any valid scales will do.
#pragma unroll
      for (int i = 0; i < Layout::kScaleTiles; ++i) {
        const uint32_t scale_tile = min(step * Layout::kScaleTiles + i, tiles_across - 1);
        cp_async_once(shared_address(&stage.scales[i][lane]), scales + scale_tile * kWarp);
      }
      full.arrive_after_copies();
    }
  }
  // Every stage gets the mark of the end, because after an abort the consumers may be at any of them.
#pragma unroll 1
  for (int i = 0; i < Layout::kStages; ++i, state.advance()) {
    shared.empty[state.stage].wait(state.parity ^ 1, a.abort_flag);
    if (lane == 0) {
      shared.tiles[state.stage] = {};
      shared.full[state.stage].arrive();
    }
    shared.full[state.stage].arrive();
  }
}

// Rows past a tile's last hold anything. They only reach sums that are not stored.
template <Format kFormat, bool kGated>
__device__ void load_inputs(const TmaGemmArgs& a, Shared<kFormat>& shared) {
  using Layout = Shared<kFormat>;
  constexpr int kRowsAtOnce = kWarp / Layout::kStepVectors;
  constexpr int kCopies = kTokens / kRowsAtOnce;
  const GemmArgs& g = a.gemm;
  const int lane = threadIdx.x % kWarp;
  const int lane_row = lane / Layout::kStepVectors;
  const int lane_vector = lane % Layout::kStepVectors;
  const int row_vectors = g.k / Float8::kSize;
  const auto source_of = [&](const Tile& tile) {
    return tile.row_count > 0
               ? static_cast<uint32_t>(g.input_row(tile.first_row + min(lane, tile.row_count - 1)))
               : 0;
  };
  uint32_t places[2 / kRowsAtOnce];  // In the first two rows.
#pragma unroll
  for (int i = 0; i < 2 / kRowsAtOnce; ++i) {
    const int row = i + lane_row;
    places[i] = keep_in_register(
        shared_address(&shared.stages[0].inputs[row][Layout::input_place(row, lane_vector)]));
  }
  PipelineState<Layout::kStages> state;
  WarpTileScheduler<kTokens> scheduler;
  Tile next = scheduler.next(g, shared.groups, kTileColumns<kGated>);
  pdl_wait();
  for (uint32_t next_source = source_of(next); next.row_count > 0;) {
    const int row_count = uniform(next.row_count);
    uint32_t sources[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      sources[i] = __shfl_sync(kAllLanes, next_source * row_vectors, i * kRowsAtOnce + lane_row);
#pragma unroll 1
    for (int first = 0; first < row_vectors; first += Layout::kStepVectors, state.advance()) {
      const uint4* input = static_cast<const uint4*>(g.input) + min(first + lane_vector, row_vectors - 1);
      shared.empty[state.stage].wait(state.parity ^ 1, a.abort_flag);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int row = i * kRowsAtOnce;
        if (row > 0 && row % 4 == 0 && row >= row_count) break;
        cp_async(places[row % 2] + state.stage * sizeof(shared.stages[0]) +
                     row / 2 * 2 * sizeof(shared.stages[0].inputs[0]),
                 input, sources[i], first + lane_vector < row_vectors);
      }
      shared.full[state.stage].arrive_after_copies();
      if (first > 0) continue;
      // A load queues behind all of the SM's earlier ones, so the next tile's rows are looked up ahead.
      next = scheduler.next(g, shared.groups, kTileColumns<kGated>);
      next_source = source_of(next);
    }
  }
  shared.empty[state.stage].wait(state.parity ^ 1, a.abort_flag);
  shared.full[state.stage].arrive();
}

/// A quad of lanes has four weight rows: neighbours, or two neighbours of gate and the same two of up. Lane t
/// of it takes chunks t and t + 4 of each step. The rows of two quads that load together are four apart,
/// which TMA's swizzle turns into different banks.
template <Format kFormat, bool kGated>
class Consumer {
  using Layout = Shared<kFormat>;
  using Weights = Microscaled<kFormat>;
  static constexpr int kRows = 4;

 public:
  __device__ Consumer(const TmaGemmArgs& a, Layout& shared) : a_(a), shared_(shared) {
    const int warp = threadIdx.x / kWarp;
    const int quad = threadIdx.x % kWarp / 4;
    const int chunk = threadIdx.x % 4;
    const int byte = scale_byte(kFormat, chunk * kChunkValues);
    const auto& stage = shared.stages[0];
    column_ = keep_in_register(kGated ? 16 * warp + quad / 4 * 8 + quad % 2 * 4 + quad / 2 % 2 * 2
                                      : 32 * warp + 4 * quad);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = column_ + i % 2 + i / 2 * (kGated ? kSubtileRows : 2);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        weights_[half][i] = keep_in_register(shared_address(stage.weights) + swizzled(row, 4 * half + chunk));
      if (i % 2 != 0) continue;
      scales_[i / 2] = keep_in_register(shared_address(stage.scales[byte / kScaleTileWidth]) +
                                        row * kScaleTileWidth + byte % kScaleTileWidth);
    }
#pragma unroll
    for (int slot = 0; slot < Layout::kChunkVectors; ++slot) {
      const int place = Layout::input_place(quad, chunk * Layout::kChunkVectors + slot);
      inputs_[slot] = keep_in_register(shared_address(&stage.inputs[quad][place]));
    }
  }

  __device__ void run() {
    while (true) {
      shared_.full[state_.stage].wait(state_.parity, a_.abort_flag);
      const Tile tile = shared_.tiles[state_.stage];
      const int row_count = uniform(tile.row_count);
      if (row_count == 0) return;
      row_count > kMmaTokens ? consume<2>(tile) : consume<1>(tile);
    }
  }

 private:
  static constexpr int kChunkValues = Layout::kChunkVectors * Float8::kSize;

  /// The tile has `kRuns` runs of eight tokens.
  template <int kRuns>
  __device__ void consume(const Tile& tile) {
    const GemmArgs& g = a_.gemm;
    // The epilogue's loads start here, where they are hidden.
    const int column = tile.column + column_;
    epilogue::Channel channels[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (kFormat != Format::kNvFp4) continue;
      const float* row_scales = kGated && i >= 2 ? g.up_row_scales : g.row_scales;
      channels[i] = {row_scales[tile.expert * g.n + min(column + (kGated ? i % 2 : i), g.n - 1)]};
    }
    const int lane_row = epilogue::scatter_row(g, threadIdx.x % kWarp, tile.row_count, tile.first_row);

    float sums[2][kRuns][4] = {};  // MMA i has rows i and i + 2.
#pragma unroll 1
    for (int left = g.k; left > 0; left -= Layout::kStepValues, state_.advance()) {
      shared_.full[state_.stage].wait(state_.parity, a_.abort_flag);
      multiply(sums);
      // An arrival can overtake loads that are still queued, so its address depends on sums that need them
      // all.
      const uint32_t zero = (__float_as_uint(sums[0][0][0]) ^ __float_as_uint(sums[1][kRuns - 1][0])) & zero_;
      shared_.empty[state_.stage + zero].arrive();
    }

#pragma unroll
    for (int token = 0; token < 2 * kRuns; ++token) {
      const int row =
          __shfl_sync(kAllLanes, lane_row, token / 2 * kMmaTokens + threadIdx.x % 4 * 2 + token % 2);
      float results[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        results[i] = channels[i](sums[i % 2][token / 2][i / 2 * 2 + token % 2] * Weights::kGain);
      if (row >= 0 && column < g.n) store(row, column, results);
    }
  }

  __device__ void store(int row, int column, float (&results)[kRows]) const {
    const GemmArgs& g = a_.gemm;
    const int64_t index = int64_t{row} * g.n + column;
    if constexpr (kGated) {
      for (int i = 0; i < 2; ++i) results[i] = epilogue::activate(results[i], results[i + 2], g.swiglu_limit);
    }
    if (g.out_type == DType::kBF16 && g.n % kRows == 0) {
      auto* pairs = reinterpret_cast<uint32_t*>(static_cast<Bf16*>(g.out) + index);
      if constexpr (kGated) {
        *pairs = pack_bf16(results[0], results[1]);
      } else {
        *reinterpret_cast<uint2*>(pairs) = {pack_bf16(results[0], results[1]),
                                            pack_bf16(results[2], results[3])};
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < min(kGated ? 2 : kRows, g.n - column); ++i)
      epilogue::store(g, index + i,
                      i == 0   ? results[0]
                      : i == 1 ? results[1]
                      : i == 2 ? results[2]
                               : results[3]);
  }

  template <int kRuns>
  __device__ void multiply(float (&sums)[2][kRuns][4]) const {
    constexpr int kHalfBytes = scale_byte(kFormat, 4 * kChunkValues);
    constexpr int kHalfScaleBytes =
        kHalfBytes / kScaleTileWidth * kScaleTileBytes + kHalfBytes % kScaleTileWidth;
    constexpr int kTokenBytes = Layout::kStepVectors * sizeof(uint4);
    const uint32_t stage = state_.stage * sizeof(shared_.stages[0]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      typename Weights::Chunk chunks[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        chunks[i] =
            Weights::Chunk::load(weights_[half][i] + stage,
                                 scales_[i / 2] + stage + i % 2 * kScaleTileWidth + half * kHalfScaleBytes);
      }
#pragma unroll
      for (int slot = 0; slot < Layout::kChunkVectors; ++slot) {
        uint4 inputs[kRuns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run)
          inputs[run] = load_16_bytes(shared_pointer(inputs_[slot] + stage + run * kMmaTokens * kTokenBytes +
                                                     half * kTokenBytes / 2));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint4 weights = Weights::operand(chunks[i % 2], chunks[i % 2 + 2], slot, i / 2);
#pragma unroll
          for (int run = 0; run < kRuns; ++run)
            mma_bf16(sums[i % 2][run], weights, word_of(inputs[run], i / 2 * 2),
                     word_of(inputs[run], i / 2 * 2 + 1));
        }
      }
    }
  }

  const TmaGemmArgs& a_;
  Layout& shared_;
  PipelineState<Layout::kStages> state_;
  uint32_t zero_ = static_cast<uint32_t>(a_.gemm.k) >> 31;  // The compiler cannot know that it is 0.
  int column_;                                              // This lane's first within a tile.
  // This lane's addresses in the first stage.
  uint32_t weights_[2][kRows];
  uint32_t scales_[kRows / 2];
  uint32_t inputs_[Layout::kChunkVectors];
};

template <Format kFormat, bool kGated>
__global__ void __launch_bounds__(kThreads, 2)
    sm90_microscaled_decode_gemm_kernel(const __grid_constant__ TmaGemmArgs a) {
  using Layout = Shared<kFormat>;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Layout*>(memory);
  const GemmArgs& g = a.gemm;
  prefetch_arguments(a);
  if (threadIdx.x < Layout::kStages) {
    shared.full[threadIdx.x].init(2 * kWarp + 1);
    shared.empty[threadIdx.x].init(kConsumerWarps * kWarp);
    shared.tiles[threadIdx.x] = {};  // After an abort, consumers read them without a producer's write.
    fence_proxy_async();
  }
  if (threadIdx.x == kWarp) {
    for (const CUtensorMap& map : a.weights) prefetch_tma_descriptor(map);
  }
  if (!g.is_settled) pdl_wait();
  for (int i = threadIdx.x; i < g.group_count; i += kThreads) shared.groups[i] = load_group(g, i);
  __syncthreads();

  const int producer = uniform(threadIdx.x / kWarp) - kConsumerWarps;
  if (producer < 0) {
    Consumer<kFormat, kGated> consumer(a, shared);
    pdl_wait();
    consumer.run();
  } else {
    producer == 0 ? load_weights<kFormat, kGated>(a, shared) : load_inputs<kFormat, kGated>(a, shared);
    cp_async_wait_all();
  }
}

template <Format kFormat, bool kGated>
void launch_tiles(const Queue& queue, const GemmArgs& g) {
  static_assert(sizeof(Shared<kFormat>) <= kSmallBlockBytes);
  const auto map_of = [&](const void* matrix) {
    return tma_descriptor({matrix, g.row_bytes(), g.row_bytes(), g.n, g.expert_count}, kSubtileRows);
  };
  const CUtensorMap weight = map_of(g.weight);
  const int most_tiles =
      (ceil_div(g.rows, kTokens) + g.group_count - 1) * ceil_div(g.n, kTileColumns<kGated>);
  // With few tiles each block gets an SM. Otherwise two blocks share one, and leave a little of its shared
  // memory for a norm's blocks.
  launch(queue, sm90_microscaled_decode_gemm_kernel<kFormat, kGated>,
         {.blocks = dim3(std::min(most_tiles, 2 * queue.sm_count)),
          .threads = kThreads,
          .shared_bytes = most_tiles <= queue.sm_count ? kLargeBlockBytes : int{sizeof(Shared<kFormat>)},
          .max_carveout = true},
         TmaGemmArgs{{weight, kGated ? map_of(g.up) : weight}, g, queue.abort_flag});
}

template <Format kFormat>
void launch_format(const Queue& queue, const GemmArgs& gemm) {
  gemm.gated() ? launch_tiles<kFormat, true>(queue, gemm) : launch_tiles<kFormat, false>(queue, gemm);
}

}  // namespace

void microscaled_decode_gemm(const Queue& queue, const GemmArgs& gemm) {
  with_microscaled_format(gemm.format, [&]<Format kFormat>() { launch_format<kFormat>(queue, gemm); });
}

}  // namespace shunter::cuda
