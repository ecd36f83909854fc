// MLA on the latent cache. All heads read the same pages, so a task is 64 rows of (token, head). Each SM has
// one persistent block of three warpgroups. The first computes the scores and their softmax. It keeps the
// queries in its registers, which leaves shared memory room for three pages. The other two each do P V for
// half of the channels, while the first is already at the next page. No registers are left for a producer
// warpgroup, so those two also load the pages.

#include "ops/cuda/attention/mla/sm90_mla_stages.cuh"
#include "ops/cuda/attention/transpose_in_quad.cuh"

namespace shunter::cuda {
namespace {

using namespace mla_stages;

// WGMMA cannot use a thread's first 24 registers, so the queries' last step does not fit in the scorer's.
constexpr int kRegisterSteps = kLatentSubtiles * kSubtileSteps - 1;
constexpr int kScorerRegisters = 184;
constexpr int kAccumulatorRegisters = 160;
constexpr int kLoadingWarp = kWarpgroup / kWarp;
constexpr int kSchedulingThread = 2 * kWarpgroup;

/// The warpgroup that turns a page into probabilities.
template <bool kFp8>
class Scorer {
 public:
  __device__ Scorer(const Arguments& a, Shared& shared) : a_(a), shared_(shared) {}

  __device__ void run() {
    for (uint32_t count = 0;; ++count) {
      const TaskInfo& task = shared_.tasks[count % kTaskSlots];
      if (uniform(task.pages) == 0) return;
      wait_for_stage();
      take_queries();
      shared_.scored[at_.stage].arrive();
      at_.advance();
      attend(task);
    }
  }

 private:
  // A page's P V starts only once the next page's Q K has been issued, so that it keeps the tensor cores busy
  // during that page's softmax. With FP8 the other warpgroups are the slower side, and must not wait.
  static constexpr bool kDefers = !kFp8;
  static constexpr int kLastColumn = kPageTokens - 7;  // Of a thread's, counted from its first.
  using Scores = float[kPageTokens / 2];

  __device__ void wait_for_stage() const { at_.wait(kFp8 ? shared_.dequantized : shared_.loaded, a_); }

  __device__ void take_queries() {
    const Stage& stage = shared_.stages[at_.stage];
#pragma unroll
    for (int step = 0; step < kSubtileSteps; ++step)
      stmatrix(operand_address(shared_.rope_queries, step), ldmatrix(operand_address(stage.rope, step)));
    const auto latent_step = [&, first = operand_address(stage.latent, 0)](int i) {
      return ldmatrix((first ^ i % kSubtileSteps * kWgmmaBytes) + i / kSubtileSteps * kSubtileBytes);
    };
    stmatrix(shared_address(&shared_.last_queries[lane() / 16][thread() / kWarp * 16 + lane() % 16]),
             latent_step(kRegisterSteps));
#pragma unroll
    for (int i = 0; i < kRegisterSteps; ++i) queries_[i] = latent_step(i);
    fence_proxy_async();
    named_barrier_sync<kWarpgroup>(1);
  }

  __device__ void attend(const TaskInfo& task) {
    const int pages = uniform(task.pages);
    OnlineSoftmax softmax;
    // The last key that each row sees, counted from this thread's first column of the page.
    int last_visible[2];
    for (int which = 0; which < 2; ++which) {
      last_visible[which] =
          task.span_position + (task.row_in_span + row_of(which)) / a_.attention.heads - lane() % 4 * 2;
      last_visible[which] = keep_in_register(last_visible[which]);
    }
    for (int left = pages; left > 0; --left) {
      Scores scores;
      wait_for_stage();
      issue_scores(scores);
      if (kDefers && left < pages) shared_.scored[at_.stage == 0 ? kStages - 1 : at_.stage - 1].arrive();
      // The page two back must be done with the slot of corrections that this one reuses.
      Cursor earlier{at_.stage, at_.parity ^ 1};
      earlier.advance();
      earlier.wait(shared_.emptied, a_);
      wgmma_wait<0>();
      fence_registers(scores);
      if (__any_sync(kAllLanes, last_visible[0] < kLastColumn)) {
#pragma unroll
        for (int i = 0; i < kPageTokens / 2; ++i) {
          if (i / 4 * 8 + i % 2 > last_visible[i / 2 % 2]) scores[i] = -INFINITY;
        }
      }
      for (int& key : last_visible) key -= kPageTokens;
      softmax.update(scores, a_.attention.log2_scale);
      if (left == 1) finish(task, scores, softmax);
      store_probabilities(scores, softmax);
      if (!kDefers || left == 1) shared_.scored[at_.stage].arrive();
      at_.advance();
    }
  }

  __device__ void issue_scores(Scores& scores) const {
    const WgmmaOperand rope_queries(shared_.rope_queries);
    const WgmmaOperand keys(shared_.stages[at_.stage].latent);
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < kTileRowBytes; byte += kWgmmaBytes)
      wgmma_ss<false>(scores, rope_queries.at(byte), keys.at(kLatentBytes + byte), byte > 0);
    const auto keys_of = [&](int i) {
      return keys.at(i / kSubtileSteps * kSubtileBytes + i % kSubtileSteps * kWgmmaBytes);
    };
    wgmma_ss<false>(scores, descriptor_of(shared_.last_queries), keys_of(kRegisterSteps), true);
#pragma unroll
    for (int i = 0; i < kRegisterSteps; ++i) wgmma_rs<false>(scores, queries_[i], keys_of(i));
    wgmma_commit();
  }

  __device__ void store_probabilities(const Scores& scores, const OnlineSoftmax& softmax) const {
    if (lane() % 4 == 0)
      shared_.corrections[at_.turn()][thread() / 4] = {softmax.correction[0], softmax.correction[1]};
    named_barrier_sync<kWarpgroup>(1);  // The other warps may still be reading the rope keys.
#pragma unroll
    for (int step = 0; step < kSubtileSteps; ++step)
      stmatrix(operand_address(shared_.stages[at_.stage].rope, step), as_operand(scores + 8 * step));
  }

  /// A whole task is divided by its totals through its last page's probabilities and corrections.
  __device__ static void finish(const TaskInfo& task, Scores& probabilities, OnlineSoftmax& softmax) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float total = softmax.total(which);
      if (task.partial != nullptr && lane() % 4 == 0)
        task.partial->peak_and_total[row_of(which)] = {softmax.peak[which], total};
      const float factor = task.partial != nullptr || total == 0 ? 1 : __fdividef(1, total);
      softmax.correction[which] *= factor;
#pragma unroll
      for (int i = 0; i < kPageTokens / 4; ++i) probabilities[i / 2 * 4 + 2 * which + i % 2] *= factor;
    }
  }

  const Arguments& a_;
  Shared& shared_;
  Cursor at_;
  uint4 queries_[kRegisterSteps];
};

/// A warpgroup that sums half of the channels of the values.
template <bool kFp8>
class Accumulator {
 public:
  __device__ Accumulator(const Arguments& a, Shared& shared, int half)
      : a_(a), shared_(shared), half_(half) {}

  __device__ void run() {
#pragma unroll 1
    for (uint32_t stage = 0; stage < kStages; ++stage) load({stage, 1});
#pragma unroll 1
    for (uint32_t stage = 0; kFp8 && stage < kStages - 1; ++stage) dequantize_stage({stage, 0});
    for (uint32_t count = 0;; ++count) {
      const TaskInfo& task = shared_.tasks[count % kTaskSlots];
      const int pages = uniform(task.pages);
      if (pages == 0) return;
      if (threadIdx.x == kSchedulingThread) schedule_task(a_, shared_, count + kTasksAhead);
      __syncwarp();
      Sums sums = {};
      for (int page = kQueries; page < pages; ++page) {
        at_.wait(shared_.scored, a_);
        if (page == pages - 1) clear_values_from(task.length - page * kPageTokens);
        if (page != kQueries) {
          add_values(sums);
        } else {
          dequantize_ahead();
        }
        shared_.emptied[at_.stage].arrive();
        load(at_);
        at_.advance();
      }
      task.partial != nullptr ? store_partial(task, sums) : store(task, sums);
    }
  }

 private:
  using Sums = float[kMlaLatentDim / 4];

  __device__ void load(Cursor at) {
    if (uniform(threadIdx.x / kWarp) == kLoadingWarp && elect_one()) loader_.load_next(a_, shared_, at);
    __syncwarp();
  }

  __device__ void dequantize_stage(Cursor at) const {
    at.wait(shared_.loaded, a_);
    if (uniform(shared_.holds_fp8[at.stage])) dequantize(own_subtiles(at));
    shared_.dequantized[at.stage].arrive();
  }

  /// Takes the stage whose load began last.
  __device__ void dequantize_ahead() const {
    if constexpr (!kFp8) return;
    Cursor last = at_;
    for (int i = 0; i < kStages - 1; ++i) last.advance();
    dequantize_stage(last);
  }

  __device__ uint8_t* own_subtiles(Cursor at) const {
    return shared_.stages[at.stage].latent + half_ * kLatentBytes / 2;
  }

  __device__ void clear_values_from(int first_row) const {
    if (first_row >= kPageTokens) return;
    zero_rows_from<kLatentSubtiles / 2, kSubtileBytes>(own_subtiles(at_), first_row);
    named_barrier_sync<kWarpgroup>(2 + half_);
  }

  __device__ void add_values(Sums& sums) const {
    const float2 correction = shared_.corrections[at_.turn()][thread() / 4];
    if (__any_sync(kAllLanes, correction.x != 1 || correction.y != 1)) {
#pragma unroll
      for (int i = 0; i < 128; ++i) sums[i] *= i / 2 % 2 == 0 ? correction.x : correction.y;
    }
    const WgmmaOperand probabilities(shared_.stages[at_.stage].rope);
    const WgmmaOperand values(own_subtiles(at_), kSubtileBytes);
    fence_proxy_async();  // For the probabilities. This warpgroup has more time to spare than their writer.
    fence_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSubtileSteps; ++i)
      wgmma_ss_n_major(sums, probabilities.at(i * kWgmmaBytes), values.at(i * 16 * kTileRowBytes));
    wgmma_commit();
    dequantize_ahead();
    wgmma_wait<0>();
    fence_registers(sums);
  }

  /// Columns 8j + 2t and 8j + 2t + 1 of one of the thread's rows.
  __device__ static float2 pair_of(const Sums& sums, int which, int j) {
    return {sums[4 * j + 2 * which], sums[4 * j + 2 * which + 1]};
  }

  __device__ void store_partial(const TaskInfo& task, const Sums& sums) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (row_of(which) >= task.rows) continue;
      float4* to = &task.partial->sums[row_of(which)][half_ * kMlaLatentDim / 8 + lane() % 4];
#pragma unroll
      for (int j = 0; j < 32; j += 2) {
        const float2 low = pair_of(sums, which, j);
        const float2 high = pair_of(sums, which, j + 1);
        __stcg(to + 2 * j, {low.x, low.y, high.x, high.y});
      }
    }
  }

  __device__ void store(const TaskInfo& task, const Sums& sums) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const bool is_real = row_of(which) < task.rows;
      auto* to = reinterpret_cast<uint4*>(a_.attention.out +
                                          int64_t{task.query_row + row_of(which)} * kMlaLatentDim +
                                          half_ * kMlaLatentDim / 2) +
                 lane() % 4;
      const auto packed = [&](int j) {
        return pack_bf16(pair_of(sums, which, j).x, pair_of(sums, which, j).y);
      };
#pragma unroll
      for (int j = 0; j < 32; j += 4) {
        const uint4 vector = transpose_in_quad({packed(j), packed(j + 1), packed(j + 2), packed(j + 3)});
        if (is_real) __stcg(to + j, vector);
      }
    }
  }

  const Arguments& a_;
  Shared& shared_;
  int half_;
  Cursor at_;
  Loader<kFp8> loader_;
};

template <bool kFp8>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) sm90_mla_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (uniform(threadIdx.x / kWarp) == 0) {
    SplitKvScheduler scheduler;
    scheduler.start(a.attention, a.schedule);
    if (threadIdx.x == 0) {
      shared.scheduler = scheduler;
#pragma unroll 1
      for (int task = 0; task < kTasksAhead; ++task) schedule_task(a, shared, task);
    }
  } else {
    if (const int stage = threadIdx.x - kWarp; stage < kStages) {
      shared.loaded[stage].init(1);
      shared.dequantized[stage].init(2 * kWarpgroup);
      shared.scored[stage].init(kWarpgroup);
      shared.emptied[stage].init(2 * kWarpgroup);
      fence_proxy_async();
    }
    if (threadIdx.x == 2 * kWarp) {
      for (int i = 0; i < 2; ++i) prefetch_tma_descriptor(a.queries[i]), prefetch_tma_descriptor(a.cache[i]);
    }
    pdl_wait();
  }
  __syncthreads();

  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    grow_registers<kScorerRegisters>();
    Scorer<kFp8>(a, shared).run();
  } else {
    shrink_registers<kAccumulatorRegisters>();
    Accumulator<kFp8>(a, shared, warpgroup - 1).run();
  }
}

/// Describes a dense tensor's rows of `width` channels, so that one copy brings `1 / copies` of a stage's.
CUtensorMap map_of(const Tensor& tensor, int64_t width, int copies) {
  const int64_t row_bytes = width * size_of(tensor.dtype());
  return subtile_descriptor(tensor.data(), tensor.bytes() / row_bytes, row_bytes, kTaskRows,
                            row_bytes / kTileRowBytes / copies);
}

}  // namespace

void mla(const Queue& queue, const Mla& op, void* scratch) {
  Arguments a{
      .queries = {map_of(op.queries, kMlaLatentDim, 2), map_of(op.rope_queries, kMlaRopeDim, 1)},
      .cache = {map_of(op.cache.latents, kMlaLatentDim, 2), map_of(op.cache.rope_keys, kMlaRopeDim, 1)},
      .abort_flag = queue.abort_flag};
  for_each_schedule(op, queue.sm_count, scratch, [&](const Attention& attention, const Schedule& schedule) {
    a.attention = attention;
    a.schedule = schedule;
    launch(queue, op.cache.latents.dtype() == DType::kFP8 ? sm90_mla_kernel<true> : sm90_mla_kernel<false>,
           {.blocks = schedule.blocks(), .threads = 3 * kWarpgroup, .shared_bytes = sizeof(Shared)}, a);
    combine(queue, schedule);
  });
}

}  // namespace shunter::cuda
