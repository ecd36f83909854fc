// The weight-only GEMM for microscaled formats, dense or grouped. Hopper's tensor cores know none of them. So
// weights stay packed as far as shared memory, are dequantised to BF16 in registers, and are WGMMA's A
// operand (swap-AB). Each SM has one persistent block: a producer warpgroup, and four consumers of 64 weight
// rows each, so that some dequantise while others multiply.

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/microscaled/tile_loop.cuh"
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
  static constexpr int kScaleTiles = kStepValues / scale_tile_values(kFormat);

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
  const bool is_read_once = g.expected_rows <= g.group_count * kTokens;
  const uint64_t policy = is_read_once ? evict_first() : evict_normally();
  uint32_t iter = 0;
  WarpTileScheduler<kTokens> scheduler;
  for (Tile tile; (tile = scheduler.next(g, shared.groups, tile_columns(g))).row_count > 0;) {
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
        tma_load(stage.weights[subtile], a.weights[subtile], {step * kStepBytes, column, tile.expert}, full,
                 policy);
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

/// Transposes an 8 x 8 matrix of which lane 4g + t holds columns 2t and 2t + 1 of row g.
__device__ uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// The epilogue of a lane, which has two results for each token.
template <Format kFormat, int kTokens>
class LaneEpilogue {
 public:
  __device__ LaneEpilogue(const GemmArgs& g, const Tile& tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QuadRow own(g, threadIdx.x % kWarp / 4, half);
      columns_[half] = tile.column + (g.gated() ? 0 : own.subtile * kSubtileRows) + own.row;
      channels_[half] = epilogue::Channel::of<true>(g, half == 1 && g.gated(), tile.expert, columns_[half]);
    }
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, kWarp); ++i)
      rows_[i] = epilogue::scatter_row(g, i * kWarp + threadIdx.x % kWarp, tile.row_count, tile.first_row);
  }

  __device__ void store(const GemmArgs& g, const float (&sums)[kTokens / 2]) const {
    if (g.out_type != DType::kBF16 || g.n % 4 != 0) return store_one_by_one(g, sums);
    g.gated() ? store_transposed<true>(g, sums) : store_transposed<false>(g, sums);
  }

 private:
  /// The constructor leaves this product for later, so that it does not wait for its loads.
  __device__ epilogue::Channel with_gain(int half) const {
    return {channels_[half](Microscaled<kFormat>::kGain)};
  }

  /// The output row of token 8 * `run` + `token`, or -1.
  __device__ int row_of(int run, int token) const {
    return __shfl_sync(kAllLanes, rows_[run * 8 / kWarp], run * 8 % kWarp + token);
  }

  // After transposing, a lane has neighbouring columns of one of each eight tokens, and stores them at once.
  template <bool kGated>
  __device__ void store_transposed(const GemmArgs& g, const float (&sums)[kTokens / 2]) const {
    const int lane = threadIdx.x % kWarp;
    const int column = uniform(columns_[0]) + lane % 4 * (kGated ? 2 : 4);
    const bool is_swapped = lane % 4 >= 2;  // See `QuadRow`.
    const epilogue::Channel channels[] = {with_gain(0), with_gain(1)};
    Bf16* const out = static_cast<Bf16*>(g.out) + column;
#pragma unroll
    for (int run = 0; run < kTokens / 8; ++run) {
      const auto result = [&](int i) { return channels[i / 2](sums[4 * run + i]); };
      const int row = row_of(run, lane / 4);
      const bool exists = row >= 0 && column < g.n;
      if constexpr (kGated) {
        const uint32_t pair = transposed(pack_bf16(epilogue::activate(result(0), result(2), g.swiglu_limit),
                                                   epilogue::activate(result(1), result(3), g.swiglu_limit)));
        if (exists) *reinterpret_cast<uint32_t*>(out + int64_t{row} * g.n) = pair;
      } else {
        const uint32_t lower = transposed(pack_bf16(result(0), result(1)));
        const uint32_t upper = transposed(pack_bf16(result(2), result(3)));
        const uint2 four{__byte_perm(lower, upper, is_swapped ? 0x1054 : 0x5410),
                         __byte_perm(lower, upper, is_swapped ? 0x3276 : 0x7632)};
        if (exists) *reinterpret_cast<uint2*>(out + int64_t{row} * g.n) = four;
      }
    }
  }

  __device__ void store_one_by_one(const GemmArgs& g, const float (&sums)[kTokens / 2]) const {
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int64_t row = row_of(i / 2, threadIdx.x % 4 * 2 + i % 2);
      const float lower = with_gain(0)(sums[i / 2 * 4 + i % 2]);
      const float upper = with_gain(1)(sums[i / 2 * 4 + i % 2 + 2]);
      if (row >= 0 && columns_[0] < g.n)
        epilogue::store(g, row * g.n + columns_[0],
                        g.gated() ? epilogue::activate(lower, upper, g.swiglu_limit) : lower);
      if (row >= 0 && columns_[1] < g.n && !g.gated()) epilogue::store(g, row * g.n + columns_[1], upper);
    }
  }

  int columns_[2];
  epilogue::Channel channels_[2];
  int rows_[ceil_div(kTokens, kWarp)];  // The output rows of tokens lane, lane + 32 and so on.
};

// Adds one step along K, of which `left` values remain. `places` are this lane's offsets in a stage: those of
// its own two rows' scales, and that of the row whose address it gives to `ldmatrix`.
template <Format kFormat, int kTokens, int kUsed>
__device__ void multiply(float (&sums)[kUsed / 2], const typename Shared<kFormat, kTokens>::Stage& stage,
                         const uint32_t (&places)[3], int left) {
  using Weights = Microscaled<kFormat>;
  constexpr int kBatch = kTokens == 128 ? 2 : 4;  // The accumulators leave registers for this many WGMMAs.
  constexpr int kInstructionsInLoad = Weights::kPairsInWord;
  // Past a row's last tile of scales the stage holds anything, which in INT4 could be NaN.
  constexpr int kInstructionsInRun = kFormat == Format::kInt4 ? scale_tile_values(kFormat) / 16 : 8;
  const WgmmaOperand inputs(stage.inputs);
  uint4 words;
#pragma unroll
  for (int first = 0; first < Shared<kFormat, kTokens>::kStepValues / 16; first += kBatch) {
    if (first > 0 && first % kInstructionsInRun == 0 && 16 * first >= left) break;
    uint32_t pairs[4 * kBatch];
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      const int instruction = first + i / 4;
      const int half = i % 2;
      // It counts over a row's two words.
      const int slot = 2 * (instruction % kInstructionsInLoad) + i / 2 % 2;
      const int byte = scale_byte(kFormat, 16 * instruction);
      if (slot == 0 && half == 0)
        words = ldmatrix(shared_address(&stage) + (places[2] ^ instruction / kInstructionsInLoad * 32));
      const uint8_t* scales = stage.scales[0][byte / kScaleTileWidth] + places[half];
      pairs[i] =
          Weights::pair(word_of(words, slot / Weights::kPairsInWord * 2 + half), slot % Weights::kPairsInWord,
                        Weights::factor(*reinterpret_cast<const uint32_t*>(scales), byte % kScaleTileWidth));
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
  const LaneEpilogue<kFormat, kUsed> early(g, tile);
  float sums[kUsed / 2] = {};
  for (int left = g.k; left > 0; left -= Shared<kFormat, kTokens>::kStepValues, ++iter) {
    shared.pipe.consumer_wait(iter, a.abort_flag);
    multiply<kFormat, kTokens, kUsed>(sums, shared.stages[shared.pipe.stage(iter)], places, left);
    shared.pipe.consumer_release(iter);
  }
  (kUsed < 128 ? early : LaneEpilogue<kFormat, kUsed>(g, tile)).store(g, sums);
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
        static_cast<int>(repacked_scale_offset(own.subtile * kSubtileRows + own.row, Layout::kScaleTiles)),
        lane);
  }
  const QuadRow given(g, lane % 8, lane / 8 % 2);
  places[2] = __shfl_sync(kAllLanes, given.subtile * kSubtileBytes + swizzled(given.row, lane / 16), lane);

  uint32_t iter = 0;
  WarpTileScheduler<kTokens> scheduler;
  for (Tile tile; (tile = scheduler.next(g, shared.groups, tile_columns(g))).row_count > 0;) {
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
  with_microscaled_format(gemm.format,
                          [&]<Format kFormat>() { launch_format<kFormat>(queue, gemm, tile_rows); });
}

}  // namespace shunter::cuda
