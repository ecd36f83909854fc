#pragma once

#include "ops/cuda/gemm/kernels.h"

// How the persistent blocks of a GEMM share its tiles.
namespace shunter::cuda {

struct Tile {
  int expert;
  int first_row;
  int row_count;
  int column;
};

/// Reads past L1, which before `pdl_wait` may still hold an earlier layer's groups.
__device__ inline ExpertGroup fresh_group(const GemmArgs& g, int index) {
  if (g.groups == nullptr) return g.group(index);
  const ExpertGroup& group = g.groups[index];
  return {__ldcg(&group.expert), __ldcg(&group.first_row), __ldcg(&group.row_count)};
}

/// Walks this block's tiles. Neighbouring blocks take the same weights, so memory delivers them once.
template <int kTileRows>
class TileWalk {
 public:
  __device__ bool next(const GemmArgs& g, const ExpertGroup* groups, int tile_columns, Tile& tile) {
    for (; group_ < g.group_count; ++group_) {
      const ExpertGroup group = groups[group_];
      const int row_tiles = ceil_div(group.row_count, kTileRows);
      const int tiles = row_tiles * ceil_div(g.n, tile_columns);
      if (index_ < tiles) {
        const int skipped = index_ % row_tiles * kTileRows;
        tile = {group.expert, group.first_row + skipped, min(kTileRows, group.row_count - skipped),
                index_ / row_tiles * tile_columns};
        index_ += gridDim.x;
        return true;
      }
      index_ -= tiles;
    }
    return false;
  }

 private:
  int group_ = 0;
  int index_ = blockIdx.x;  // Within the group.
};

}  // namespace shunter::cuda
