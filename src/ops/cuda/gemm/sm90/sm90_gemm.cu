// The prefill GEMM, dense or grouped, in BF16 or block FP8. Each SM has one persistent block: a producer
// warpgroup gathers input rows and loads weights by TMA, and two consumer warpgroups take 64 rows each. The
// gather, the activation, its quantisation and the scatter are fused, so groups need no padding or copies.

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/sm90/sm90_gemm.h"
#include "ops/cuda/gemm/tile_scheduler.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

namespace shunter::cuda {
namespace {

constexpr int kTileRows = 128;
constexpr int kSubtileColumns = kScaleBlock;
constexpr int kTileBytes = kTileRows * kTileRowBytes;
constexpr int kConsumerWarps = 8;
static_assert(kStepBytes == kTileRowBytes);

template <int kSubtiles>
struct Shared {
  static constexpr int kStages = kSubtiles == 2 ? 4 : 6;
  uint8_t inputs[kStages][kTileBytes];
  uint8_t weights[kStages][kSubtiles][kTileBytes];
  float input_scales[kStages][kTileRows];
  float weight_scales[kStages][4];
  RowStaging staging[kConsumerWarps];
  Pipeline<kStages> pipe;
  ExpertGroup groups[kMaxExperts];
};

template <int kSubtiles, bool kGated>
constexpr int kTileColumns = kGated ? kSubtileColumns : kSubtiles* kSubtileColumns;

// The producer's instructions for a step must take less time than the step's WGMMAs. So it computes all that
// it can once a tile, and gives the small jobs to different warps.
template <bool kFp8, int kSubtiles, bool kGated>
__device__ void run_producer(const TmaGemmArgs& a, Shared<kSubtiles>& shared) {
  constexpr int kRowsAtOnce = kWarpgroup / 8;
  const GemmArgs& g = a.gemm;
  const unsigned thread = threadIdx.x;
  const unsigned scaled_subtile = thread - kWarp;
  const int row_vectors = g.row_bytes() / 16;
  const int steps = ceil_div(g.row_bytes(), kStepBytes);
  const uint32_t input_place = shared_address(shared.inputs[0] + swizzled(thread / 8, thread % 8));
  const uint32_t scale_place = shared_address(&shared.input_scales[0][thread]);
  uint32_t iter = 0;
  TileScheduler<kTileRows> scheduler;
  for (Tile tile; scheduler.next(g, shared.groups, kTileColumns<kSubtiles, kGated>, tile);) {
    const auto source_of = [&](int row) {
      return g.input_row(tile.first_row + min(row, tile.row_count - 1));
    };
    const auto column_of = [&](int subtile) {
      return tile.column + (kGated ? 0 : subtile * kSubtileColumns);
    };
    uint32_t sources[kTileRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kTileRows / kRowsAtOnce; ++i)
      sources[i] = source_of(i * kRowsAtOnce + thread / 8) * row_vectors;
    const float* input_scales = g.input_scales + source_of(thread) * steps;
    const float* weight_scales =
        (kGated && scaled_subtile == 1 ? g.up_scales : g.weight_scales) +
        g.scale_offset(tile.expert, min(column_of(scaled_subtile % kSubtiles), g.n - 1));

    for (int step = 0; step < steps; ++step, ++iter) {
      Mbarrier& full = shared.pipe.producer_acquire(iter, a.abort_flag);
      const uint32_t stage = shared.pipe.stage(iter);
      if (thread == 0) {
        full.arrive_expect_tx(kSubtiles * kTileBytes);
#pragma unroll
        for (int subtile = 0; subtile < kSubtiles; ++subtile) {
          tma_load(shared.weights[stage][subtile], a.weights[subtile],
                   {step * kStepBytes, column_of(subtile), tile.expert}, full);
        }
      }
      const int vector = step * (kStepBytes / 16) + thread % 8;
      const int rows_left = vector < row_vectors ? tile.row_count - thread / 8 : 0;
      const uint4* input = static_cast<const uint4*>(g.input) + min(vector, row_vectors - 1);
#pragma unroll
      for (int i = 0; i < kTileRows / kRowsAtOnce; ++i) {
        cp_async(input_place + stage * kTileBytes + i * kRowsAtOnce * kTileRowBytes, input, sources[i],
                 i * kRowsAtOnce < rows_left);
      }
      if constexpr (kFp8) {
        cp_async(scale_place + stage * sizeof(shared.input_scales[0]), input_scales + step);
        if (scaled_subtile < kSubtiles)
          cp_async(shared_address(&shared.weight_scales[stage][scaled_subtile]), weight_scales + step);
      }
      full.arrive_after_copies();
    }
  }
  cp_async_wait_all();
}

// Adds one step along K for the warpgroup whose rows start at `first_row` of the tile.
template <bool kFp8, int kSubtiles>
__device__ void multiply(float (&sums)[kSubtiles][64], Shared<kSubtiles>& shared, uint32_t iter,
                         int first_row) {
  const uint32_t stage = shared.pipe.stage(iter);
  const WgmmaOperand input(shared.inputs[stage] + first_row * kTileRowBytes);
  const WgmmaOperand weights(shared.weights[stage]);
  const auto issue = [&](float(&into)[64], int subtile) {
#pragma unroll
    for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes) {
      wgmma_ss<kFp8>(into, input.at(byte), weights.at(subtile * kTileBytes + byte), !kFp8 || byte > 0);
    }
  };

  if constexpr (kFp8) {
    // Each block of K has its own scales, so it is summed apart and then promoted on the CUDA cores.
    const int row = first_row + threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4;
    float unscaled[64];
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      fence_registers(unscaled);
      wgmma_fence();
      issue(unscaled, subtile);
      wgmma_commit();
      const float scales[] = {shared.input_scales[stage][row] * shared.weight_scales[stage][subtile],
                              shared.input_scales[stage][row + 8] * shared.weight_scales[stage][subtile]};
      wgmma_wait<0>();
      fence_registers(unscaled);
      if (subtile == kSubtiles - 1) shared.pipe.consumer_release(iter);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[subtile][i] += unscaled[i] * scales[i / 2 % 2];
      fence_registers(sums[subtile]);
    }
  } else {
    for (auto& subtile : sums) fence_registers(subtile);
    wgmma_fence();
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) issue(sums[subtile], subtile);
    wgmma_commit();
    wgmma_wait<0>();
    for (auto& subtile : sums) fence_registers(subtile);
    shared.pipe.consumer_release(iter);
  }
}

// Stores a warp's 16 rows of one subtile. Lane r holds the output row of row r in `lane_row`, or -1.
__device__ void store_subtile(const GemmArgs& g, const float (&sums)[64], int lane_row, int column,
                              RowStaging& staging) {
  const int lane = threadIdx.x % kWarp;
  const auto out_row = [&](int row) -> int64_t { return __shfl_sync(kAllLanes, lane_row, row); };
  const auto flush = [&](int first_column, int element_bytes) {
    staging.flush([&](int row, int byte, const uint4& vector) {
      const int64_t to = out_row(row);
      if (to < 0 || first_column + byte / element_bytes >= g.n) return;
      store_16_bytes(static_cast<uint8_t*>(g.out) + (to * g.n + first_column) * element_bytes + byte, vector);
    });
  };

  if (g.out_type == DType::kFP8) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = 0;
#pragma unroll
      for (int j = 0; j < 16; ++j)
        peak = fmaxf(peak, fmaxf(fabsf(sums[4 * j + 2 * half]), fabsf(sums[4 * j + 2 * half + 1])));
      const epilogue::Fp8Block<4> block(peak);
#pragma unroll
      for (int j = 0; j < 16; ++j)
        staging.pair<uint16_t>(half, j) = block.quantize(sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]);
      const int64_t to = out_row(lane / 4 + 8 * half);
      if (to >= 0 && lane % 4 == 0) block.store_scale(g, to, column);
    }
    if (g.n % 16 == 0) return flush(column, 1);
    staging.flush([&](int row, int byte, const uint4& vector) {  // Unaligned rows are stored bytewise.
      const int64_t to = out_row(row);
      if (to < 0) return;
      for (int i = 0; i < min(16, g.n - column - byte); ++i) {
        static_cast<Fp8*>(g.out)[to * g.n + column + byte + i] = reinterpret_cast<const Fp8*>(&vector)[i];
      }
    });
  } else if (g.out_type == DType::kBF16 && g.n % 8 == 0) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        staging.pair<uint32_t>(i / 2 % 2, i / 4) = pack_bf16(sums[32 * part + i], sums[32 * part + i + 1]);
      }
      flush(column + 64 * part, 2);
    }
  } else {
    // This path is for logits and odd widths, whose rows need not be aligned.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t to = out_row(lane / 4 + 8 * half);
      const int first = column + lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int offset = i / 2 * 8 + i % 2;
        if (to >= 0 && first + offset < g.n)
          epilogue::store(g, to * g.n + first + offset, sums[i / 2 * 4 + 2 * half + i % 2]);
      }
    }
  }
}

template <bool kFp8, int kSubtiles, bool kGated>
__device__ void run_consumer(const TmaGemmArgs& a, Shared<kSubtiles>& shared, int first_row) {
  const GemmArgs& g = a.gemm;
  const int warp = threadIdx.x / kWarp - kWarpgroup / kWarp;
  const int steps = ceil_div(g.row_bytes(), kStepBytes);
  uint32_t iter = 0;
  TileScheduler<kTileRows> scheduler;
  for (Tile tile; scheduler.next(g, shared.groups, kTileColumns<kSubtiles, kGated>, tile);) {
    const uint32_t end = iter + steps;
    if (__shfl_sync(kAllLanes, tile.row_count, 0) <= first_row) {
      for (; iter != end; ++iter) {
        shared.pipe.consumer_wait(iter, a.abort_flag);
        shared.pipe.consumer_release(iter);
      }
      continue;
    }

    const int row = warp * 16 + threadIdx.x % 16;
    const int lane_row = epilogue::scatter_row(g, row, tile.row_count, tile.first_row);
    float sums[kSubtiles][64] = {};
    for (; iter != end; ++iter) {
      shared.pipe.consumer_wait(iter, a.abort_flag);
      multiply<kFp8>(sums, shared, iter, first_row);
    }

#pragma unroll
    for (int subtile = 0; subtile < (kGated ? 1 : kSubtiles); ++subtile) {
      const int column = tile.column + subtile * kSubtileColumns;
      const auto result = [&](bool is_up, int i) {
        const int own_column = column + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        return epilogue::Channel::of<false>(g, is_up, tile.expert, own_column)(sums[subtile + is_up][i]);
      };
#pragma unroll
      for (int i = 0; i < 64; ++i)
        sums[subtile][i] = kGated ? epilogue::activate(result(false, i), result(true, i)) : result(false, i);
      store_subtile(g, sums[subtile], lane_row, column, shared.staging[warp]);
    }
  }
}

template <bool kFp8, int kSubtiles, bool kGated>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) sm90_gemm_kernel(const __grid_constant__ TmaGemmArgs a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSubtiles>*>(memory);
  if (threadIdx.x == 0) shared.pipe.init(kWarpgroup + 1, kConsumerWarps);
  pdl_wait();
  for (int i = threadIdx.x; i < a.gemm.group_count; i += blockDim.x) shared.groups[i] = a.gemm.group(i);
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<56>();
    run_producer<kFp8, kSubtiles, kGated>(a, shared);
  } else {
    grow_registers<224>();
    run_consumer<kFp8, kSubtiles, kGated>(a, shared, (warpgroup - 1) * 64);
  }
}

template <bool kFp8>
auto kernel_for(bool gated, int width) {
  if (gated) return sm90_gemm_kernel<kFp8, 2, true>;
  return width == 2 ? sm90_gemm_kernel<kFp8, 2, false> : sm90_gemm_kernel<kFp8, 1, false>;
}

}  // namespace

void sm90_gemm(const Queue& queue, const GemmArgs& gemm, int width) {
  const bool fp8 = gemm.format == Format::kBlockFp8;
  launch(queue, fp8 ? kernel_for<true>(gemm.gated(), width) : kernel_for<false>(gemm.gated(), width),
         {.blocks = persistent_blocks(queue, gemm, kTileRows),
          .threads = 3 * kWarpgroup,
          .shared_bytes = static_cast<int>(width == 2 ? sizeof(Shared<2>) : sizeof(Shared<1>))},
         TmaGemmArgs::of(queue, gemm));
}

}  // namespace shunter::cuda
