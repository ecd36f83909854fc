// The weight-only GEMM for microscaled formats, dense or grouped. Hopper's tensor cores know none of them. So
// weights stay packed as far as shared memory, are dequantised to BF16 in registers, and are WGMMA's A
// operand (swap-AB). Each SM has one persistent block: a producer warpgroup, and four consumers of 64 weight
// rows each, so that some dequantise while others multiply.

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/tile_scheduler.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/dequantize.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

namespace shunter::cuda {
namespace {

// A tile has two subtiles of weight rows: when gated, one of each matrix.
constexpr int kSubtileRows = kScaleBlock;
static_assert(kSubtileRows == kScaleTileRows);
constexpr int kSubtileBytes = kSubtileRows * kTileRowBytes;
constexpr int kConsumerWarps = 16;
constexpr int kChunk = kTileRowBytes / 2;  // The values of K in one row of an input tile.

template <Format kFormat, int kTokens>
struct Shared {
  static constexpr int kStepValues = kStepBytes * Microscaled<kFormat>::kValuesInByte;
  static constexpr int kChunks = kStepValues / kChunk;
  static constexpr int kScaleTiles = kStepValues / (group_size(kFormat) * kScaleTileGroups);

  struct Stage {
    uint8_t weights[2][kSubtileBytes];
    uint8_t inputs[kChunks][kTokens * kTileRowBytes];
    uint8_t scales[2][kScaleTiles][kScaleTileBytes];
  };
  static_assert(sizeof(Stage) % 1024 == 0);
  static constexpr int kStages = (226 * 1024 - kMaxExperts * sizeof(ExpertGroup)) / sizeof(Stage);

  Stage stages[kStages];
  Pipeline<kStages> pipe;
  ExpertGroup groups[kMaxExperts];
};

__device__ int tile_columns(const GemmArgs& g) { return g.gated() ? kSubtileRows : 2 * kSubtileRows; }

template <Format kFormat, int kTokens>
__device__ void run_producer(const TmaGemmArgs& a, Shared<kFormat, kTokens>& shared) {
  using Layout = Shared<kFormat, kTokens>;
  constexpr int kRowsAtOnce = kWarpgroup / 8;
  const GemmArgs& g = a.gemm;
  const int thread = threadIdx.x;
  const int row_vectors = g.k / 8;
  const auto tiles_across = static_cast<int>(scale_tiles_across(kFormat, g.k));
  uint32_t iter = 0;
  TileScheduler<kTokens> scheduler;
  for (Tile tile; scheduler.next(g, shared.groups, tile_columns(g), tile);) {
    uint32_t sources[kTokens / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kTokens / kRowsAtOnce; ++i)
      sources[i] =
          g.input_row(tile.first_row + min(i * kRowsAtOnce + thread / 8, tile.row_count - 1)) * row_vectors;
    // The first lanes of two warps load a subtile each.
    const int subtile = thread / kWarp % 2;
    const int column = tile.column + (g.gated() ? 0 : subtile * kSubtileRows);
    const uint8_t* scales = g.micro_scales_at(subtile == 1 && g.gated(), tile.expert,
                                              min(column, g.n - 1) / kSubtileRows * kSubtileRows);

    for (int step = 0; step * Layout::kStepValues < g.k; ++step, ++iter) {
      Mbarrier& full = shared.pipe.producer_acquire(iter, a.abort_flag);
      auto& stage = shared.stages[shared.pipe.stage(iter)];
      if (thread % kWarp == 0 && thread < 2 * kWarp) {
        const int first_tile = step * Layout::kScaleTiles;
        const int scale_bytes = min(int{Layout::kScaleTiles}, tiles_across - first_tile) * kScaleTileBytes;
        full.arrive_expect_tx(kSubtileBytes + scale_bytes);
        tma_load(stage.weights[subtile], a.weights[subtile], {step * kStepBytes, column, tile.expert}, full);
        tma_load_1d(stage.scales[subtile], scales + first_tile * kScaleTileBytes, scale_bytes, full);
      }
      // Rows past the tile's last keep what they held. They only reach sums that are not stored.
      const uint32_t place = shared_address(stage.inputs[0] + swizzled(thread / 8, thread % 8));
#pragma unroll
      for (int chunk = 0; chunk < Layout::kChunks; ++chunk) {
        const int vector = (step * Layout::kChunks + chunk) * 8 + thread % 8;
        const uint4* input = static_cast<const uint4*>(g.input) + min(vector, row_vectors - 1);
#pragma unroll
        for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
          if (i * kRowsAtOnce + thread / 8 < tile.row_count)
            cp_async(place + (chunk * kTokens + i * kRowsAtOnce) * kTileRowBytes, input, sources[i],
                     vector < row_vectors);
        }
      }
      full.arrive_after_copies();
    }
  }
  cp_async_wait_all();
}

/// One of the two weight rows of a quad of lanes. When gated they are the same row of both matrices, so that
/// gate and up meet in one thread. Otherwise they are neighbours, in an order that spreads a warp's reads
/// over the banks.
struct QuadRow {
  __device__ QuadRow(const GemmArgs& g, int quad, int half) {
    const int warp = threadIdx.x / kWarp - kWarpgroup / kWarp;
    subtile = g.gated() ? half : warp / 8;
    row = g.gated() ? warp * 8 + quad : warp % 8 * 16 + 2 * quad + (half ^ (quad / 4));
  }

  int subtile;
  int row;
};

/// The epilogue of a lane, which has two results for each token.
template <Format kFormat>
struct LaneEpilogue {
  __device__ LaneEpilogue(const GemmArgs& g, const Tile& tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QuadRow own(g, threadIdx.x % kWarp / 4, half);
      columns[half] = tile.column + (g.gated() ? 0 : own.subtile * kSubtileRows) + own.row;
      channels[half] = epilogue::Channel::of<true>(g, half == 1 && g.gated(), tile.expert, columns[half]);
    }
  }

  template <int kCount>
  __device__ void store(const GemmArgs& g, const Tile& tile, const float (&sums)[kCount]) const {
    const int column = min(columns[0], columns[1]);
    if (column >= g.n) return;
    const bool swapped = columns[0] != column;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (token >= tile.row_count) break;
      const float lower = channels[0](sums[i / 2 * 4 + i % 2] * Microscaled<kFormat>::kGain);
      const float upper = channels[1](sums[i / 2 * 4 + i % 2 + 2] * Microscaled<kFormat>::kGain);
      const float first = swapped ? upper : lower;
      const float second = swapped ? lower : upper;
      const int64_t index = int64_t{g.output_row(tile.first_row + token)} * g.n + column;
      if (g.gated()) {
        epilogue::store(g, index, epilogue::activate(lower, upper));
      } else {
        epilogue::store(g, index, column, first, second);
      }
    }
  }

  int columns[2];
  epilogue::Channel channels[2];
};

// Adds one step along K, of which `left` values remain. `places` are this lane's offsets in a stage: those of
// its own two rows' scales, and that of the row whose address it gives to `ldmatrix`.
template <Format kFormat, int kTokens, int kUsed>
__device__ void multiply(float (&sums)[kUsed / 2], const typename Shared<kFormat, kTokens>::Stage& stage,
                         const uint32_t (&places)[3], int left) {
  using Weights = Microscaled<kFormat>;
  constexpr int kBatch = kTokens == 128 ? 2 : 4;  // The accumulators leave registers for this many WGMMAs.
  constexpr int kInstructionsInLoad = Weights::kPairsInWord;
  const WgmmaOperand inputs(stage.inputs);
  uint4 words;
#pragma unroll
  for (int first = 0; first < Shared<kFormat, kTokens>::kStepValues / 16; first += kBatch) {
    if (first > 0 && first % 8 == 0 && 16 * first >= left) break;
    uint32_t pairs[4 * kBatch];
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      const int instruction = first + i / 4;
      const int half = i % 2;
      // It counts over a row's two words.
      const int slot = 2 * (instruction % kInstructionsInLoad) + i / 2 % 2;
      const int group = 16 * instruction / group_size(kFormat);
      if (slot == 0 && half == 0)
        words = ldmatrix(shared_address(&stage) + (places[2] ^ instruction / kInstructionsInLoad * 32));
      const uint8_t* scales = stage.scales[0][group / kScaleTileGroups] + places[half];
      pairs[i] = Weights::pair(
          word_of(words, slot / Weights::kPairsInWord * 2 + half), slot % Weights::kPairsInWord,
          Weights::factor(*reinterpret_cast<const uint32_t*>(scales), group % kScaleTileGroups));
    }
    fence_registers(pairs);
    fence_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      wgmma_rs<false>(sums, {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]},
                      inputs.at((first + i) / 4 * sizeof(stage.inputs[0]) + (first + i) % 4 * kWgmmaBytes));
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_registers(sums);
  }
}

template <Format kFormat, int kTokens, int kUsed>
__device__ void consume_tile(const TmaGemmArgs& a, Shared<kFormat, kTokens>& shared, const Tile& tile,
                             const uint32_t (&places)[3], uint32_t& iter) {
  const GemmArgs& g = a.gemm;
  // The epilogue's loads are hidden if they start here, but the largest tiles have no registers for them.
  const LaneEpilogue<kFormat> early(g, tile);
  float sums[kUsed / 2] = {};
  for (int left = g.k; left > 0; left -= Shared<kFormat, kTokens>::kStepValues, ++iter) {
    shared.pipe.consumer_wait(iter, a.abort_flag);
    multiply<kFormat, kTokens, kUsed>(sums, shared.stages[shared.pipe.stage(iter)], places, left);
    shared.pipe.consumer_release(iter);
  }
  (kUsed < 128 ? early : LaneEpilogue<kFormat>(g, tile)).store(g, tile, sums);
}

template <Format kFormat, int kTokens>
__device__ void run_consumer(const TmaGemmArgs& a, Shared<kFormat, kTokens>& shared) {
  using Layout = Shared<kFormat, kTokens>;
  const GemmArgs& g = a.gemm;
  const int lane = threadIdx.x % kWarp;
  uint32_t places[3];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const QuadRow own(g, lane / 4, half);
    // The shuffle makes the compiler keep these, instead of recomputing them in every step.
    places[half] = __shfl_sync(
        kAllLanes,
        static_cast<int>(scale_offset(own.subtile * kSubtileRows + own.row, 0, Layout::kScaleTiles)), lane);
  }
  const QuadRow given(g, lane % 8, lane / 8 % 2);
  places[2] = __shfl_sync(kAllLanes, given.subtile * kSubtileBytes + swizzled(given.row, lane / 16), lane);

  uint32_t iter = 0;
  TileScheduler<kTokens> scheduler;
  for (Tile tile; scheduler.next(g, shared.groups, tile_columns(g), tile);) {
    // Groups differ in size, and a WGMMA with a smaller N takes less time and power.
    if (__shfl_sync(kAllLanes, tile.row_count, 0) > kTokens / 2) {
      consume_tile<kFormat, kTokens, kTokens>(a, shared, tile, places, iter);
    } else {
      consume_tile<kFormat, kTokens, kTokens / 2>(a, shared, tile, places, iter);
    }
  }
}

template <Format kFormat, int kTokens>
__global__ void __launch_bounds__(5 * kWarpgroup, 1)
    sm90_microscaled_gemm_kernel(const __grid_constant__ TmaGemmArgs a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kFormat, kTokens>*>(memory);
  if (threadIdx.x == 0) shared.pipe.init(kWarpgroup + 2, kConsumerWarps);
  pdl_wait();
  for (int i = threadIdx.x; i < a.gemm.group_count; i += blockDim.x) shared.groups[i] = a.gemm.group(i);
  __syncthreads();

  if (warpgroup_index() == 0) {
    shrink_registers<64>();
    run_producer(a, shared);
  } else {
    grow_registers<104>();
    run_consumer(a, shared);
  }
}

template <Format kFormat, int kTokens>
void launch_tiles(const Queue& queue, const GemmArgs& gemm) {
  launch(queue, sm90_microscaled_gemm_kernel<kFormat, kTokens>,
         {.blocks = persistent_blocks(queue, gemm, kTokens),
          .threads = 5 * kWarpgroup,
          .shared_bytes = sizeof(Shared<kFormat, kTokens>)},
         TmaGemmArgs::of(queue, gemm));
}

template <Format kFormat>
void launch_format(const Queue& queue, const GemmArgs& gemm, int tile_rows) {
  if (tile_rows == 32) return launch_tiles<kFormat, 32>(queue, gemm);
  tile_rows == 64 ? launch_tiles<kFormat, 64>(queue, gemm) : launch_tiles<kFormat, 128>(queue, gemm);
}

}  // namespace

void microscaled_gemm(const Queue& queue, const GemmArgs& gemm, int tile_rows) {
  if (gemm.format == Format::kMxFp8) return launch_format<Format::kMxFp8>(queue, gemm, tile_rows);
  if (gemm.format == Format::kMxFp4) return launch_format<Format::kMxFp4>(queue, gemm, tile_rows);
  launch_format<Format::kNvFp4>(queue, gemm, tile_rows);
}

}  // namespace shunter::cuda
