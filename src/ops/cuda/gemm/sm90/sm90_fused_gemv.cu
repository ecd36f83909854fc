// A dense GEMV for up to four tokens, fused with the RMS norm before it or the residual add after it.

#include "ops/cuda/gemm/sm90/sm90_gemv_inputs.cuh"
#include "ops/cuda/gemm/sm90/sm90_gemv_weights.cuh"

namespace shunter::cuda {
namespace {

using namespace gemv;

/// The main weight or the side weight, and the blocks that take it.
struct Problem {
  Weights weights;
  epilogue::Output out;
  int first_block;
  int block_tiles;
  Layout layout;
};

struct Arguments {
  Problem main;
  Problem side;
  InputRows input;
  bool fits_ring;
  volatile int* abort_flag;
};

template <Format kFormat, bool kNormed, int kMaxTokens>
__device__ void run_problem(const Arguments& a, const Problem& problem) {
  const Layout& layout = problem.layout;
  WarpPipelines::init(kFormat);
  NormedInput<kFormat> normed(a.input);
  prefetch_arguments(a);
  __syncthreads();
  const auto piece_at = [&](uint32_t tile, int step) { return Piece{problem.weights, 0, tile, step}; };
  const int first = (blockIdx.x - problem.first_block) * problem.block_tiles;
  const Tiles tiles{first, min(first + problem.block_tiles, ceil_div(problem.weights.rows, kTileRows)),
                    problem.weights.steps};
  WeightStream<kFormat, kMaxTokens, decltype(piece_at)> stream(layout, tiles, piece_at, a.abort_flag,
                                                               a.fits_ring);
  if (kMaxTokens == 1) stream.dequantize_ahead();
  pdl_wait();
  const int tokens = kMaxTokens == 1 ? 1 : layout.tokens;
  // A GEMV with a norm follows the experts, which delay its weights until after its input has arrived.
  if constexpr (kNormed) {
    normed.stage(layout, tokens);
    stream.await_full_ring();
  } else {
    stage_input<kFormat>(layout, a.input.values, tokens, a.input.width, [&] { stream.await_full_ring(); });
  }
  if (is_microscaled(kFormat)) __syncthreads();
  stream.run([&](const Sum& sum) {
    const float scale = problem.weights.channel_scale<kFormat>(0, kTileRows * sum.tile + sum.row);
    sum.store(problem.out, sum.token, kNormed ? normed.factor(sum.token) * scale : scale);
  });
}

template <Format kFormat, bool kNormed, int kMaxTokens>
__global__ void __launch_bounds__(kThreads, 2) sm90_fused_gemv_kernel(const __grid_constant__ Arguments a) {
  if (blockIdx.x < a.side.first_block) return run_problem<kFormat, kNormed, kMaxTokens>(a, a.main);
  run_problem<Format::kPlain, kNormed, kMaxTokens>(a, a.side);
}

template <Format kFormat>
auto kernel_for(const FusedGemv& op) {
  if (op.input.rows.size(0) == 1)
    return op.input.norm ? sm90_fused_gemv_kernel<kFormat, true, 1>
                         : sm90_fused_gemv_kernel<kFormat, false, 1>;
  return op.input.norm ? sm90_fused_gemv_kernel<kFormat, true, kMaxGemvTokens>
                       : sm90_fused_gemv_kernel<kFormat, false, kMaxGemvTokens>;
}

}  // namespace

void fused_gemv(const Queue& queue, const FusedGemv& op) {
  require(!op.out.adds || op.out.rows.size(1) % 2 == 0, "results are added in pairs, but a row has ",
          op.out.rows.size(1));
  const Weights main = Weights::of(op.weight);
  const Weights side = Weights::of(op.side);
  const int tiles = ceil_div(main.rows, kTileRows);
  const int side_tiles = ceil_div(side.rows, kTileRows);
  // The side weight gets a fortieth of the SMs, and any that would not lower a main block's tile count.
  const int block_tiles =
      ceil_div(tiles, std::max(queue.sm_count - std::min(side_tiles, ceil_div(queue.sm_count, 40)), 1));
  const int blocks = ceil_div(tiles, block_tiles);
  const int side_block_tiles = std::max(ceil_div(side_tiles, std::max(queue.sm_count - blocks, 1)), 1);
  const auto kernel =
      with_format(op.weight.format(), [&]<Format kFormat>() { return kernel_for<kFormat>(op); });
  const auto layout_of = [&](Format format, int steps) {
    return Layout::of({.format = format,
                       .tokens = extent(op.input.rows, 0),
                       .steps = steps,
                       .tiles = block_tiles,
                       .block_bytes = 2 * blocks > queue.sm_count ? kLargeBlockBytes : kSmallBlockBytes},
                      kernel);
  };
  const bool microscaled = is_microscaled(op.weight.format());
  const Layout layout =
      layout_of(op.weight.format(), microscaled ? main.steps : std::max(main.steps, side.steps));
  // Only microscaled tiles can share a round.
  const bool fits_ring = microscaled ? block_tiles * main.steps <= layout.rounds * kWarps
                                     : block_tiles * ceil_div(main.steps, kWarps) <= kMaxRounds;
  const Layout side_layout = op.side ? layout_of(Format::kPlain, side.steps) : Layout{};
  launch(queue, kernel,
         grid_of(blocks + ceil_div(side_tiles, side_block_tiles), std::max(layout.bytes, side_layout.bytes)),
         Arguments{.main = {main, epilogue::Output::of(op.out), 0, block_tiles, layout},
                   .side = {side, epilogue::Output::of({op.side_out}), blocks, side_block_tiles, side_layout},
                   .input = InputRows::of(op.input),
                   .fits_ring = fits_ring,
                   .abort_flag = queue.abort_flag});
}

}  // namespace shunter::cuda
