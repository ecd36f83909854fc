// A dense projection of a few tokens, with the norm before it or the residual sum after it.

#include "ops/cuda/gemm/sm90/sm90_gemv_inputs.cuh"
#include "ops/cuda/gemm/sm90/sm90_gemv_weights.cuh"

namespace shunter::cuda {
namespace {

using namespace few;

/// The main projection or the side one, and the blocks that take it.
struct Part {
  Weights weights;
  epilogue::Output out;
  int first_block;
  int block_tiles;
};

struct Arguments {
  Part main;
  Part side;
  Layout layout;
  Rows input;
  bool fits_ring;
  volatile int* abort_flag;
};

template <bool kFp8, bool kNormed, int kMostTokens>
__device__ void project_part(const Arguments& a, const Part& part) {
  const Layout& layout = a.layout;
  Feeds::init(kFp8);
  NormedInput<kFp8> normed(a.input);
  touch(a);
  __syncthreads();
  const auto piece_at = [&](uint32_t tile, int step) { return Piece{part.weights, 0, tile, step}; };
  const int first = (blockIdx.x - part.first_block) * part.block_tiles;
  const Tiles tiles{first, min(first + part.block_tiles, ceil_div(part.weights.rows, kTileRows)),
                    part.weights.steps};
  WeightStream<kFp8, kMostTokens, decltype(piece_at)> stream(layout, tiles, piece_at, a.abort_flag,
                                                             a.fits_ring);
  pdl_wait();
  const int tokens = kMostTokens == 1 ? 1 : layout.tokens;
  // A normed projection follows the experts, which hold up its weights until after its input has come.
  if constexpr (kNormed) {
    normed.stage(layout, tokens);
    stream.await_full_ring();
  } else {
    stage_as_they_are<kFp8>(layout, a.input.values, tokens, a.input.width, [&] { stream.await_full_ring(); });
  }
  stream.run([&](const Sum& sum) { sum.store(part.out, sum.token, kNormed ? normed.factor(sum.token) : 1); });
}

template <bool kFp8, bool kNormed, int kMostTokens>
__global__ void __launch_bounds__(kThreads, 2) project_kernel(const __grid_constant__ Arguments a) {
  if (blockIdx.x < a.side.first_block) return project_part<kFp8, kNormed, kMostTokens>(a, a.main);
  project_part<false, kNormed, kMostTokens>(a, a.side);
}

template <bool kFp8>
auto kernel_for(const FusedGemv& op) {
  if (op.input.rows.size(0) == 1)
    return op.input.norm ? project_kernel<kFp8, true, 1> : project_kernel<kFp8, false, 1>;
  return op.input.norm ? project_kernel<kFp8, true, kMaxGemvTokens>
                       : project_kernel<kFp8, false, kMaxGemvTokens>;
}

}  // namespace

void fused_gemv(const Queue& queue, const FusedGemv& op) {
  require(!op.out.adds || op.out.rows.size(1) % 2 == 0, "results are added in pairs, but a row has ",
          op.out.rows.size(1));
  const Weights main = Weights::of(op.weight);
  const Weights side = Weights::of(op.side);
  const int tiles = ceil_div(main.rows, kTileRows);
  const int side_tiles = ceil_div(side.rows, kTileRows);
  // The side gets a fortieth of the SMs, and those that would not lower the most tiles that a block takes.
  const int block_tiles =
      ceil_div(tiles, std::max(queue.sm_count - std::min(side_tiles, ceil_div(queue.sm_count, 40)), 1));
  const int blocks = ceil_div(tiles, block_tiles);
  const int side_block_tiles = std::max(ceil_div(side_tiles, std::max(queue.sm_count - blocks, 1)), 1);
  const Needs needs{.tokens = extent(op.input.rows, 0),
                    .steps = std::max(main.steps, side.steps),
                    .tiles = block_tiles,
                    .block_bytes = 2 * blocks > queue.sm_count ? kLargeBlockBytes : kSmallBlockBytes};
  launch_blocks(queue, op.weight.scales ? kernel_for<true>(op) : kernel_for<false>(op),
                blocks + ceil_div(side_tiles, side_block_tiles), needs,
                {.main = {main, epilogue::Output::of(op.out), 0, block_tiles},
                 .side = {side, epilogue::Output::of({op.side_out}), blocks, side_block_tiles},
                 .input = Rows::of(op.input),
                 .fits_ring = block_tiles * ceil_div(main.steps, kWarps) <= kMostRounds,
                 .abort_flag = queue.abort_flag});
}

}  // namespace shunter::cuda
