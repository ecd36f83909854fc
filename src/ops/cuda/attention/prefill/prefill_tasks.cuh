#pragma once

#include "ops/cuda/attention/attention.cuh"
#include "ops/mla.h"

// The tile scheduler of the FlashAttention prefill kernels.
namespace shunter::cuda::flash {

inline constexpr int kQueryTokens = 128;

/// Which keys of the spans a launch covers, counted as by `ContextChunk`. By default it covers them all.
struct KeyRange {
  int first_key = 0;
  int rows = INT_MAX;
};

/// One head of one tile of queries. Positions count from the first key that the launch covers.
struct Task {
  int head;
  int first_token;
  int token_count;
  int first_position;
  int key_count;
  int first_page;  // The span's place in `Batch::pages`.
  int first_row;   // The span's place in the chunk.
  bool has_earlier_keys;

  __device__ bool has_later_keys() const { return first_position + token_count > key_count; }
  __device__ int key_tiles(int tile_tokens) const { return max(1, ceil_div(key_count, tile_tokens)); }
};

/// Deals tasks to the blocks in zigzag order, which balances the causal triangle if neighbouring tasks are of
/// similar lengths. A span's heads go in groups, so that the blocks read the same keys at about the same time
/// and HBM delivers them once. The groups go through the tiles in alternate directions, and the last ends
/// with the shortest.
class TaskScheduler {
 public:
  __device__ bool next(const Attention& a, const KeyRange& range, Task& task) {
    const int index = round_ * gridDim.x + (round_ % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    ++round_;
    for (; span_ < a.span_count; ++span_) {
      const Span span = a.spans[span_];
      const int first_key = span_ == 0 ? range.first_key : 0;
      const int first_position = span.length - span.token_count - first_key;
      // Tiles that end before the first key have had all their keys in earlier launches.
      const int first_tile = first_key > 0 ? max(0, -first_position) / kQueryTokens : 0;
      const int tiles = ceil_div(span.token_count, kQueryTokens) - first_tile;
      if (index - tasks_before_ < tiles * a.heads) {
        const auto [head, tile] = head_and_tile(a, index - tasks_before_, tiles);
        const int skipped = (first_tile + tile) * kQueryTokens;
        const int token_count = min(kQueryTokens, span.token_count - skipped);
        task = {.head = head,
                .first_token = span.first_token - a.skipped_tokens + skipped,
                .token_count = token_count,
                .first_position = first_position + skipped,
                .key_count = min(first_position + skipped + token_count, range.rows - rows_before_),
                .first_page = span.first_page,
                .first_row = rows_before_,
                .has_earlier_keys = first_key > 0};
        return true;
      }
      tasks_before_ += tiles * a.heads;
      if (range.rows != INT_MAX) rows_before_ += round_up(span.length, kContextAlignment) - first_key;
    }
    return false;
  }

 private:
  __device__ static int2 head_and_tile(const Attention& a, int index, int tiles) {
    // With fewer rounds to a group, the blocks' loads would differ by more than a few percent.
    constexpr int kGroupRounds = 4;
    const int wanted = ceil_div(kGroupRounds * static_cast<int>(gridDim.x), tiles);
    const int group_heads = round_up(wanted, a.heads / a.kv_heads);
    // The first group has the heads that are left over.
    const int groups_after = (tiles * a.heads - 1 - index) / (tiles * group_heads);
    const int end_head = a.heads - groups_after * group_heads;
    const int first_head = max(0, end_head - group_heads);
    const int within = index - first_head * tiles;
    const int tile = within / (end_head - first_head);
    return {first_head + within % (end_head - first_head), groups_after % 2 == 0 ? tiles - 1 - tile : tile};
  }

  int round_ = 0;
  int span_ = 0;
  int tasks_before_ = 0;
  int rows_before_ = 0;
};

}  // namespace shunter::cuda::flash
