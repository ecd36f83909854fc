#pragma once

#include "ops/cuda/attention/split_kv.cuh"
#include "ops/mla.h"

// MLA's tile scheduler. A task is 64 rows of (token, head) of one span.
namespace shunter::cuda::mla_tasks {

inline constexpr int kTaskRows = 64;

/// Tells the combine kernel which partials make up a task.
struct Split {
  Bf16* out;  // The task's first row.
  int rows;
  int first_team;
  int count;  // The number of partials, or 0 if this one is unused.
};

/// A block's split-KV partial: sums not yet divided by their total. In each 16 channels, vector t has those
/// that a lane's accumulators hold: 2t, 2t + 1, 2t + 8 and 2t + 9.
struct Partial {
  float4 sums[kTaskRows][kMlaLatentDim / 4];
  float2 peak_and_total[kTaskRows];
  alignas(128) Split split;
};

struct Task {
  Span span;      // Its `first_token` is a row of the activations.
  int first_row;  // It counts from the span's first row.
  int first_page;
  int end_page;
  Partial* partial;  // Null if the task has all the pages that its rows see.
};

/// MLA reads its pages as GQA with one KV head does. The rope keys take the place of the values.
inline Gqa as_gqa(const Mla& op) {
  return {op.batch, op.queries, {op.cache.latents, op.cache.rope_keys}, op.scale, op.out};
}

/// How one launch shares its tasks. A team of neighbouring blocks takes a tile, which is that many tasks of
/// one span, through the same pages at the same time, so that HBM delivers each page once for all of them.
struct Schedule {
  int team_blocks;
  int teams;
  int teams_of_tile;  // Rounded down, so it may be 0.
  int tiles;          // With prefill spans this is an upper bound, and some tiles are empty.
  int tiles_of_span;  // 0 for prefill spans, which differ.
  Partial* partials;  // [blocks][2]: for the tiles that the start and the end of a team's share split.

  [[nodiscard]] dim3 blocks(int y = 1) const { return dim3(team_blocks, y, teams); }
};

/// Calls `run(attention, schedule)` for the decode spans and then for the prefill spans, if there are any.
void for_each_schedule(const Mla& op, int sm_count, void* scratch, auto run) {
  constexpr int kMaxTeamBlocks = 4;
  const Attention decode = Attention::of(as_gqa(op), kTaskRows);
  const auto schedule = [&](int team_blocks, int tiles, int tiles_of_span) {
    const int teams = sm_count / team_blocks;
    return Schedule{team_blocks, teams, teams / tiles, tiles, tiles_of_span, static_cast<Partial*>(scratch)};
  };
  if (decode.span_count > 0) {
    int team = std::min(kMaxTeamBlocks, sm_count);
    while (decode.span_tasks % team != 0) --team;
    const int tiles = decode.span_tasks / team;
    run(decode, schedule(team, decode.span_count * tiles, tiles));
  }
  if (const Attention prefill = decode.prefill_spans(op.batch); prefill.span_count > 0) {
    const int rows = (op.batch.token_count - decode.span_count * op.batch.decode_width) * prefill.heads;
    // Some of a team idle in a span's last tile, so a span should have several.
    const int mean_tasks = rows / kTaskRows / prefill.span_count;
    const int team = std::min(mean_tasks >= 32 ? kMaxTeamBlocks : mean_tasks >= 4 ? 2 : 1, sm_count);
    int64_t cost = 0;  // It bounds the sum that the scheduler keeps in 32 bits.
    for (const Span& span : op.batch.host_spans)
      cost += int64_t{ceil_div(span.token_count * prefill.heads, team * kTaskRows)} *
              (span.length / kPageTokens + 3);
    require(cost < INT_MAX - sm_count,
            "a step's prompts are too long for MLA's absorbed form: lower max_num_batched_tokens");
    run(prefill, schedule(team, ceil_div(rows, team * kTaskRows) + prefill.span_count - 1, 0));
  }
}

/// Launches the kernel that reduces the partials which either MLA kernel has left.
void combine(const Queue& queue, const Schedule& schedule);

/// Lays the tiles' pages end to end, and gives each team an equal share of them. The device does this, so a
/// CUDA graph stays balanced at any mix of lengths.
class SplitKvScheduler {
 public:
  /// Finds the block's share, and then does the PDL wait. Whole warps call it, the block's first among them.
  __device__ void start(const Attention& a, const Schedule& schedule) {
    int total = 0;
    int longest = 1;
    for (int tile = threadIdx.x % kWarp; tile < schedule.tiles; tile += kWarp) {
      const int pages = tile_at(a, schedule, tile).end_page;
      total += cost_of(pages);
      longest = max(longest, pages);
    }
    share_ = ceil_div(__reduce_add_sync(kAllLanes, total), schedule.teams);
    longest = __reduce_max_sync(kAllLanes, longest);
    if (longest <= (share_ + kSplitCost) * schedule.teams_of_tile) {
      // Each tile gets teams of its own, so no block has two tasks or leaves two partials.
      share_ = ceil_div(longest, schedule.teams_of_tile);
      tile_ = team() / schedule.teams_of_tile;
      end_tile_ = min(tile_ + 1, schedule.tiles);
      tile_begin_ = tile_ * schedule.teams_of_tile * share_ - kTaskCost;
    } else {
      find_first_tile(a, schedule);
    }
    pdl_wait();
    if (threadIdx.x == 0) partial(schedule, false).split.count = partial(schedule, true).split.count = 0;
  }

  __device__ bool next(const Attention& a, const Schedule& schedule, Task& task) {
    const int end = (team() + 1) * share_;
    while (tile_ < end_tile_ && tile_begin_ < end) {
      task = tile_at(a, schedule, tile_++);
      const int pages = task.end_page;
      const int begin = tile_begin_ + kTaskCost;
      tile_begin_ += cost_of(pages);
      task.first_page = max(end - share_ - begin, 0);
      task.end_page = min(end - begin, pages);
      task.first_row += blockIdx.x * kTaskRows;
      const int rows = task.span.token_count * a.heads - task.first_row;
      if (task.first_page >= task.end_page || rows <= 0) continue;
      if (task.end_page - task.first_page == pages) return true;

      task.partial = &partial(schedule, task.first_page == 0);
      const int first_team = begin / share_;
      task.partial->split = {
          .out = a.out + (int64_t{task.span.first_token} * a.heads + task.first_row) * kMlaLatentDim,
          .rows = min(rows, kTaskRows),
          .first_team = first_team,
          .count = (begin + pages - 1) / share_ - first_team + 1};
      return true;
    }
    return false;
  }

 private:
  // These are times, in pages: that of a task's queries and output, and that of leaving a second partial.
  static constexpr int kTaskCost = 2;
  static constexpr int kSplitCost = 2;

  __device__ static int cost_of(int pages) { return pages == 0 ? 0 : kTaskCost + pages; }
  __device__ static int team() { return blockIdx.z; }
  __device__ static Partial& partial(const Schedule& schedule, bool starts_here) {
    return schedule.partials[2 * (team() * schedule.team_blocks + blockIdx.x) + starts_here];
  }

  /// A tile's first task, with all the pages that any row of the tile sees.
  __device__ static Task tile_at(const Attention& a, const Schedule& schedule, int tile) {
    const int tile_rows = schedule.team_blocks * kTaskRows;
    int index = 0;
    if (schedule.tiles_of_span == 1) {
      index = tile;
      tile = 0;
    } else if (schedule.tiles_of_span > 0) {
      index = tile / schedule.tiles_of_span;
      tile -= index * schedule.tiles_of_span;
    } else {
      // Each span leaves room for a last tile that is not full, so this needs no sum over those before it.
      const auto first_tile = [&](int span) {
        return (a.spans[span].first_token - a.spans[0].first_token) * a.heads / tile_rows + span;
      };
      for (int end = a.span_count; end - index > 1;) {
        const int middle = (index + end) / 2;
        (first_tile(middle) <= tile ? index : end) = middle;
      }
      tile -= first_tile(index);
    }
    Span span = a.spans[index];
    span.first_token -= a.skipped_tokens;
    const int rows = span.token_count * a.heads - tile * tile_rows;
    const int later_tokens = rows > tile_rows ? (rows - tile_rows) / a.heads : 0;
    return {span, tile * tile_rows, 0, rows > 0 ? pages_of(span.length - later_tokens) : 0, nullptr};
  }

  __device__ void find_first_tile(const Attention& a, const Schedule& schedule) {
    end_tile_ = schedule.tiles;
    for (tile_ = tile_begin_ = 0; tile_ < end_tile_; tile_ += kWarp) {
      const int tile = tile_ + threadIdx.x % kWarp;
      const int cost = tile < schedule.tiles ? cost_of(tile_at(a, schedule, tile).end_page) : 0;
      const int end = tile_begin_ + running_sum(cost);
      if (const unsigned beyond = __ballot_sync(kAllLanes, end > team() * share_); beyond != 0) {
        tile_ += __ffs(beyond) - 1;
        tile_begin_ = __shfl_sync(kAllLanes, end - cost, __ffs(beyond) - 1);
        return;
      }
      tile_begin_ = __shfl_sync(kAllLanes, end, kWarp - 1);
    }
  }

  int share_;  // In pages.
  int tile_;
  int end_tile_;
  int tile_begin_;  // The cost of all tiles before `tile_`.
};

}  // namespace shunter::cuda::mla_tasks
