#pragma once

#include "ops/cuda/attention/mla/mla_tasks.cuh"
#include "ops/cuda/attention/mla/sm90_latent_tiles.cuh"

// The shared memory of Hopper's MLA kernel, and how queries and pages get there.
namespace shunter::cuda::mla_stages {

using namespace latent_tiles;
using namespace mla_tasks;

// A task takes at least two stages, so the loads are at most two tasks ahead of the scores, and the output at
// most two behind.
inline constexpr int kTasksAhead = 2;
inline constexpr int kTaskSlots = 8;
inline constexpr int kQueries = -1;  // They stand before a task's page 0.
static_assert(kTaskRows == kStageRows && kPageTokens == kStageRows && kMlaRopeDim == 64);

struct Arguments {
  CUtensorMap queries[2];  // The latent part, then the rope part.
  CUtensorMap cache[2];
  Attention attention;
  Schedule schedule;
  volatile int* abort_flag;
};

/// What the scheduling thread tells the others of a task. Positions count from its first page.
struct TaskInfo {
  const int* page_numbers;  // Null for padding, which loads page 0 and masks all of it.
  Partial* partial;
  int pages;      // 0 after the block's last task.
  int query_row;  // Its first row of (token, head) in the queries and the output.
  int rows;
  int length;
  int row_in_span;    // Of its first row.
  int span_position;  // Of the span's first token.
};

struct Shared {
  Stage stages[kStages];
  // The parts of the queries for which no registers are left.
  uint8_t rope_queries[kSubtileBytes];
  uint4 last_queries[2][kTaskRows];       // The last 16 latent channels.
  float2 corrections[2][kWarpgroup / 4];  // For the two rows of each four lanes. Stages take turns.
  SplitKvScheduler scheduler;
  TaskInfo tasks[kTaskSlots];
  bool holds_fp8[kStages];
  Mbarrier loaded[kStages];
  Mbarrier dequantized[kStages];
  Mbarrier scored[kStages];
  Mbarrier emptied[kStages];
};

static_assert(sizeof(Shared) <= 227 << 10);

/// One thread calls this.
__device__ inline void schedule_task(const Arguments& a, Shared& shared, uint32_t index) {
  TaskInfo info{};
  if (Task task; shared.scheduler.next(a.attention, a.schedule, task)) {
    const Span& span = task.span;
    const int length = span.length - task.first_page * kPageTokens;
    info = {
        .page_numbers = span.length == 0 ? nullptr : a.attention.pages + span.first_page + task.first_page,
        .partial = task.partial,
        .pages = task.end_page - task.first_page,
        .query_row = span.first_token * a.attention.heads + task.first_row,
        .rows = span.token_count * a.attention.heads - task.first_row,
        .length = length,
        .row_in_span = task.first_row,
        .span_position = length - span.token_count};
  }
  shared.tasks[index % kTaskSlots] = info;
}

/// One thread's way through the block's queries and pages.
template <bool kFp8>
class Loader {
 public:
  /// Fills the stage once `at` finds it empty. After the last task it signals the stage with nothing in it.
  __device__ void load_next(const Arguments& a, Shared& shared, Cursor at) {
    const TaskInfo& task = shared.tasks[task_ % kTaskSlots];
    const bool is_page = page_ != kQueries;
    Mbarrier& loaded = shared.loaded[at.stage];
    at.wait(shared.emptied, a);
    if constexpr (kFp8) shared.holds_fp8[at.stage] = is_page;
    if (task.pages == 0) return loaded.arrive();

    const CUtensorMap* maps = is_page ? a.cache : a.queries;
    const int row = is_page ? page_number_ * kPageTokens : task.query_row;
    const int bytes = kFp8 && is_page ? kLatentBytes / 2 : kLatentBytes;
    Stage& stage = shared.stages[at.stage];
    loaded.arrive_expect_tx(bytes + kSubtileBytes);
    const uint64_t policy = is_page && a.schedule.tiles_of_span == 1 ? evict_first() : evict_normally();
    // FP8 latents land at the end of each half, where `dequantize` expands them in place.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tma_load(stage.latent + (half + 1) * kLatentBytes / 2 - bytes / 2, maps[0],
               {0, row, half * bytes / 2 / kSubtileBytes}, loaded, policy);
    }
    tma_load(stage.rope, maps[1], {0, row, 0}, loaded, policy);
    if (++page_ < task.pages) {
      page_number_ = task.page_numbers == nullptr ? 0 : task.page_numbers[page_];
      return;
    }
    ++task_;
    page_ = kQueries;
  }

 private:
  uint32_t task_ = 0;
  int page_ = kQueries;
  int page_number_ = 0;
};

/// A warpgroup expands half of a page's FP8 latents to BF16. Eight lanes take half of each of two rows, so
/// that neither their load nor their stores have bank conflicts.
__device__ inline void dequantize(uint8_t* subtiles) {
  const int chunk = lane() % 8;
  const int row = thread() / 16 * 2 + (lane() / 8 + chunk / 4) % 2;
  const uint8_t* from = subtiles + 2 * kSubtileBytes + swizzled(row, chunk);
  const int to = chunk / 4 * kSubtileBytes + swizzled(row, chunk % 4 * 2);
  const auto codes_of = [&](int i) { return load_16_bytes(from + i * 16 * kTileRowBytes); };
  uint4 next = codes_of(0);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint4 codes = next;
    __syncwarp();
    if (i < 7) next = codes_of(i + 1);
    uint8_t* rows = subtiles + i / 4 * 2 * kSubtileBytes + i % 4 * 16 * kTileRowBytes;
    store_16_bytes(rows + to, bf16_half_of(codes, 0));
    store_16_bytes(rows + (to ^ 16), bf16_half_of(codes, 1));
  }
  fence_proxy_async();
}

}  // namespace shunter::cuda::mla_stages
