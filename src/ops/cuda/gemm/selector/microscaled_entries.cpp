// When Hopper's GEMMs for microscaled weights run, and with which tiles.

#include <limits>

#include "device/cuda/built_for.h"
#include "ops/cuda/gemm/selector/table_entries.h"

namespace shunter::cuda {
namespace {

/// A kernel's best tile. The unit of time is what an SM takes for 16 input rows by 256 weight rows in the
/// large GEMM, which is about 1.7 us for each 256 values of K.
struct Estimate {
  double time = std::numeric_limits<double>::infinity();
  int tile_rows = 0;

  bool operator<(const Estimate& other) const {
    return std::pair(time, tile_rows) < std::pair(other.time, other.tile_rows);
  }
};

bool takes_microscaled(const GemmProblem& p) {
  return p.target.has_sm90_kernels && is_microscaled(p.weight.format()) && p.plain;
}

int64_t weight_tiles(const GemmProblem& p, int tile_weight_rows) {
  return active_groups(p) * ceil_div(n_of(p), p.gated ? tile_weight_rows / 2 : tile_weight_rows);
}

double waves(const GemmProblem& p, int64_t tiles) {
  return static_cast<double>(ceil_div(tiles, p.target.sm_count));
}

/// Groups differ in size, and the larger ones decide how many tiles there are.
int64_t usual_rows(const GemmProblem& p) { return active_groups(p) == 1 ? p.rows : mean_rows(p) * 5 / 4; }

/// The mma GEMM dequantises the weights again for each 16 rows, but keeps every SM busy.
double mma_time(const GemmProblem& p) {
  const int64_t mean = mean_rows(p);
  return (1.02 + 0.035 * std::min<double>(mean, 16)) * ceil_div(mean, 16) * weight_tiles(p, 256) /
         p.target.sm_count;
}

Estimate large_gemm(const GemmProblem& p) {
  constexpr std::array kTileTimes{1.0, 1.12, 1.45, 2.15};  // For 16, 32, 64 and 128 rows.
  const int64_t rows = usual_rows(p);
  Estimate best;
  for (int size = 1; size < std::ssize(kTileTimes); ++size) {
    const int tile_rows = 16 << size;
    const int64_t row_tiles = ceil_div(rows, tile_rows);
    const bool last_is_half_empty = row_tiles * tile_rows - rows >= tile_rows / 2;
    const double time =
        (row_tiles - 1) * kTileTimes.at(size) + kTileTimes.at(last_is_half_empty ? size - 1 : size);
    best = std::min(best, {waves(p, row_tiles * weight_tiles(p, 256)) * time / row_tiles, tile_rows});
  }
  return best;
}

double decode_gemm_time(const GemmProblem& p) {
  // Among groups of about a tile's rows, some need a second tile.
  const int64_t mean = mean_rows(p);
  const int64_t tiles = weight_tiles(p, 128);
  const int64_t all_tiles =
      active_groups(p) == 1
          ? tiles * ceil_div(mean, kMicroscaledDecodeRows)
          : std::max(tiles, tiles * (mean + kMicroscaledDecodeRows / 2) / kMicroscaledDecodeRows);
  // A block that has its SM to itself leaves some of it idle.
  return std::max(0.5, 0.36 * waves(p, all_tiles));
}

bool is_dense(const GemmProblem& p) { return !is_of_experts(p) && !p.has_grouping; }

Estimate dense_gemm(const GemmProblem& p) {
  constexpr std::array kTileTimes{0.21, 0.23, 0.3};  // For 16, 32 and 64 rows.
  // Its blocks are not persistent, so each fills its pipeline and stores its results while the SM is idle.
  const double set_up = 0.8 * 256 / static_cast<double>(p.weight.columns());
  Estimate best;
  for (int size = 0; size < std::ssize(kTileTimes); ++size) {
    const int tile_rows = 16 << size;
    const int64_t tiles = ceil_div(p.rows, tile_rows) * weight_tiles(p, 64);
    best = std::min(best, {waves(p, tiles) * (kTileTimes.at(size) + set_up), tile_rows});
  }
  return best;
}

}  // namespace

const GemmKernel kMicroscaledDense{
    .name = "sm90_microscaled_dense",
    .prefers = GemmKernel::Input::kPlain,
    .supports = [](const GemmProblem& p) { return takes_microscaled(p) && is_dense(p); },
    .is_fastest =
        [](const GemmProblem& p) {
          return dense_gemm(p).time < std::min({decode_gemm_time(p), large_gemm(p).time, mma_time(p)});
        },
    .launch =
        [](const GemmCall& call) {
          const int tile_rows = dense_gemm(call.problem).tile_rows;
          if constexpr (kBuiltForHopper) microscaled_dense_gemm(call.queue, call.args, tile_rows);
        }};

const GemmKernel kMicroscaledDecode{
    .name = "sm90_microscaled_decode",
    .prefers = GemmKernel::Input::kPlain,
    .supports = takes_microscaled,
    .is_fastest =
        [](const GemmProblem& p) { return decode_gemm_time(p) < std::min(large_gemm(p).time, mma_time(p)); },
    .launch =
        [](const GemmCall& call) {
          if constexpr (kBuiltForHopper) microscaled_decode_gemm(call.queue, call.args);
        }};

const GemmKernel kMicroscaled{
    .name = "sm90_microscaled",
    .prefers = GemmKernel::Input::kPlain,
    .supports = takes_microscaled,
    .is_fastest = [](const GemmProblem& p) { return large_gemm(p).time < mma_time(p); },
    .launch =
        [](const GemmCall& call) {
          const int tile_rows = large_gemm(call.problem).tile_rows;
          if constexpr (kBuiltForHopper) microscaled_gemm(call.queue, call.args, tile_rows);
        }};

}  // namespace shunter::cuda
