// Sparse attention on `mma.sync`. A warpgroup takes 16 heads, and each of its warps a quarter of the
// channels: of the queries, which it keeps in registers, and of the result. The four add up their parts of
// the scores through shared memory, and each then does the whole softmax, so the probabilities stay in
// registers.

#include "ops/cuda/attention/prefill/lazy_softmax.cuh"
#include "ops/cuda/attention/sparse/sparse_gather.cuh"
#include "ops/cuda/attention/sparse/sparse_heads.cuh"

namespace shunter::cuda {
namespace {

using namespace sparse;

constexpr int kGroupHeads = 16;
constexpr int kTileRows = 32;
constexpr int kSubtileBytes = kTileRows * kTileRowBytes;
constexpr int kStageBytes = (kChannels + kRopeChannels) / 64 * kSubtileBytes;
constexpr int kLaneScores = kGroupHeads * kTileRows / kWarp;

/// An SM has two warpgroups, in one block or in two.
template <int kGroups>
struct Shared {
  static constexpr int kStages = 2 * kGroups;

  uint8_t stages[kStages][kStageBytes];
  float4 parts[kGroups][kRuns][kLaneScores / 4][kWarp];
};

template <int kCount>
__device__ auto& four_at(float (&values)[kCount], int first) {
  return *reinterpret_cast<float(*)[4]>(values + first);
}

template <int kGroups>
class Warp {
 public:
  __device__ Warp(const Arguments& a, Shared<kGroups>& shared) : a_(a), shared_(shared) {}

  __device__ void attend(const Task& task) {
    look_up(task, task.first);
    load_queries(task.token);
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch(task, task.first + i * kTileRows);
    prepare_queries(task.token);
    for (float& sum : sums_) sum = 0;
    int first = task.first;
    do {
      cp_async_wait<kStages - 2>();
      if (a_.is_fp8) Gather::dequantize(stage_of(first));
      __syncthreads();
      fetch(task, first + (kStages - 1) * kTileRows);
      attend_to_tile(stage_of(first), task.lists[task.table_at(first)].end - first, first == task.first);
    } while ((first += kTileRows) < task.end());
    store(task);
  }

 private:
  using Gather = RowGather<kTileRows, kGroups * kWarpgroup>;
  using Scores = float[kLaneScores];
  static constexpr int kStages = Shared<kGroups>::kStages;
  static constexpr int kSteps = kScaleBlock / 16;  // Of `mma_bf16`, through a warp's channels.

  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int run() { return threadIdx.x / kWarp % kRuns; }
  __device__ static int group() { return threadIdx.x / kWarpgroup; }
  __device__ static int head_of(int which) {
    return (blockIdx.x * kGroups + group()) * kGroupHeads + lane() / 4 + 8 * which;
  }
  /// The row that each of 8 columns of scores stands for. This order avoids bank conflicts in Q K.
  __device__ static int row_of(int column) { return column / 2 + column % 2 * 4; }

  __device__ uint8_t* stage_of(uint32_t first) const { return shared_.stages[first / kTileRows % kStages]; }

  __device__ void look_up(const Task& task, int first) {
    gather_.look_up(task.lists[task.table_at(first)], first);
  }

  __device__ void fetch(const Task& task, int first) {
    if (first < task.end() || first == task.first) {
      const uint32_t tile = shared_address(stage_of(first));
      gather_.copy_rows(a_.tables[task.table_at(first)].values, a_.is_fp8, tile);
      if (a_.rope_keys != nullptr) gather_.copy_rope_keys(a_.rope_keys, tile);
      look_up(task, first + kTileRows);
    }
    cp_async_commit();
  }

  /// In each 32 channels a lane takes 8 consecutive ones, as it does of the keys.
  __device__ void load_queries(int token) {
    const int heads[] = {min(head_of(0), a_.heads - 1), min(head_of(1), a_.heads - 1)};
    const Bf16* from = a_.queries + token * a_.query_stride + run() * kScaleBlock + lane() % 4 * 8;
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const uint4 upper = load_16_bytes(from + heads[0] * kChannels + 32 * i);
      const uint4 lower = load_16_bytes(from + heads[1] * kChannels + 32 * i);
      queries_[2 * i] = {upper.x, lower.x, upper.y, lower.y};
      queries_[2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
    queries_[kSteps] = {};
    if (a_.rope_queries == nullptr) return;
    const auto* rope =
        reinterpret_cast<const uint2*>(a_.rope_queries + int64_t{token} * a_.heads * kRopeChannels);
    const uint2 upper = rope[heads[0] * (kRopeChannels / 4) + run() * 4 + lane() % 4];
    const uint2 lower = rope[heads[1] * (kRopeChannels / 4) + run() * 4 + lane() % 4];
    queries_[kSteps] = {upper.x, lower.x, upper.y, lower.y};
  }

  __device__ void prepare_queries(int token) {
    norms_[0] = norms_[1] = 1;
    if (a_.normalizes) {
      float squares[4] = {};
#pragma unroll
      for (int i = 0; i < kSteps; ++i) add_squares(squares[i % 2], squares[2 + i % 2], queries_[i]);
      sum_over_runs(squares);
      for (int which = 0; which < 2; ++which)
        norms_[which] = norm_of(a_, lanes_sum<4>(squares[2 * which] + squares[2 * which + 1]));
    }
    if (a_.rotary != nullptr && run() == kRuns - 1) {
#pragma unroll
      for (int i = 0; i < kSteps / 2; ++i) {
        const int pair = i / 2 * 16 + lane() % 4 * 4 + i % 2 * 2;
        const float2 first = angle_of(a_, token, pair);
        const float2 second = angle_of(a_, token, pair + 1);
        uint4& q = queries_[kSteps / 2 + i];
        q = {rotated(q.x, first), rotated(q.y, first), rotated(q.z, second), rotated(q.w, second)};
      }
    }
    // ptxas would leave the words where their loads put them, and move four of them for each `mma_bf16`.
#pragma unroll
    for (uint4& q : queries_)
      q = {keep_in_register(q.x), keep_in_register(q.y), keep_in_register(q.z), keep_in_register(q.w)};
  }

  /// The four warps add in the same order, so they get the same bits. The block synchronises between calls.
  template <int kCount>
  __device__ void sum_over_runs(float (&values)[kCount]) {
    auto& parts = shared_.parts[group()];
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      parts[run()][i / 4][lane()] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    named_barrier_sync<kWarpgroup>(1 + group());
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      float4 sum = parts[0][i / 4][lane()];
#pragma unroll
      for (int from = 1; from < kRuns; ++from) {
        const float4 part = parts[from][i / 4][lane()];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      values[i] = sum.x, values[i + 1] = sum.y, values[i + 2] = sum.z, values[i + 3] = sum.w;
    }
  }

  __device__ void score(const uint8_t* tile, Scores& scores) const {
    const int row = row_of(lane() / 4);
    const int place = 2 * run() * kSubtileBytes + swizzled(row, lane() % 4);
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
#pragma unroll
      for (int n = 0; n < kTileRows / 8; ++n) {
        const uint4 keys =
            load_16_bytes(tile + (place ^ i % 2 * 64) + i / 2 * kSubtileBytes + 8 * n * kTileRowBytes);
        mma_bf16(four_at(scores, 4 * n), queries_[2 * i], keys.x, keys.y);
        mma_bf16(four_at(scores, 4 * n), queries_[2 * i + 1], keys.z, keys.w);
      }
    }
    if (a_.rope_keys == nullptr) return;
    const uint8_t* rope =
        tile + 8 * kSubtileBytes + swizzled(row, 2 * run() + lane() % 4 / 2) + lane() % 2 * 8;
#pragma unroll
    for (int n = 0; n < kTileRows / 8; ++n) {
      const uint2 keys = *reinterpret_cast<const uint2*>(rope + 8 * n * kTileRowBytes);
      mma_bf16(four_at(scores, 4 * n), queries_[kSteps], keys.x, keys.y);
    }
  }

  /// The tile's first `count` rows are real.
  __device__ void attend_to_tile(const uint8_t* tile, int count, bool is_first) {
    Scores scores = {};
    score(tile, scores);
    sum_over_runs(scores);
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) scores[i] *= norms_[i / 2 % 2];
#pragma unroll
    for (int i = 0; i < kLaneScores && count < kTileRows; ++i) {
      if (i / 4 * 8 + i % 2 * 4 + lane() % 4 >= count) scores[i] = -INFINITY;
    }
    if (is_first) {
      softmax_.start(scores, a_.log2_scale);
    } else if (softmax_.update(scores, a_.log2_scale)) {
      softmax_.rescale(sums_);
    }
    const int place =
        2 * run() * kSubtileBytes + swizzled(lane() / 8 % 2 * 8 + row_of(lane() % 8), lane() / 16);
#pragma unroll
    for (int k = 0; k < kTileRows / 16; ++k) {
      const uint4 probabilities = as_operand(scores + 8 * k);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint4 values = ldmatrix<true>(shared_address(tile) + (place ^ i % 4 * 32) +
                                            i / 4 * kSubtileBytes + 16 * k * kTileRowBytes);
        mma_bf16(four_at(sums_, 8 * i), probabilities, values.x, values.y);
        mma_bf16(four_at(sums_, 8 * i + 4), probabilities, values.z, values.w);
      }
    }
  }

  __device__ void store(const Task& task) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      // Only one of the four warps records a partial's softmax.
      const int head = task.partial >= 0 && run() != 0 ? a_.heads : head_of(which);
      softmax_.correction[which] =
          end_softmax(a_, task.partial, head, softmax_.reference[which], softmax_.total(which));
    }
    softmax_.rescale(sums_);
    ResultRun<0, kScaleBlock / 2>(sums_, head_of(0), run()).store(a_, task.token, task.partial);
  }

  const Arguments& a_;
  Shared<kGroups>& shared_;
  Gather gather_;
  uint4 queries_[kSteps + 1];  // The last step is the warp's quarter of the rope channels.
  float norms_[2];
  flash::LazySoftmax softmax_;
  float sums_[kScaleBlock / 2];
};

template <int kGroups>
__global__ void __launch_bounds__(kGroups* kWarpgroup, 2 / kGroups)
    mma_sparse_attention_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  __shared__ Task task;
  prefetch_arguments(a);
  __syncthreads();
  pdl_wait();
  Scheduler<kTileRows> scheduler;
  if (threadIdx.x < kWarp) scheduler.start(a);
  Warp<kGroups> warp(a, *reinterpret_cast<Shared<kGroups>*>(memory));
  for (;;) {
    if (threadIdx.x == 0) task = scheduler.next(a);
    __syncthreads();
    if (task.token < 0) return;
    warp.attend(task);
    __syncthreads();
  }
}

template <int kGroups>
void launch_groups(const Queue& queue, const SparseAttention& op, void* scratch) {
  const BlockShape block{
      .heads = kGroups * kGroupHeads, .least_share = kGroups, .blocks_per_sm = 2 / kGroups};
  const Arguments a = arguments_of(queue, op, block, scratch);
  launch(queue, mma_sparse_attention_kernel<kGroups>,
         {.blocks = a.schedule.blocks(),
          .threads = kGroups * kWarpgroup,
          .shared_bytes = sizeof(Shared<kGroups>)},
         a);
  combine(queue, a);
}

}  // namespace

void sparse_attention_portable(const Queue& queue, const SparseAttention& op, void* scratch) {
  // Two warpgroups in a block share its rows, but a few tokens are better spread over more SMs.
  const int64_t groups = ceil_div(op.queries.size(1) / kChannels, kGroupHeads);
  const bool shares_rows = groups > 1 && 8 * op.queries.size(0) * groups > queue.sm_count;
  shares_rows ? launch_groups<2>(queue, op, scratch) : launch_groups<1>(queue, op, scratch);
}

}  // namespace shunter::cuda
