#pragma once

#include <utility>

#include "ops/cuda/gemm/sm90/sm90_gemm.h"
#include "ops/cuda/gemm/tile_scheduler.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

// The dynamic tile scheduler of sm90_gemm.cu. Tiles differ in height, so blocks claim them from a counter.
// That balances the load, and tiles with the same weights start together, so HBM delivers those once.
namespace shunter::cuda {

inline constexpr int kMaxTileRows = kMaxSlabs * kSlabRows;

/// A tile of 128 output columns, as the scheduler hands it to the block. One without rows marks the end.
struct QueuedTile : Tile {
  bool shares_weights;            // Whether its group has more tiles with these columns.
  int input_rows[kMaxTileRows];   // Past `row_count`, they repeat the last.
  int output_rows[kMaxTileRows];  // Past `row_count`, they are -1.
};

/// Numbers the tiles of all groups. A whole warp uses it, and holds 32 groups at a time.
class TileFinder {
 public:
  /// A band is a run of at most `band_tiles` row tiles, which goes through all columns before the next does.
  __device__ TileFinder(const GemmArgs& g, int slabs, int band_tiles)
      : g_(g), slabs_(slabs), band_tiles_(band_tiles), across_(ceil_div(g.n, kScaleBlock)), ahead_(load(0)) {}

  /// Writes tile `index`, or returns false if there is none. Indices must rise from call to call.
  __device__ bool find(uint32_t index, QueuedTile& tile) {
    while (index >= __shfl_sync(kAllLanes, end_, kWarp - 1)) {
      if (next_group_ >= g_.group_count) {
        if (elect_one()) tile.row_count = 0;
        return false;
      }
      next_group_ += kWarp;
      group_ = std::exchange(ahead_, load(next_group_));
      begin_ = __shfl_sync(kAllLanes, end_, kWarp - 1);
      const uint32_t tiles = row_tiles(group_.row_count) * across_;
      end_ = begin_ + running_sum(tiles);
      begin_ = end_ - tiles;
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, index < end_)) - 1;
    const auto of_lane = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
    describe({of_lane(group_.expert), of_lane(group_.first_row), of_lane(group_.row_count)},
             index - of_lane(begin_), tile);
    return true;
  }

 private:
  __device__ ExpertGroup load(int first) const {
    const int index = first + static_cast<int>(threadIdx.x % kWarp);
    return index < g_.group_count ? load_group(g_, index) : ExpertGroup{};
  }

  // A lone warp divides slowly, except by a constant, and the block's first load waits for it.
  __device__ uint32_t row_tiles(uint32_t rows) const {
    static_assert(kMaxSlabs == 3);
    const uint32_t slabs = ceil_div(rows, kSlabRows);
    return slabs_ == 3 ? ceil_div(slabs, 3) : slabs_ == 2 ? ceil_div(slabs, 2) : slabs;
  }

  // A group's slabs are shared evenly among its row tiles, which then take about equally long.
  __device__ void describe(const ExpertGroup& group, uint32_t index, QueuedTile& tile) const {
    const uint32_t down = row_tiles(group.row_count);
    uint32_t above = 0;  // The row tiles of earlier bands.
    uint32_t height = down;
    if (down > band_tiles_) {
      const uint32_t band = ceil_div(down, ceil_div(down, band_tiles_));
      above = index / (band * across_) * band;
      height = min(band, down - above);
    }
    const uint32_t in_band = index - above * across_;
    const uint32_t row_tile = above + in_band % height;
    const uint32_t slabs = ceil_div(group.row_count, kSlabRows);
    const uint32_t taller = slabs % down;
    const int skipped = (row_tile * (slabs / down) + min(row_tile, taller)) * kSlabRows;
    const int first_row = group.first_row + skipped;
    const int count = min((slabs / down + (row_tile < taller)) * kSlabRows, group.row_count - skipped);

    int inputs[kMaxTileRows / kWarp];
    int outputs[kMaxTileRows / kWarp];
#pragma unroll
    for (int i = 0; i < kMaxTileRows / kWarp; ++i) {
      const int row = first_row + min(i * kWarp + static_cast<int>(threadIdx.x % kWarp), count - 1);
      // These read past L1, as `load_group` does.
      inputs[i] = g_.input_rows != nullptr ? __ldcg(g_.input_rows + row) : row;
      outputs[i] = g_.output_rows != nullptr ? __ldcg(g_.output_rows + row) : row;
    }
#pragma unroll
    for (int i = 0; i < kMaxTileRows / kWarp; ++i) {
      const int row = i * kWarp + threadIdx.x % kWarp;
      tile.input_rows[row] = inputs[i];
      tile.output_rows[row] = row < count ? outputs[i] : -1;
    }
    if (!elect_one()) return;
    static_cast<Tile&>(tile) = {group.expert, first_row, count,
                                static_cast<int>(in_band / height * kScaleBlock)};
    tile.shares_weights = down > 1;
  }

  const GemmArgs& g_;
  uint32_t slabs_;
  uint32_t band_tiles_;
  uint32_t across_;
  ExpertGroup ahead_;  // This lane's one of the next 32 groups.
  ExpertGroup group_{};
  int next_group_ = 0;
  uint32_t begin_ = 0;  // The indices of the tiles of `group_`.
  uint32_t end_ = 0;
};

/// It lies in global memory, and holds zeros between kernels. A block's first tile is its own index.
struct TileCounter {
  unsigned claimed;
  unsigned finished_blocks;

  /// A whole warp calls it.
  __device__ uint32_t claim() {
    return gridDim.x + uniform(threadIdx.x % kWarp == 0 ? atomicAdd(&claimed, 1) : 0);
  }

  /// A whole warp calls it, after the block's last claim.
  __device__ void finish() {
    if (threadIdx.x % kWarp != 0) return;
    __threadfence();
    if (atomicInc(&finished_blocks, gridDim.x - 1) == gridDim.x - 1) atomicExch(&claimed, 0);
  }
};

}  // namespace shunter::cuda
