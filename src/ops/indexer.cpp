#include "ops/indexer.h"

#include <algorithm>

#include "ops/step.h"

namespace shunter {
namespace {

/// A round that fills this many tiles takes most of a millisecond, so its launches do not count.
constexpr int64_t kMostScoreTiles = (int64_t{256} << 20) / (kIndexerTileWords * sizeof(int32_t));

}  // namespace

void select_keys(const Step& step, SelectKeys op) {
  Arena& scratch = *step.scratch;
  const int64_t mark = scratch.used();
  const int64_t tokens = step.tokens();
  const int64_t heads = op.weights.size(1);
  const int64_t row_tiles = ceil_div(op.most_positions / op.cache.ratio(), kIndexerTileKeys);
  const int64_t tiles =
      std::min(tokens * row_tiles, std::max(kMostScoreTiles, kLeastScoredTokens * row_tiles));
  op.workspace = {.queries = scratch.take(DType::kFP8, {tokens * heads, op.keys.size(1)}),
                  .weights = scratch.take(DType::kF32, {tokens, heads}),
                  .plan = scratch.take(DType::kI32, {tokens + 2, kIndexerPlanWords}),
                  .scores = scratch.take(DType::kI32, {tiles, kIndexerTileWords})};
  op.batch = step.batch;
  op.positions = step.positions;
  op.cache_rows = step.cache_rows;
  op.rows = step.chosen_rows;
  op.counts = step.chosen_counts;
  step.ops.select_keys(op);
  scratch.rewind(mark);
}

void take_lists(Step& step, int64_t top_k) {
  step.chosen_rows = step.scratch->take(DType::kI32, {step.tokens(), top_k});
  step.chosen_counts = step.scratch->take(DType::kI32, {step.tokens()});
}

void reuse_lists(Step& step, const Tensor& tokens) {
  const GatherLists op{
      .rows = step.chosen_rows,
      .counts = step.chosen_counts,
      .tokens = tokens,
      .out_rows = step.scratch->take(DType::kI32, {tokens.size(0), step.chosen_rows.size(1)}),
      .out_counts = step.scratch->take(DType::kI32, {tokens.size(0)})};
  step.ops.gather_lists(op);
  step.chosen_rows = op.out_rows;
  step.chosen_counts = op.out_counts;
  step.reuses_choice = true;
}

}  // namespace shunter
