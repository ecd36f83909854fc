// Sparse attention on Hopper, with the warpgroups of sm90_mla.cu. A task is 64 heads of one token. The first
// warpgroup keeps the queries in its registers, and scores a tile of 64 rows. The other two each do P V for
// half of the channels, and together gather the tile that is three further on into the stage that they leave.
//
// In BF16, a tile's P V starts only once the next tile's Q K has been issued, so that it keeps the tensor
// cores busy during that tile's softmax. FP8 rows need a stage to be expanded in, so there Q K follows the
// last tile's P V, and the other warpgroups expand the next tile during it and its softmax.

#include <utility>

#include "ops/cuda/attention/mla/sm90_latent_tiles.cuh"
#include "ops/cuda/attention/prefill/lazy_softmax.cuh"
#include "ops/cuda/attention/sparse/sparse_gather.cuh"
#include "ops/cuda/attention/sparse/sparse_heads.cuh"

namespace shunter::cuda {
namespace {

using namespace latent_tiles;
using namespace sparse;

constexpr int kScorerRegisters = 184;
constexpr int kAccumulatorRegisters = 160;
constexpr int kLoadingThreads = 2 * kWarpgroup;
// A task takes at least two stages, so the loads are at most two tasks ahead, and the output two behind.
constexpr int kTasksAhead = 2;
constexpr int kTaskSlots = 8;
constexpr int kQueries = -1;  // In place of a tile's first item.

struct Shared {
  Stage stages[kStages];
  // The parts of the queries for which no registers are left: the rope channels, wherever they came from, and
  // if they are extra, the last 16 of the others.
  uint8_t rope_queries[kSubtileBytes];
  uint4 last_queries[2][kStageRows];
  float2 corrections[2][kWarpgroup / 4];  // For the two heads of each four lanes. Stages take turns.
  Scheduler<kStageRows> scheduler;
  Task tasks[kTaskSlots];
  Mbarrier loaded[kStages];
  Mbarrier scored[kStages];
  Mbarrier emptied[kStages];
};

static_assert(sizeof(Shared) <= 227 << 10 && kStageRows == kHeadsOnSm);

__device__ int head_of(int which) { return blockIdx.x * kStageRows + row_of(which); }

/// The warpgroup that turns a tile into probabilities.
template <bool kHasRopeKeys, bool kFp8>
class Scorer {
 public:
  __device__ Scorer(const Arguments& a, Shared& shared) : a_(a), shared_(shared) {}

  __device__ void run() {
    for (uint32_t count = 0;; ++count) {
      const Task& task = shared_.tasks[count % kTaskSlots];
      if (uniform(task.token) < 0) return;
      take_queries(task.token);
      shared_.scored[at_.stage].arrive();
      at_.advance();
      // This is the scorer's idle time: the task's first tile is still on its way.
      if (threadIdx.x == 0) shared_.tasks[(count + kTasksAhead) % kTaskSlots] = shared_.scheduler.next(a_);
      __syncwarp();
      attend(task);
    }
  }

 private:
  // WGMMA cannot use a thread's first 24 registers, which leaves room for 31 steps.
  static constexpr int kRegisterSteps = kLatentSubtiles * kSubtileSteps - (kHasRopeKeys ? 1 : kSubtileSteps);
  static constexpr int kRopeByte = kHasRopeKeys ? kLatentBytes : kLatentBytes - kSubtileBytes;
  using Scores = float[kStageRows / 2];

  __device__ void take_queries(int token) {
    const bool rotates = !kHasRopeKeys && a_.rotary != nullptr;
    float2 angles[2 * kSubtileSteps] = {};
#pragma unroll
    for (int i = 0; i < 2 * kSubtileSteps && rotates; ++i)
      angles[i] = angle_of(a_, token, 4 * i + lane() % 4);
    at_.wait(shared_.loaded, a_);
    const auto step_of = [first = operand_address(shared_.stages[at_.stage].latent, 0)](int i) {
      return ldmatrix((first ^ i % kSubtileSteps * kWgmmaBytes) + i / kSubtileSteps * kSubtileBytes);
    };
    float squares[2][2] = {};
#pragma unroll
    for (int step = 0; step < kSubtileSteps; ++step) {
      uint4 q = step_of(kRopeByte / kSubtileBytes * kSubtileSteps + step);
      if constexpr (!kHasRopeKeys) add_squares(squares[0][0], squares[0][1], q);
      if (rotates) {
        q = {rotated(q.x, angles[2 * step]), rotated(q.y, angles[2 * step]),
             rotated(q.z, angles[2 * step + 1]), rotated(q.w, angles[2 * step + 1])};
      }
      stmatrix(operand_address(shared_.rope_queries, step), q);
    }
    if constexpr (kHasRopeKeys) {
      stmatrix(shared_address(&shared_.last_queries[lane() / 16][thread() / kWarp * 16 + lane() % 16]),
               step_of(kRegisterSteps));
    }
#pragma unroll
    for (int i = 0; i < kRegisterSteps; ++i) queries_[i] = step_of(i);
    norms_[0] = norms_[1] = 1;
    if (!kHasRopeKeys && a_.normalizes) {
#pragma unroll
      for (int i = 0; i < kRegisterSteps; ++i) add_squares(squares[i % 2][0], squares[i % 2][1], queries_[i]);
      for (int which = 0; which < 2; ++which)
        norms_[which] = norm_of(a_, lanes_sum<4>(squares[0][which] + squares[1][which]));
    }
    fence_proxy_async();
    named_barrier_sync<kWarpgroup>(1);
  }

  __device__ void attend(const Task& task) {
    flash::LazySoftmax softmax;
    int first = task.first;
    for (bool is_first = true;; is_first = false, first += kStageRows) {
      Scores scores;
      at_.wait(shared_.loaded, a_);
      fence_proxy_async();  // For the rows, and for the last tile's probabilities.
      issue_scores(scores);
      if (!kFp8 && !is_first) shared_.scored[at_.last_stage()].arrive();
      // The tile two back must be done with the slot of corrections that this one reuses.
      Cursor earlier{at_.stage, at_.parity ^ 1};
      earlier.advance();
      earlier.wait(shared_.emptied, a_);
      const int rows = task.lists[kHasRopeKeys ? 0 : task.table_at(first)].end - first;
      const bool is_last = (kHasRopeKeys ? rows : task.end() - first) <= kStageRows;
      wgmma_wait<0>();
      fence_registers(scores);
      norm_and_mask(scores, rows);
      softmax.correction[0] = softmax.correction[1] = 1;
      if (is_first) {
        softmax.start(scores, a_.log2_scale);
      } else {
        softmax.update(scores, a_.log2_scale);
      }
      if (is_last) finish(task, scores, softmax);
      store_probabilities(scores, softmax);
      if (kFp8 || is_last) {
        fence_proxy_async();
        shared_.scored[at_.stage].arrive();
      }
      at_.advance();
      if (is_last) return;
    }
  }

  __device__ void issue_scores(Scores& scores) const {
    const WgmmaOperand rope_queries(shared_.rope_queries);
    const WgmmaOperand keys(shared_.stages[at_.stage].latent);
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < kTileRowBytes; byte += kWgmmaBytes)
      wgmma_ss<false>(scores, rope_queries.at(byte), keys.at(kRopeByte + byte), byte > 0);
    const auto keys_of = [&](int i) {
      return keys.at(i / kSubtileSteps * kSubtileBytes + i % kSubtileSteps * kWgmmaBytes);
    };
    if constexpr (kHasRopeKeys)
      wgmma_ss<false>(scores, descriptor_of(shared_.last_queries), keys_of(kRegisterSteps), true);
#pragma unroll
    for (int i = 0; i < kRegisterSteps; ++i) wgmma_rs<false>(scores, queries_[i], keys_of(i));
    wgmma_commit();
  }

  __device__ void norm_and_mask(Scores& scores, int rows) const {
#pragma unroll
    for (int i = 0; i < kStageRows / 2 && !kHasRopeKeys; ++i) scores[i] *= norms_[i / 2 % 2];
    if (rows >= kStageRows) return;
    const int columns = rows - lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kStageRows / 2; ++i) {
      if (i / 4 * 8 + i % 2 >= columns) scores[i] = -INFINITY;
    }
  }

  /// A whole task is divided by its totals through its last tile's probabilities and corrections.
  __device__ void finish(const Task& task, Scores& probabilities, flash::LazySoftmax& softmax) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int head = head_of(which);
      const float factor =
          end_softmax(a_, task.partial, head, softmax.reference[which], softmax.total(which));
      softmax.correction[which] *= factor;
#pragma unroll
      for (int i = 0; i < kStageRows / 4; ++i) probabilities[i / 2 * 4 + 2 * which + i % 2] *= factor;
    }
  }

  __device__ void store_probabilities(const Scores& scores, const flash::LazySoftmax& softmax) const {
    if (lane() % 4 == 0)
      shared_.corrections[at_.turn()][thread() / 4] = {softmax.correction[0], softmax.correction[1]};
    if constexpr (kHasRopeKeys) named_barrier_sync<kWarpgroup>(1);  // Other warps may still be reading them.
#pragma unroll
    for (int step = 0; step < kSubtileSteps; ++step)
      stmatrix(operand_address(shared_.stages[at_.stage].rope, step), as_operand(scores + 8 * step));
  }

  const Arguments& a_;
  Shared& shared_;
  Cursor at_;
  float norms_[2];
  uint4 queries_[kRegisterSteps];
};

/// A thread's way through the block's queries and tiles.
template <bool kHasRopeKeys, bool kFp8>
class Loader {
 public:
  /// Starts to fill the stage once `at` finds it empty. With FP8, it then expands the stage before. If that
  /// has a task's first tile it is signalled here, and otherwise by the caller.
  __device__ void load_next(const Arguments& a, Shared& shared, Cursor at) {
    const Content last = std::exchange(last_, start_copies(a, shared, at));
    if constexpr (!kFp8) return;
    cp_async_commit();
    if (last == Content::kNoRows) return;
    cp_async_wait<1>();
    Gather::dequantize(shared.stages[at.last_stage()].latent);
    if (last == Content::kFirstTile) shared.loaded[at.last_stage()].arrive();
  }

 private:
  using Gather = RowGather<kStageRows, kLoadingThreads>;
  enum class Content { kNoRows, kFirstTile, kLaterTile };

  __device__ Content start_copies(const Arguments& a, Shared& shared, Cursor at) {
    const Task& task = shared.tasks[task_ % kTaskSlots];
    const uint32_t stage = shared_address(&shared.stages[at.stage]);
    Content content = Content::kNoRows;
    if (first_ == kQueries) {
      at.wait(shared.emptied, a);
      if (task.token < 0) return content;
      Gather::copy_queries(a, kHasRopeKeys, task.token, blockIdx.x * kStageRows, stage);
      shared.loaded[at.stage].arrive_after_copies();
      first_ = task.first;
    } else {
      content = last_ == Content::kNoRows ? Content::kFirstTile : Content::kLaterTile;
      const uint8_t* values = table_of(task) == 0 ? a.tables[0].values : a.tables[1].values;
      const bool is_last = (first_ += kStageRows) >= task.end();
      at.wait(shared.emptied, a);
      gather_.copy_rows(values, kFp8, stage);
      if constexpr (kHasRopeKeys) gather_.copy_rope_keys(a.rope_keys, stage);
      if constexpr (!kFp8) shared.loaded[at.stage].arrive_after_copies();
      if (is_last) {
        ++task_;
        first_ = kQueries;
        return content;
      }
    }
    gather_.look_up(task.lists[table_of(task)], first_);
    return content;
  }

  __device__ int table_of(const Task& task) const { return kHasRopeKeys ? 0 : task.table_at(first_); }

  Gather gather_;
  uint32_t task_ = 0;
  int first_ = kQueries;
  Content last_ = Content::kNoRows;
};

/// A warpgroup that sums half of the channels of the values.
template <bool kHasRopeKeys, bool kFp8>
class Accumulator {
 public:
  __device__ Accumulator(const Arguments& a, Shared& shared, int half)
      : a_(a), shared_(shared), half_(half) {}

  __device__ void run() {
#pragma unroll 1
    for (uint32_t stage = 0; stage < kStages; ++stage) loader_.load_next(a_, shared_, {stage, 1});
    for (uint32_t count = 0;; ++count) {
      const Task& task = shared_.tasks[count % kTaskSlots];
      if (uniform(task.token) < 0) return;
      at_.wait(shared_.scored, a_);  // The scorer has taken the queries.
      refill_stage();
      Sums sums = {};
      int items = uniform(task.end() - task.first);
      do {
        at_.wait(shared_.scored, a_);
        issue_values(sums);
        if (kFp8 && items > kStageRows) shared_.loaded[at_.next_stage()].arrive();
        wgmma_wait<0>();
        fence_registers(sums);
        refill_stage();
      } while ((items -= kStageRows) > 0);
      ResultRun<0, kSums>(sums, head_of(0), 2 * half_).store(a_, task.token, task.partial);
      ResultRun<kSums / 2, kSums>(sums, head_of(0), 2 * half_ + 1).store(a_, task.token, task.partial);
    }
  }

 private:
  static constexpr int kSums = kChannels / 4;
  using Sums = float[kSums];

  __device__ void refill_stage() {
    shared_.emptied[at_.stage].arrive();
    loader_.load_next(a_, shared_, at_);
    at_.advance();
  }

  __device__ void issue_values(Sums& sums) const {
    const float2 correction = shared_.corrections[at_.turn()][thread() / 4];
    if (__any_sync(kAllLanes, correction.x != 1 || correction.y != 1)) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] *= i / 2 % 2 == 0 ? correction.x : correction.y;
    }
    const Stage& stage = shared_.stages[at_.stage];
    const WgmmaOperand probabilities(stage.rope);
    const WgmmaOperand values(stage.latent + half_ * kLatentBytes / 2, kSubtileBytes);
    fence_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSubtileSteps; ++i)
      wgmma_ss_n_major(sums, probabilities.at(i * kWgmmaBytes), values.at(i * 16 * kTileRowBytes));
    wgmma_commit();
  }

  const Arguments& a_;
  Shared& shared_;
  int half_;
  Cursor at_;
  Loader<kHasRopeKeys, kFp8> loader_;
};

template <bool kHasRopeKeys, bool kFp8>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    sm90_sparse_attention_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (const int stage = threadIdx.x; stage < kStages) {
    shared.loaded[stage].init(kLoadingThreads);
    shared.scored[stage].init(kWarpgroup);
    shared.emptied[stage].init(kLoadingThreads);
  }
  prefetch_arguments(a);
  __syncthreads();
  pdl_wait();
  if (uniform(threadIdx.x / kWarp) == 0) {
    Scheduler<kStageRows> scheduler;
    scheduler.start(a);
    if (threadIdx.x == 0) {
#pragma unroll 1
      for (int task = 0; task < kTasksAhead; ++task) shared.tasks[task] = scheduler.next(a);
      shared.scheduler = scheduler;
    }
  }
  __syncthreads();

  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    grow_registers<kScorerRegisters>();
    Scorer<kHasRopeKeys, kFp8>(a, shared).run();
  } else {
    shrink_registers<kAccumulatorRegisters>();
    Accumulator<kHasRopeKeys, kFp8>(a, shared, warpgroup - 1).run();
  }
}

}  // namespace

void sparse_attention(const Queue& queue, const SparseAttention& op, void* scratch) {
  const int64_t tokens = op.queries.size(0);
  const int64_t heads = op.queries.size(1) / kChannels;
  // A few tokens are all latency, and blocks of 16 heads have less to load and to store.
  if (8 * tokens * ceil_div(heads, 16) <= queue.sm_count)
    return sparse_attention_portable(queue, op, scratch);
  // Once most SMs have a task, the partials take longer than three tiles.
  const int least_share = 4 * tokens * ceil_div(heads, kStageRows) > queue.sm_count ? 4 : 1;
  const Arguments a = arguments_of(queue, op, {.heads = kStageRows, .least_share = least_share}, scratch);
  const auto kernel = [&]<bool kHasRopeKeys>() {
    return a.is_fp8 ? sm90_sparse_attention_kernel<kHasRopeKeys, true>
                    : sm90_sparse_attention_kernel<kHasRopeKeys, false>;
  };
  launch(queue, op.rope_queries ? kernel.operator()<true>() : kernel.operator()<false>(),
         {.blocks = a.schedule.blocks(), .threads = 3 * kWarpgroup, .shared_bytes = sizeof(Shared)}, a);
  combine(queue, a);
}

}  // namespace shunter::cuda
