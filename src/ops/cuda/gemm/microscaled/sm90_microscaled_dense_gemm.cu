// The weight-only GEMM for a dense microscaled weight and tens of rows, where the larger kernels have too few
// tiles for the SMs. A block has one tile of only 64 weight rows, WGMMA's least, and its four consumer
// warpgroups split K. One producer warp loads weights, from before the PDL wait, and another the input.

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/microscaled/tile_loop.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/ptx/dequantize.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

namespace shunter::cuda {
namespace {

// A tile has two subtiles of weight rows: when gated, one of each matrix.
constexpr int kSubtileRows = kWarp;
constexpr int kTileRows = 2 * kSubtileRows;
constexpr int kConsumers = kStepBytes / kWgmmaBytes;  // Each takes 32 bytes of every step of a weight row.
constexpr int kConsumerThreads = kConsumers * kWarpgroup;
constexpr int kChunk = kTileRowBytes / sizeof(Bf16);  // The values of K in one row of an input tile.
constexpr int kScaleVectors = kTileRows * kScaleTileWidth / sizeof(uint4);

struct Arguments {
  CUtensorMap weights[2];  // As in TmaGemmArgs.
  CUtensorMap input;
  GemmArgs gemm;
  volatile int* abort_flag;
};

template <Format kFormat, int kTokens>
struct Shared {
  static constexpr int kStepValues = kStepBytes * Microscaled<kFormat>::kValuesInByte;
  static constexpr int kChunks = kStepValues / kChunk;
  static constexpr int kScaleTiles = kStepValues / scale_tile_values(kFormat);

  struct alignas(1024) Stage {
    uint8_t weights[kTileRows * kStepBytes];
    uint8_t inputs[kChunks][kTokens * kTileRowBytes];
    uint4 scales[kScaleTiles * kScaleVectors];
  };
  // With more stages, the first input would queue behind more weights.
  static constexpr int kStages = std::min<int>((226 << 10) / sizeof(Stage), 6);

  union {
    Stage stages[kStages];
    float sums[kConsumers][kTokens][kTileRows + 4];  // The padding avoids bank conflicts.
  };
  Mbarrier full[kStages];
  Mbarrier empty[kStages];
};

SHUNTER_HOST_DEVICE int tile_columns(const GemmArgs& g) { return g.gated() ? kSubtileRows : kTileRows; }

template <Format kFormat, int kTokens>
__device__ void load_weights(const Arguments& a, Shared<kFormat, kTokens>& shared, int steps) {
  using Layout = Shared<kFormat, kTokens>;
  const GemmArgs& g = a.gemm;
  const int lane = threadIdx.x % kWarp;
  const int column = blockIdx.x * tile_columns(g);
  const int second_offset = g.gated() ? 0 : kSubtileRows;
  const auto tiles_across = static_cast<int>(scale_tiles_across(kFormat, g.k));
  const int row = lane % kScaleVectors * (kTileRows / kScaleVectors);
  const bool is_up = g.gated() && row >= kSubtileRows;
  const auto* scales =
      reinterpret_cast<const uint4*>(g.micro_scales_at(is_up, 0, column + row - (is_up ? kSubtileRows : 0)));
  PipelineState<Layout::kStages> state;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, state.advance()) {
    Mbarrier& full = shared.full[state.stage];
    auto& stage = shared.stages[state.stage];
    shared.empty[state.stage].wait(state.parity ^ 1, a.abort_flag);
    if (elect_one()) {
      full.arrive_expect_tx(sizeof(stage.weights));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        tma_load(stage.weights + i * kSubtileRows * kStepBytes, a.weights[i],
                 {step * kStepBytes, column + i * second_offset, 0}, full, evict_first());
      }
    }
    // Past a row's end the inputs are zeros, so any valid scales will do.
#pragma unroll
    for (int vector = lane; vector < Layout::kScaleTiles * kScaleVectors; vector += kWarp) {
      const int tile = step * Layout::kScaleTiles + vector / kScaleVectors;
      cp_async_once(shared_address(&stage.scales[vector]),
                    scales + min(tile, tiles_across - 1) * (kScaleTileBytes / sizeof(uint4)));
    }
    full.arrive_after_copies();
  }
  cp_async_wait_all();
}

template <Format kFormat, int kTokens>
__device__ void load_inputs(const Arguments& a, Shared<kFormat, kTokens>& shared, int steps) {
  using Layout = Shared<kFormat, kTokens>;
  pdl_wait();
  PipelineState<Layout::kStages> state;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, state.advance()) {
    shared.empty[state.stage].wait(state.parity ^ 1, a.abort_flag);
    if (!elect_one()) continue;
    shared.full[state.stage].arrive_expect_tx(sizeof(shared.stages[0].inputs));
#pragma unroll
    for (int chunk = 0; chunk < Layout::kChunks; ++chunk) {
      tma_load(shared.stages[state.stage].inputs[chunk], a.input,
               {(step * Layout::kChunks + chunk) * kTileRowBytes, static_cast<int>(blockIdx.y * kTokens), 0},
               shared.full[state.stage]);
    }
  }
}

template <Format kFormat, int kTokens>
__device__ void multiply(float (&sums)[kTokens / 2], const Arguments& a, Shared<kFormat, kTokens>& shared,
                         int steps) {
  using Layout = Shared<kFormat, kTokens>;
  using Weights = Microscaled<kFormat>;
  using Stage = typename Layout::Stage;
  constexpr int kInstructions = Weights::kPairsInWord;
  const int lane = threadIdx.x % kWarp;
  const int consumer = warpgroup_index();
  const int first_row = threadIdx.x % kWarpgroup / kWarp * 16;
  const int first_value = consumer * kInstructions * 16;
  const int byte = scale_byte(kFormat, first_value);
  const uint32_t weights = keep_in_register(shared_address(shared.stages) +
                                            swizzled(first_row + lane % 16, 2 * consumer + lane / 16));
  const uint32_t scales =
      keep_in_register(offsetof(Stage, scales) +
                       (byte / kScaleTileWidth * kTileRows + first_row + lane / 4) * kScaleTileWidth);
  const int inputs = offsetof(Stage, inputs) + first_value / kChunk * kTokens * kTileRowBytes +
                     first_value % kChunk * sizeof(Bf16);
  pdl_wait();
  PipelineState<Layout::kStages> state;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, state.advance()) {
    const uint32_t offset = state.stage * sizeof(Stage);
    const WgmmaOperand operand(reinterpret_cast<const uint8_t*>(shared.stages) + offset + inputs);
    shared.full[state.stage].wait(state.parity, a.abort_flag);
    const uint4 words = ldmatrix(weights + offset);
    const auto* own =
        reinterpret_cast<const uint32_t*>(reinterpret_cast<const uint8_t*>(shared.stages) + offset + scales);
    const int shift = 16 * kInstructions == scale_tile_values(kFormat) ? 0 : byte % kScaleTileWidth * 8;
    const uint32_t row_scales[] = {own[0] >> shift, own[8] >> shift};
    uint32_t pairs[4 * kInstructions];
#pragma unroll
    for (int i = 0; i < 4 * kInstructions; ++i) {
      const int slot = i / 2;  // It counts over a row's two words.
      pairs[i] = Weights::pair(word_of(words, slot / Weights::kPairsInWord * 2 + i % 2),
                               slot % Weights::kPairsInWord,
                               Weights::factor(row_scales[i % 2], scale_byte(kFormat, 8 * slot)));
    }
    fence_registers(pairs);
    fence_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
      wgmma_rs<false>(sums, {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]},
                      operand.at(i * kWgmmaBytes));
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_registers(sums);
    shared.empty[state.stage].arrive();
  }
}

template <Format kFormat, int kTokens>
__device__ void run_consumer(const Arguments& a, Shared<kFormat, kTokens>& shared, int steps) {
  const GemmArgs& g = a.gemm;
  // In the epilogue a warp takes a token at a time, and a lane one row of each subtile.
  const int lane = threadIdx.x % kWarp;
  const int column = blockIdx.x * tile_columns(g) + lane;
  const int second_column = column + (g.gated() ? 0 : kSubtileRows);
  const epilogue::Channel channels[] = {epilogue::Channel::of<true>(g, false, 0, column),
                                        epilogue::Channel::of<true>(g, g.gated(), 0, second_column)};
  float sums[kTokens / 2] = {};
  multiply(sums, a, shared, steps);

  named_barrier_sync<kConsumerThreads>(1);  // Every warpgroup has finished with the stages.
  const int row = threadIdx.x % kWarpgroup / kWarp * 16 + lane / 4;
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i)
    shared.sums[threadIdx.x / kWarpgroup][i / 4 * 8 + lane % 4 * 2 + i % 2][row + i / 2 % 2 * 8] = sums[i];
  named_barrier_sync<kConsumerThreads>(1);
  const int tokens = min(kTokens, g.rows - static_cast<int>(blockIdx.y) * kTokens);
#pragma unroll 1
  for (int token = threadIdx.x / kWarp; token < tokens && column < g.n; token += kConsumerThreads / kWarp) {
    float totals[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      for (const auto& part : shared.sums) totals[i] += part[token][i * kSubtileRows + lane];
      totals[i] = channels[i](totals[i] * Microscaled<kFormat>::kGain);
    }
    const int64_t index = (int64_t{blockIdx.y} * kTokens + token) * g.n + column;
    epilogue::store(g, index,
                    g.gated() ? epilogue::activate(totals[0], totals[1], g.swiglu_limit) : totals[0]);
    if (!g.gated() && second_column < g.n) epilogue::store(g, index + kSubtileRows, totals[1]);
  }
}

// Blocks: x over weight rows, y over input rows.
template <Format kFormat, int kTokens>
__global__ void __launch_bounds__(kConsumerThreads + 2 * kWarp, 1)
    sm90_microscaled_dense_gemm_kernel(const __grid_constant__ Arguments a) {
  using Layout = Shared<kFormat, kTokens>;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Layout*>(memory);
  prefetch_arguments(a);
  if (threadIdx.x < Layout::kStages) {
    shared.full[threadIdx.x].init(kWarp + 2);
    shared.empty[threadIdx.x].init(kConsumerThreads);
    fence_proxy_async();
  }
  if (threadIdx.x == kWarp) {
    for (const CUtensorMap& map : a.weights) prefetch_tma_descriptor(map);
    prefetch_tma_descriptor(a.input);
  }
  __syncthreads();
  const int steps = ceil_div(a.gemm.k, Layout::kStepValues);
  const int producer = uniform(threadIdx.x / kWarp) - kConsumerThreads / kWarp;
  if (producer < 0) return run_consumer(a, shared, steps);
  producer == 0 ? load_weights(a, shared, steps) : load_inputs(a, shared, steps);
}

template <Format kFormat, int kTokens>
void launch_tiles(const Queue& queue, const GemmArgs& g) {
  const auto map_of = [&](const void* matrix) {
    return tma_descriptor({matrix, g.row_bytes(), g.row_bytes(), g.n}, kSubtileRows);
  };
  const CUtensorMap weight = map_of(g.weight);
  const int64_t input_bytes = g.k * int64_t{sizeof(Bf16)};
  launch(queue, sm90_microscaled_dense_gemm_kernel<kFormat, kTokens>,
         {.blocks = dim3(ceil_div(g.n, tile_columns(g)), ceil_div(g.rows, kTokens)),
          .threads = kConsumerThreads + 2 * kWarp,
          .shared_bytes = std::max<int>(sizeof(Shared<kFormat, kTokens>), kLargeBlockBytes),
          .max_carveout = true},
         Arguments{{weight, g.gated() ? map_of(g.up) : weight},
                   tma_descriptor({g.input, input_bytes, input_bytes, g.rows}, kTokens),
                   g,
                   queue.abort_flag});
}

template <Format kFormat>
void launch_format(const Queue& queue, const GemmArgs& gemm, int tile_rows) {
  if (tile_rows == 16) return launch_tiles<kFormat, 16>(queue, gemm);
  tile_rows == 32 ? launch_tiles<kFormat, 32>(queue, gemm) : launch_tiles<kFormat, 64>(queue, gemm);
}

}  // namespace

void microscaled_dense_gemm(const Queue& queue, const GemmArgs& gemm, int tile_rows) {
  with_microscaled_format(gemm.format,
                          [&]<Format kFormat>() { launch_format<kFormat>(queue, gemm, tile_rows); });
}

}  // namespace shunter::cuda
