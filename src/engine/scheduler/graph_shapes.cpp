#include "engine/scheduler/graph_shapes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>

namespace shunter {
namespace {

/// One prompt can end and the next begin in a step. Each further span would cost every replay some attention.
constexpr int kGraphPrefillRows = 2;

/// Mixed steps have graphs for 16, 32, 64... decoding sequences, and with chunks for up to 128.
constexpr int kLeastMixedRows = 16;
constexpr int kMostRowsBesideChunk = 128;

/// A graph's bound on the step's tokens chooses the experts' GEMMs. If it is more than this many times too
/// high, those lose more than a chunk's replay saves. A rank that only decodes replays regardless, since its
/// kernels are too short to hide their launches.
constexpr int kMostOverestimate = 4;

/// 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40, 48, 56, 64, 80... Padding takes less than a third of a graph's rows,
/// and above 32 less than a fifth.
int next_decode_rows(int rows) {
  const auto power = static_cast<int>(std::bit_floor<unsigned>(rows));
  return rows + std::max(1, power / (rows < 32 ? 2 : 4));
}

int mixed_rows(int rows) {
  return static_cast<int>(std::bit_ceil<unsigned>(std::max(rows, kLeastMixedRows)));
}

/// The decode spans of the graph that takes `rows` and chunks, or `rows` if there is none.
int rows_beside_chunk(int rows, const Capacity& capacity) {
  return std::max(rows,
                  std::min({mixed_rows(rows), kMostRowsBesideChunk, capacity.sequences - kGraphPrefillRows}));
}

class ShapeList {
 public:
  ShapeList(const Capacity& capacity, int dp_size, int width)
      : capacity_(capacity),
        dp_size_(dp_size),
        width_(width),
        decode_tokens_(capacity.sequences * capacity.decode_width()) {}

  std::vector<GraphShape> take() { return std::move(shapes_); }

  void add_decode_steps() {
    for (int rows = 0; rows < capacity_.sequences;) {
      rows = std::min(next_decode_rows(rows), capacity_.sequences);
      shapes_.push_back({.decode_rows = rows,
                         .tokens = rows * width_,
                         .dp_metadata = decode_dp_metadata(std::vector(dp_size_, rows), width_, capacity_),
                         .decode_width = width_});
    }
  }

  /// These are for a DP rank that only decodes in a mixed step. Each size has a bound for a light step and
  /// one for the heaviest, in each of the all-to-all's modes.
  void add_decoding_in_mixed_steps() {
    for (int rows = 0; rows < capacity_.sequences;) {
      rows = std::min(mixed_rows(rows + 1), capacity_.sequences);
      const int tokens = rows * width_;
      for (const int mean : {decode_tokens_ / kMostOverestimate, decode_tokens_}) {
        // The graph of a decode step serves too, unless it has micro-batches.
        const bool has_micro_batches =
            decode_dp_metadata(std::array{rows}, width_, capacity_).micro_batch_tokens > 0;
        if (mean > tokens || (mean == tokens && has_micro_batches))
          add(rows, 0, tokens, dp_size_ * mean, /*prefill_mode=*/false);
      }
      if (capacity_.step_tokens <= decode_tokens_) continue;
      if (capacity_.step_tokens > kMostGraphTokens)
        add(rows, 0, tokens, dp_size_ * kMostGraphTokens, /*prefill_mode=*/true);
      add(rows, 0, tokens, dp_size_ * capacity_.step_tokens, /*prefill_mode=*/true);
    }
  }

  void add_chunks() {
    const int most = std::min(kMostRowsBesideChunk, capacity_.sequences - kGraphPrefillRows);
    for (int rows = rows_beside_chunk(0, capacity_); rows <= most;
         rows = rows_beside_chunk(rows + 1, capacity_))
      add_chunks_beside(rows);
  }

 private:
  void add_chunks_beside(int rows) {
    const int beside = rows * width_ + kGraphPrefillRows - 1;
    for (const int size : {kMostGraphTokens / 4, kMostGraphTokens / 2, kMostGraphTokens}) {
      const int tokens = std::min(size, capacity_.step_tokens);
      if (tokens <= beside) continue;
      const bool prefill_mode = tokens > decode_tokens_;
      const int64_t bound = dp_size_ * tokens;
      add(rows, kGraphPrefillRows, tokens, bound, prefill_mode);
      // Of many DP ranks, often only a few have a chunk.
      if (dp_size_ > kMostOverestimate)
        add(rows, kGraphPrefillRows, tokens, bound / kMostOverestimate, prefill_mode);
      if (tokens == capacity_.step_tokens || tokens - beside >= capacity_.graph_chunk_tokens) return;
    }
  }

  void add(int decode_rows, int prefill_rows, int tokens, int64_t bound, bool prefill_mode) {
    shapes_.push_back({.decode_rows = decode_rows,
                       .prefill_rows = prefill_rows,
                       .tokens = tokens,
                       .dp_metadata = {.tokens = bound,
                                       .prefill_mode = prefill_mode,
                                       .spans = std::min(bound, dp_size_ * capacity_.sequences)},
                       .decode_width = width_});
  }

  const Capacity& capacity_;
  int64_t dp_size_;
  int width_;
  int decode_tokens_;  // The most that a DP rank can send outside prefill mode.
  std::vector<GraphShape> shapes_;
};

std::vector<GraphShape> shapes_of_width(const Capacity& capacity, int dp_size, int width) {
  ShapeList list(capacity, dp_size, width);
  list.add_decode_steps();
  // With one DP rank, a chunk reads so many experts that its launches are hidden, and padding would only
  // cost.
  if (dp_size == 1 || capacity.graph_chunk_tokens == 0) return list.take();
  list.add_decoding_in_mixed_steps();
  list.add_chunks();
  return list.take();
}

bool suits_mixed_step(const GraphShape& shape, const SchedulerOutput& scheduled) {
  if (shape.decode_width != scheduled.decode_width) return false;
  const DpMetadata& bound = shape.dp_metadata;
  const DpMetadata& step = scheduled.dp_metadata;
  if (bound.prefill_mode != step.prefill_mode || bound.micro_batch_tokens > 0) return false;
  if (bound.tokens < step.tokens || bound.spans < step.spans) return false;
  if (shape.prefill_rows > 0 && bound.tokens > kMostOverestimate * step.tokens) return false;
  const int spare_decode_rows = shape.decode_rows - scheduled.decode_count;
  const int spare_prefill_rows =
      shape.prefill_rows - (static_cast<int>(scheduled.rows.size()) - scheduled.decode_count);
  return spare_decode_rows >= 0 && spare_prefill_rows >= 0 &&
         scheduled.token_count + spare_decode_rows * shape.decode_width + spare_prefill_rows <= shape.tokens;
}

}  // namespace

std::vector<GraphShape> graph_shapes(const Capacity& capacity, int dp_size) {
  std::vector<GraphShape> shapes = shapes_of_width(capacity, dp_size, capacity.decode_width());
  if (capacity.adapts_width)
    std::ranges::copy(shapes_of_width(capacity, dp_size, 1), std::back_inserter(shapes));
  return shapes;
}

std::optional<size_t> choose_graph(std::span<const GraphShape> shapes, const SchedulerOutput& scheduled,
                                   const Capacity& capacity) {
  // In a decode step every DP rank replays the graph of the busiest, so all have the same micro-batches.
  if (scheduled.most_decode_rows > 0) {
    const auto found = std::ranges::find_if(shapes, [&](const GraphShape& shape) {
      return shape.decode_width == scheduled.decode_width && shape.decode_rows >= scheduled.most_decode_rows;
    });
    return found == shapes.end() ? std::nullopt : std::optional<size_t>(found - shapes.begin());
  }
  const auto is_long = [&](const ScheduledRow& row) { return row.token_count > capacity.graph_chunk_tokens; };
  if (!scheduled.logit_runs.empty() || !scheduled.score_runs.empty() ||
      std::ranges::any_of(scheduled.rows, is_long))
    return std::nullopt;

  const auto cost = [](const GraphShape& shape) {
    return std::tuple(shape.tokens, shape.dp_metadata.tokens, shape.decode_rows);
  };
  std::optional<size_t> best;
  for (size_t index = 0; index < shapes.size(); ++index) {
    if (!suits_mixed_step(shapes[index], scheduled)) continue;
    if (!best || cost(shapes[index]) < cost(shapes[*best])) best = index;
  }
  return best;
}

int tokens_beside_chunk(int decode_rows, const Capacity& capacity) {
  return rows_beside_chunk(decode_rows, capacity) * capacity.decode_width() + kGraphPrefillRows - 1;
}

}  // namespace shunter
