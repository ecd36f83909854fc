// When Hopper's GEMM for microscaled weights runs, and with which tiles.

#include "device/cuda/built_for.h"
#include "ops/cuda/gemm/selector/table_entries.h"

namespace shunter::cuda {
namespace {

/// The input rows of the microscaled GEMM's best tile, or 0 if the mma GEMM is faster.
int microscaled_tile_rows(const GemmProblem& p) {
  constexpr std::array kTileTimes{1.0, 1.12, 1.45, 2.15};  // Relative, for 16, 32, 64 and 128 rows.
  const int64_t mean = mean_rows(p);
  const int64_t weight_tiles = active_groups(p) * ceil_div(n_of(p), p.gated ? 128 : 256);
  // The mma GEMM dequantises the weights again for each 16 rows, but keeps every SM busy.
  const double mma = (1.02 + 0.035 * std::min<double>(mean, 16)) * ceil_div(mean, 16);
  std::pair best{mma * weight_tiles / p.target.sm_count, 0};
  const int64_t rows = active_groups(p) == 1 ? mean : mean * 5 / 4;  // Groups differ in size.
  for (int size = 1; size < std::ssize(kTileTimes); ++size) {
    const int tile_rows = 16 << size;
    const int64_t row_tiles = ceil_div(rows, tile_rows);
    const bool last_is_half_empty = row_tiles * tile_rows - rows >= tile_rows / 2;
    const double time =
        (row_tiles - 1) * kTileTimes.at(size) + kTileTimes.at(last_is_half_empty ? size - 1 : size);
    const auto waves = static_cast<double>(ceil_div(row_tiles * weight_tiles, p.target.sm_count));
    best = std::min(best, {waves * time / row_tiles, tile_rows});
  }
  return best.second;
}

}  // namespace

const GemmKernel kMicroscaled{
    .name = "sm90_microscaled",
    .prefers = GemmKernel::Input::kPlain,
    .supports =
        [](const GemmProblem& p) {
          return p.target.has_sm90_kernels && is_microscaled(p.weight.format()) && p.plain;
        },
    .is_fastest = [](const GemmProblem& p) { return microscaled_tile_rows(p) > 0; },
    .launch =
        [](const GemmCall& call) {
          const int tile_rows = std::max(microscaled_tile_rows(call.problem), 32);  // It is 0 if forced.
          if constexpr (kBuiltForHopper) microscaled_gemm(call.queue, call.args, tile_rows);
        }};

}  // namespace shunter::cuda
