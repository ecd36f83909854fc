// The gate and up projections of a dense network for up to four tokens, with the RMS norm before them.

#include "ops/cuda/gemm/sm90/sm90_gated_gemv.h"
#include "ops/cuda/gemm/sm90/sm90_gemv_inputs.cuh"
#include "ops/cuda/gemm/sm90/sm90_gemv_weights.cuh"

namespace shunter::cuda {
namespace {

using namespace gemv;

struct Arguments {
  Weights weights[2];  // Gate and up, whose tiles alternate.
  InputRows input;
  epilogue::Output out;
  float swiglu_limit;
  int block_tiles;
  Layout layout;
  volatile int* abort_flag;
};

template <Format kFormat>
__global__ void __launch_bounds__(kThreads, 2) sm90_gated_gemv_kernel(const __grid_constant__ Arguments a) {
  WarpPipelines::init(kFormat);
  NormedInput<kFormat> input(a.input);
  prefetch_arguments(a);
  __syncthreads();
  const auto piece_at = [&](uint32_t tile, int step) {
    return Piece{a.weights[tile & 1], 0, tile / 2, step};
  };
  const int first = blockIdx.x * a.block_tiles;
  const Tiles tiles{first, min(first + a.block_tiles, 2 * a.out.width / kTileRows), a.weights[0].steps};
  WeightStream<kFormat, kMaxGemvTokens, decltype(piece_at)> stream(a.layout, tiles, piece_at, a.abort_flag,
                                                                   /*is_throttled=*/true);
  pdl_wait();
  input.stage(a.layout, a.layout.tokens);
  stream.run([&](const Sum& sum) {
    const int column = sum.tile / 2 * kTileRows + sum.row;
    const epilogue::Channel channel{input.factor(sum.token) *
                                    a.weights[sum.tile & 1].channel_scale<kFormat>(0, column)};
    const float own = channel(sum.value);
    const float up = __shfl_xor_sync(kAllLanes, own, kTileRows);
    if (!sum.exists || sum.tile % 2 != 0) return;
    a.out.store(sum.token * a.out.width + column, epilogue::activate(own, up, a.swiglu_limit));
  });
}

}  // namespace

void gated_gemv(const Queue& queue, const GemvInput& input, const GatedWeights& weights, const Tensor& out,
                int block_bytes) {
  const Format format = weights.gate.format();
  const int width = extent(out, 1);
  require((format == Format::kPlain || format == Format::kBlockFp8) && width % kTileRows == 0,
          "the gated GEMV takes BF16 or block FP8 weights, with a multiple of ", kTileRows, " rows");
  const auto kernel = format == Format::kPlain ? sm90_gated_gemv_kernel<Format::kPlain>
                                               : sm90_gated_gemv_kernel<Format::kBlockFp8>;
  const Weights gate = Weights::of(weights.gate);
  const int block_tiles = 2 * ceil_div(width / kTileRows, queue.sm_count);
  const Layout layout = Layout::of({format, extent(out, 0), gate.steps, block_tiles, block_bytes}, kernel);
  launch(queue, kernel, grid_of(ceil_div(2 * width / kTileRows, block_tiles), layout.bytes),
         Arguments{.weights = {gate, Weights::of(weights.up)},
                   .input = InputRows::of(input),
                   .out = epilogue::Output::of({out}),
                   .swiglu_limit = weights.swiglu_limit,
                   .block_tiles = block_tiles,
                   .layout = layout,
                   .abort_flag = queue.abort_flag});
}

}  // namespace shunter::cuda
