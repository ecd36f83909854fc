#pragma once

#include "ops/cuda/attention/attention.cuh"
#include "ops/cuda/attention/sparse/sparse_attention.h"

// The arguments and the schedule of the sparse attention kernels. A token's items are numbered through both
// of its lists, of which the first is padded to whole tiles. A block takes some of the token's heads, and a
// team of neighbouring blocks takes all of them through the same tiles at the same time, so that HBM delivers
// each row once.
namespace shunter::cuda::sparse {

inline constexpr int kChannels = kMlaLatentDim;
inline constexpr int kRopeChannels = kMlaRopeDim;
inline constexpr int kHeadsOnSm = 64;  // The most that an SM's blocks take between them.

struct Table {
  const uint8_t* values;
  const int* rows;
  const int* counts;  // Null if there is no such table.
  const int* starts;
  int stride;
  int step;
};

/// Tells the combine kernel that a token has a partial from each of `count` consecutive teams, if that is
/// more than one.
struct alignas(16) Split {
  int token;
  int first_team;
  int count;
};

/// Each team has two partials: for the tokens that the start and the end of its share split.
__device__ inline int partial_of(int team, bool starts_token) { return 2 * team + (starts_token ? 1 : 0); }

struct Schedule {
  int team_blocks;
  int teams;
  int token_teams;  // teams / tokens, but at least 1.
  int least_share;  // In tiles. Fewer are not worth a partial.
  bool may_split;
  Split* splits;  // One for each token or for each team, whichever are fewer.
  // [partials, H, kChannels / 4], not yet divided by their totals. In each 16 channels, vector t has those
  // that a lane's accumulators hold: 2t, 2t + 1, 2t + 8 and 2t + 9.
  float4* partial_sums;
  float2* peaks_and_totals;  // [partials, H]

  [[nodiscard]] dim3 blocks() const { return dim3(team_blocks, teams); }
};

struct Arguments {
  const Bf16* queries;
  int64_t query_stride;
  const Bf16* rope_queries;  // Null, like the keys, if there are no rope channels.
  const Bf16* rope_keys;
  Table tables[2];
  int tokens;
  int heads;
  bool is_fp8;
  bool normalizes;
  float epsilon;
  float log2_scale;
  const float* sinks;
  const float* rotary;
  void* out;
  float* out_scales;  // Null unless `out` is FP8.
  Schedule schedule;
  volatile int* abort_flag;
};

/// What a kernel tells `arguments_of` about its blocks.
struct BlockShape {
  int heads;
  int least_share;
  int blocks_per_sm = 1;
};

Arguments arguments_of(const Queue& queue, const SparseAttention& op, const BlockShape& block, void* scratch);
/// Follows the kernel, and finishes the tokens that it has split.
void combine(const Queue& queue, const Arguments& a);

/// The row of the token's item i is items[i * step].
struct alignas(16) List {
  const int* items;
  int step;
  int end;
};

/// A token's items from `first` on. A token with no rows still has a task of one tile.
struct alignas(16) Task {
  int token;  // -1 after the block's last task.
  int first;
  int partial;  // -1 if the task has all of the token's rows.
  List lists[2];

  [[nodiscard]] __device__ int end() const { return lists[1].end; }
  /// The table of the tile that begins at `item`.
  [[nodiscard]] __device__ int table_at(int item) const { return item >= lists[0].end ? 1 : 0; }
};

/// Shares the tokens among the teams in one of two ways. Usually each token gets the same number of teams, or
/// teams take whole tokens in turn. If the counts make that much slower, all tokens' tiles are numbered in
/// order and each team takes an equal range. The device decides, so a CUDA graph stays balanced.
template <int kTileRows>
class Scheduler {
 public:
  /// A whole warp calls it, after `pdl_wait`.
  __device__ void start(const Arguments& a) {
    const Schedule& schedule = a.schedule;
    token_ = team() / schedule.token_teams;
    share_ = 0;
    if (!schedule.may_split) return;
    if (a.tokens > schedule.teams && blockIdx.x == 0 && threadIdx.x == 0) schedule.splits[team()].count = 0;
    if (a.tokens == 1) return;

    int total = 0;
    int most = 0;
#pragma unroll 4
    for (int token = threadIdx.x % kWarp; token < a.tokens; token += kWarp) {
      const int tiles = tiles_of(a, token);
      total += tiles;
      most = max(most, tiles);
    }
    const int share =
        max(ceil_div(__reduce_add_sync(kAllLanes, total), schedule.teams), schedule.least_share);
    const int rounds = ceil_div(a.tokens, schedule.teams);
    if (rounds * __reduce_max_sync(kAllLanes, most) <= (share + kPartialTiles) * schedule.token_teams) return;
    share_ = share;
    find_first_token(a);
  }

  /// The block's first thread calls it.
  __device__ Task next(const Arguments& a) {
    const Schedule& schedule = a.schedule;
    if (token_ >= a.tokens || (share_ > 0 && begin_ >= (team() + 1) * share_)) return {.token = -1};
    const int token = token_;
    const int counts[] = {count_of(a.tables[0], token), count_of(a.tables[1], token)};
    const int* const items[] = {items_of(a.tables[0], token), items_of(a.tables[1], token)};
    const int tiles = tiles_in(counts[0], counts[1]);

    int share = share_;
    int first_tile;  // Where the team's share starts, counted from the token's first tile.
    if (share_ > 0) {
      first_tile = team() * share - begin_;
      begin_ += tiles;
      ++token_;
    } else {
      token_ += schedule.teams;
      share = tiles;
      first_tile = 0;
      if (schedule.token_teams > 1) {
        share = max(ceil_div(tiles, schedule.token_teams), schedule.least_share);
        first_tile = (team() - token * schedule.token_teams) * share;
        if (first_tile >= tiles) return {.token = -1};
      }
    }
    const bool starts_token = first_tile <= 0;
    const bool is_whole = starts_token && first_tile + share >= tiles;
    const bool by_token = a.tokens <= schedule.teams;
    if (schedule.may_split && starts_token && (by_token || !is_whole) && blockIdx.x == 0)
      schedule.splits[by_token ? token : team()] = {token, team(),
                                                    is_whole ? 1 : ceil_div(tiles - first_tile, share)};

    const int second_first = round_up(counts[0], kTileRows);
    const int end =
        min((first_tile + share) * kTileRows, counts[1] > 0 ? second_first + counts[1] : counts[0]);
    return {.token = token,
            .first = max(first_tile, 0) * kTileRows,
            .partial = is_whole ? -1 : partial_of(team(), starts_token),
            .lists = {{items[0], a.tables[0].step, min(counts[0], end)},
                      {items[1] - second_first * a.tables[1].step, a.tables[1].step, end}}};
  }

 private:
  static constexpr int kPartialTiles = 256 / kTileRows;  // About what a second task and its partial cost.

  __device__ static int team() { return blockIdx.y; }
  __device__ static int count_of(const Table& table, int token) {
    return table.counts != nullptr ? table.counts[token] : 0;
  }
  __device__ static const int* items_of(const Table& table, int token) {
    return table.rows + (table.starts != nullptr ? table.starts[token] : token * table.stride);
  }
  __device__ static int tiles_in(uint32_t first_count, uint32_t second_count) {
    return max(1U, (first_count + kTileRows - 1) / kTileRows + (second_count + kTileRows - 1) / kTileRows);
  }
  __device__ static int tiles_of(const Arguments& a, int token) {
    return tiles_in(count_of(a.tables[0], token), count_of(a.tables[1], token));
  }

  __device__ void find_first_token(const Arguments& a) {
    for (token_ = begin_ = 0; token_ < a.tokens; token_ += kWarp) {
      const int token = token_ + threadIdx.x % kWarp;
      const int tiles = token < a.tokens ? tiles_of(a, token) : 0;
      const int end = begin_ + running_sum(tiles);
      if (const unsigned beyond = __ballot_sync(kAllLanes, end > team() * share_); beyond != 0) {
        token_ += __ffs(beyond) - 1;
        begin_ = __shfl_sync(kAllLanes, end - tiles, __ffs(beyond) - 1);
        return;
      }
      begin_ = __shfl_sync(kAllLanes, end, kWarp - 1);
    }
  }

  int token_;
  int share_;  // The tiles in each team's range, or 0 if there are no ranges.
  int begin_;  // With ranges, the tiles of all tokens before `token_`.
};

}  // namespace shunter::cuda::sparse
