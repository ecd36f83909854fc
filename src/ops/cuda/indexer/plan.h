#pragma once

#include "ops/cuda/indexer/indexer.h"

// How the indexer's kernels share out a step. The lengths are known only on the device, so the plan is too.
//
// Consecutive tokens of a span form a query tile, which is multiplied by tiles of keys. The scores' workspace
// has a fixed size, so query tiles go through it in rounds: one launch scores a round, and the next chooses
// from its scores. The host launches as many rounds as the longest possible contexts need.
namespace shunter::cuda {

/// A warpgroup multiplies by this many (token, head) pairs, and a query tile has as many for each warpgroup.
inline constexpr int kScoreColumns = 128;
inline constexpr int kScoreWarpgroups = 3;

struct alignas(16) TokenPlan {
  int64_t work_end;  // The work of all query tiles up to this token's, and with it.
  int first_tile;    // Where its scores start in the workspace.
  int key_tiles;     // Those of its query tile's last token, or 0 if even that has no keys to drop.
  int position;      // Negative for padding.
  int first_page;
  int tile_tokens;  // The tokens of its query tile.
};

/// A round ends where the next one starts.
struct alignas(16) RoundStart {
  int64_t work;
  int token;
};

static_assert(kWords<TokenPlan> + kWords<RoundStart> <= kIndexerPlanWords);

struct IndexerPlan {
  TokenPlan* tokens;
  RoundStart* rounds;  // One more than `round_count`.
  int round_count;
  int64_t round_tiles;  // A round has the query tiles whose scores start within this many tiles.
  uint32_t* scores;     // As from `rank_of`, and 0 for keys that the token cannot see.
  uint32_t* maxima;     // The highest of each kIndexerGroupKeys scores.
  const int* pages;
  int heads;
  int ratio_shift;  // log2 of the tokens that a key stands for
  int top_k;

  [[nodiscard]] SHUNTER_HOST_DEVICE int most_tile_tokens() const {
    return kScoreWarpgroups * kScoreColumns / heads;
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int visible_keys(int position) const {
    return position < 0 ? 0 : (position + 1) >> ratio_shift;
  }
  /// If one warpgroup can take all of a query tile, the warpgroups take turns at the key tiles. Memory then
  /// sets the pace, at about twice that of the tensor cores with a full query tile.
  [[nodiscard]] SHUNTER_HOST_DEVICE int work_of_key_tile(int tile_tokens) const {
    return tile_tokens * heads <= kScoreColumns ? 1 : 2;
  }
};

/// Caches the keys, quantises the queries and writes the plan.
void prepare_indexer(const Queue& queue, const SelectKeys& op, const IndexerPlan& plan);
/// Needs Hopper.
void score_keys(const Queue& queue, const SelectKeys& op, const IndexerPlan& plan, int round);
void score_keys_portable(const Queue& queue, const SelectKeys& op, const IndexerPlan& plan, int round);
void list_best_keys(const Queue& queue, const SelectKeys& op, const IndexerPlan& plan, int round);

}  // namespace shunter::cuda
