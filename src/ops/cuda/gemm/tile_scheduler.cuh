#pragma once

#include <algorithm>

#include "ops/cuda/gemm/kernels.h"
#include "ops/cuda/ptx/tma_descriptor.h"

namespace shunter::cuda {

/// The arguments of a persistent GEMM whose weights arrive by TMA.
struct TmaGemmArgs {
  CUtensorMap weights[2];  // The second is `up` if the op is gated, and otherwise the same as the first.
  GemmArgs gemm;
  volatile int* abort_flag;

  static TmaGemmArgs of(const Queue& queue, const GemmArgs& g) {
    const auto map_of = [&](const void* matrix) {
      return tma_descriptor({matrix, g.row_bytes(), g.row_bytes(), g.n, g.expert_count}, kScaleBlock);
    };
    const CUtensorMap weight = map_of(g.weight);
    return {{weight, g.gated() ? map_of(g.up) : weight}, g, queue.abort_flag};
  }
};

/// One block an SM, or fewer if no grouping of the rows could give each a tile.
inline dim3 persistent_blocks(const Queue& queue, const GemmArgs& g, int tile_rows, int splits = 1) {
  const int row_tiles = ceil_div(g.rows, tile_rows) + g.group_count - 1;
  return dim3(std::min(row_tiles * ceil_div(g.n, kScaleBlock) * splits, queue.sm_count));
}

struct Tile {
  int expert;
  int first_row;
  int row_count;
  int column;
};

/// Reads past L1, which before `pdl_wait` may still hold an earlier layer's groups.
__device__ inline ExpertGroup load_group(const GemmArgs& g, int index) {
  if (g.groups == nullptr) return g.group(index);
  const ExpertGroup& group = g.groups[index];
  return {__ldcg(&group.expert), __ldcg(&group.first_row), __ldcg(&group.row_count)};
}

/// Gives a persistent block its tiles. Neighbouring blocks take the same weights, so HBM delivers them once.
template <int kTileRows>
class TileScheduler {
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
  int index_ = blockIdx.x;  // The next tile's index within the group.
};

}  // namespace shunter::cuda
