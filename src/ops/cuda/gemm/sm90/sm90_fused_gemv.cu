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
};

struct Arguments {
  Problem main;
  Problem side;
  Layout layout;
  InputRows input;
  bool fits_ring;
  volatile int* abort_flag;
};

template <bool kFp8, bool kNormed, int kMaxTokens>
__device__ void run_problem(const Arguments& a, const Problem& problem) {
  const Layout& layout = a.layout;
  WarpPipelines::init(kFp8);
  NormedInput<kFp8> normed(a.input);
  prefetch_arguments(a);
  __syncthreads();
  const auto piece_at = [&](uint32_t tile, int step) { return Piece{problem.weights, 0, tile, step}; };
  const int first = (blockIdx.x - problem.first_block) * problem.block_tiles;
  const Tiles tiles{first, min(first + problem.block_tiles, ceil_div(problem.weights.rows, kTileRows)),
                    problem.weights.steps};
  WeightStream<kFp8, kMaxTokens, decltype(piece_at)> stream(layout, tiles, piece_at, a.abort_flag,
                                                            a.fits_ring);
  pdl_wait();
  const int tokens = kMaxTokens == 1 ? 1 : layout.tokens;
  // A GEMV with a norm follows the experts, which delay its weights until after its input has arrived.
  if constexpr (kNormed) {
    normed.stage(layout, tokens);
    stream.await_full_ring();
  } else {
    stage_input<kFp8>(layout, a.input.values, tokens, a.input.width, [&] { stream.await_full_ring(); });
  }
  stream.run(
      [&](const Sum& sum) { sum.store(problem.out, sum.token, kNormed ? normed.factor(sum.token) : 1); });
}

template <bool kFp8, bool kNormed, int kMaxTokens>
__global__ void __launch_bounds__(kThreads, 2) sm90_fused_gemv_kernel(const __grid_constant__ Arguments a) {
  if (blockIdx.x < a.side.first_block) return run_problem<kFp8, kNormed, kMaxTokens>(a, a.main);
  run_problem<false, kNormed, kMaxTokens>(a, a.side);
}

template <bool kFp8>
auto kernel_for(const FusedGemv& op) {
  if (op.input.rows.size(0) == 1)
    return op.input.norm ? sm90_fused_gemv_kernel<kFp8, true, 1> : sm90_fused_gemv_kernel<kFp8, false, 1>;
  return op.input.norm ? sm90_fused_gemv_kernel<kFp8, true, kMaxGemvTokens>
                       : sm90_fused_gemv_kernel<kFp8, false, kMaxGemvTokens>;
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
  const Requirements needs{.tokens = extent(op.input.rows, 0),
                           .steps = std::max(main.steps, side.steps),
                           .tiles = block_tiles,
                           .block_bytes = 2 * blocks > queue.sm_count ? kLargeBlockBytes : kSmallBlockBytes};
  launch_blocks(queue, op.weight.scales ? kernel_for<true>(op) : kernel_for<false>(op),
                blocks + ceil_div(side_tiles, side_block_tiles), needs,
                {.main = {main, epilogue::Output::of(op.out), 0, block_tiles},
                 .side = {side, epilogue::Output::of({op.side_out}), blocks, side_block_tiles},
                 .input = InputRows::of(op.input),
                 .fits_ring = block_tiles * ceil_div(main.steps, kWarps) <= kMaxRounds,
                 .abort_flag = queue.abort_flag});
}

}  // namespace shunter::cuda
