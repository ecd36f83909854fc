#include <algorithm>
#include <bit>

#include "base/check.h"
#include "device/cuda/built_for.h"
#include "ops/cuda/indexer/plan.h"

namespace shunter::cuda {
namespace {

/// Upper bounds on the tiles of scores that a step needs.
struct ScoreTiles {
  int64_t longest_row = 0;
  int64_t total = 0;
};

ScoreTiles bound_score_tiles(const SelectKeys& op) {
  const Batch& batch = op.batch;
  const auto tiles_of = [&](int64_t positions) {
    return ceil_div(std::min(positions, op.most_positions) / op.cache.ratio(), kIndexerTileKeys);
  };
  if (batch.host_spans.empty()) {
    const int64_t positions = batch.pages.size(0) * kPageTokens;
    const int64_t longest = tiles_of(positions);
    // The decode spans share the page list, and each rounds its length up to a tile.
    const int64_t decode_tiles = std::min(
        batch.decode_count * longest, positions / op.cache.ratio() / kIndexerTileKeys + batch.decode_count);
    const int64_t prefill_tokens = batch.token_count - batch.decode_count * batch.decode_width;
    return {longest, batch.decode_width * decode_tiles + prefill_tokens * longest};
  }
  ScoreTiles tiles;
  for (const Span& span : batch.host_spans) {
    // With drafts, only the device knows a decode span's length, but the host is within a page of it.
    const int64_t row = tiles_of(span.length + kPageTokens);
    tiles = {std::max(tiles.longest_row, row), tiles.total + span.token_count * row};
  }
  return tiles;
}

IndexerPlan plan_rounds(const SelectKeys& op) {
  const IndexerWorkspace& workspace = op.workspace;
  const int64_t capacity = workspace.scores.size(0);
  IndexerPlan plan{.tokens = workspace.plan.data<TokenPlan>(),
                   .rounds = reinterpret_cast<RoundStart*>(plan.tokens + op.batch.token_count),
                   .round_count = 1,
                   .round_tiles = capacity + 1,
                   .scores = workspace.scores.data<uint32_t>(),
                   .maxima = plan.scores + capacity * kIndexerTileKeys,
                   .pages = op.batch.pages.data<int>(),
                   .heads = static_cast<int>(op.weights.size(1)),
                   .ratio_shift = std::countr_zero(static_cast<unsigned>(op.cache.ratio())),
                   .top_k = static_cast<int>(op.rows.size(1))};
  const ScoreTiles tiles = bound_score_tiles(op);
  if (tiles.total <= capacity) return plan;
  // A round's last query tile may start just before its end, and must not reach past the next round's.
  const int64_t overhang = plan.most_tile_tokens() * tiles.longest_row;
  plan.round_tiles = capacity - overhang;
  require(overhang <= plan.round_tiles, "the indexer has room for ", capacity, " tiles of scores, but needs ",
          2 * overhang);
  plan.round_count = static_cast<int>(tiles.total / plan.round_tiles + 1);
  return plan;
}

}  // namespace

void select_keys(const Queue& queue, const SelectKeys& op, bool has_wgmma) {
  const IndexerPlan plan = plan_rounds(op);
  auto* score = score_keys_portable;
  if constexpr (kBuiltForHopper) {
    if (has_wgmma) score = score_keys;
  }
  prepare_indexer(queue, op, plan);
  for (int round = 0; round < plan.round_count; ++round) {
    score(queue, op, plan, round);
    list_best_keys(queue, op, plan, round);
  }
}

}  // namespace shunter::cuda
