#pragma once

#include "device/cuda/numbers.cuh"
#include "ops/cuda/gemm/tile_scheduler.cuh"
#include "ops/cuda/ptx/pipeline_state.cuh"

// The loops over tiles and stages of the microscaled GEMMs. Dequantising leaves them few instructions to
// spare.
namespace shunter::cuda {

/// Gives tiles in `TileScheduler`'s order. A whole warp searches 32 groups at a time, since with few rows a
/// block skips tens of groups between two of its tiles.
template <int kTokens>
class WarpTileScheduler {
 public:
  /// The tile has no rows if none is left.
  __device__ Tile next(const GemmArgs& g, const ExpertGroup* groups, int tile_columns) {
    const uint32_t across = ceil_div(g.n, tile_columns);
    for (; first_group_ < g.group_count; first_group_ += kWarp) {
      const int own = first_group_ + threadIdx.x % kWarp;
      const uint32_t tiles = own < g.group_count ? ceil_div(groups[own].row_count, kTokens) * across : 0;
      const uint32_t end = running_sum(tiles);
      const int owner = __ffs(__ballot_sync(kAllLanes, index_ < end)) - 1;
      if (owner < 0) {
        index_ -= __shfl_sync(kAllLanes, end, kWarp - 1);
        continue;
      }
      const uint32_t within = index_ - __shfl_sync(kAllLanes, end - tiles, owner);
      const ExpertGroup group = groups[first_group_ + owner];
      const uint32_t row_tiles = ceil_div(group.row_count, kTokens);
      index_ += gridDim.x;
      if (row_tiles == 1)
        return {group.expert, group.first_row, group.row_count, static_cast<int>(within) * tile_columns};
      const int skipped = within % row_tiles * kTokens;
      return {group.expert, group.first_row + skipped, min(kTokens, group.row_count - skipped),
              static_cast<int>(within / row_tiles * tile_columns)};
    }
    return {};
  }

 private:
  int first_group_ = 0;
  uint32_t index_ = blockIdx.x;  // The next tile's index, counted from the first tile of `first_group_`.
};

}  // namespace shunter::cuda
