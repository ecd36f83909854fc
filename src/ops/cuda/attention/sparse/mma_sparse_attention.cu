// Sparse attention on `mma.sync`. Four warps take the same heads, and each has a quarter of the channels: of
// the queries, which it keeps in registers, and of the result. They add up their parts of the scores through
// shared memory, and each then does the whole softmax, so the probabilities stay in registers.

#include "ops/cuda/attention/prefill/lazy_softmax.cuh"
#include "ops/cuda/attention/sparse/sparse_gather.cuh"
#include "ops/cuda/attention/sparse/sparse_heads.cuh"

namespace shunter::cuda {
namespace {

using namespace sparse;

constexpr int kTileRows = 32;
constexpr int kSubtileBytes = kTileRows * kTileRowBytes;
constexpr int kStageBytes = (kChannels + kRopeChannels) / 64 * kSubtileBytes;
constexpr int kLaneScores = 16;  // In one step.

/// A block has `kWidth` warpgroups, and each takes `kWidth` sets of 16 heads.
template <int kWidth>
struct Shared {
  static constexpr int kStages = 2 * kWidth;

  uint8_t stages[kStages][kStageBytes];
  float4 parts[2][kWidth][kRuns][kLaneScores / 4][kWarp];  // Steps take turns.
};

template <int kWidth>
class Warp {
 public:
  static constexpr int kThreads = kWidth * kWarpgroup;
  static constexpr int kBlockHeads = kWidth * kWidth * 16;

  __device__ Warp(const Arguments& a, Shared<kWidth>& shared) : a_(a), shared_(shared) {}

  __device__ void attend(const Task& task) {
    constexpr int kStages = Shared<kWidth>::kStages;
    look_up(task, task.first);
    load_queries(task.token);
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch(task, task.first + i * kTileRows);
    norm_and_rotate(task.token);
    for (auto& set : sums_) {
      for (float& sum : set) sum = 0;
    }
    int first = task.first;
    do {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
      if (a_.is_fp8) Gather::dequantize(stage_of(first));
      __syncthreads();
      fetch(task, first + (kStages - 1) * kTileRows);
#pragma unroll 1
      for (int row = 0; row < kTileRows; row += kStepRows) {
        step(stage_of(first) + row * kTileRowBytes, task.lists[task.table_at(first)].end - first - row,
             first + row == task.first);
      }
      first += kTileRows;
    } while (first < task.end());
    store(task);
  }

 private:
  using Gather = RowGather<kTileRows, kThreads>;
  static constexpr int kStepRows = kTileRows / kWidth;
  static constexpr int kSetScores = kLaneScores / kWidth;
  static constexpr int kSteps = kScaleBlock / 16;  // Of `mma_bf16`, through a warp's channels.

  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int run() { return threadIdx.x / kWarp % kRuns; }
  __device__ static int group() { return threadIdx.x / kWarpgroup; }
  __device__ static int head_of(int set, int which) {
    return blockIdx.x * kBlockHeads + (group() * kWidth + set) * 16 + lane() / 4 + 8 * which;
  }
  /// The row that each of 8 columns of scores stands for. This order avoids bank conflicts in Q K.
  __device__ static int row_of(int column) { return column / 2 + column % 2 * 4; }

  __device__ uint8_t* stage_of(int first) const {
    return shared_.stages[static_cast<uint32_t>(first) / kTileRows % Shared<kWidth>::kStages];
  }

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
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  /// In each 32 channels a lane takes 8 consecutive ones, as it does of the keys.
  __device__ void load_queries(int token) {
#pragma unroll
    for (int set = 0; set < kWidth; ++set) {
      const int heads[] = {min(head_of(set, 0), a_.heads - 1), min(head_of(set, 1), a_.heads - 1)};
      const Bf16* from = a_.queries + token * a_.query_stride + run() * kScaleBlock + lane() % 4 * 8;
#pragma unroll
      for (int i = 0; i < kSteps / 2; ++i) {
        const uint4 upper = load_16_bytes(from + heads[0] * kChannels + 32 * i);
        const uint4 lower = load_16_bytes(from + heads[1] * kChannels + 32 * i);
        queries_[set][2 * i] = {upper.x, lower.x, upper.y, lower.y};
        queries_[set][2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
      }
      queries_[set][kSteps] = {};
      if (a_.rope_queries == nullptr) continue;
      const auto* rope =
          reinterpret_cast<const uint2*>(a_.rope_queries + int64_t{token} * a_.heads * kRopeChannels);
      const uint2 upper = rope[heads[0] * (kRopeChannels / 4) + run() * 4 + lane() % 4];
      const uint2 lower = rope[heads[1] * (kRopeChannels / 4) + run() * 4 + lane() % 4];
      queries_[set][kSteps] = {upper.x, lower.x, upper.y, lower.y};
    }
  }

  /// With no rope keys, the place of the rope queries holds the two heads' norms.
  __device__ void norm_and_rotate(int token) {
    if (a_.normalizes) {
      float squares[kWidth][kSetScores] = {};
#pragma unroll
      for (int i = 0; i < kWidth * kSteps; ++i)
        add_squares(squares[i / kSteps][0], squares[i / kSteps][1], queries_[i / kSteps][i % kSteps]);
      sum_over_runs(squares);
#pragma unroll
      for (int set = 0; set < kWidth; ++set) {
        queries_[set][kSteps].x = __float_as_uint(norm_of(a_, lanes_sum<4>(squares[set][0])));
        queries_[set][kSteps].y = __float_as_uint(norm_of(a_, lanes_sum<4>(squares[set][1])));
      }
    }
    if (a_.rotary == nullptr || run() != kRuns - 1) return;
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const int pair = i / 2 * 16 + lane() % 4 * 4 + i % 2 * 2;
      const float2 first = angle_of(a_, token, pair);
      const float2 second = angle_of(a_, token, pair + 1);
#pragma unroll
      for (int set = 0; set < kWidth; ++set) {
        uint4& q = queries_[set][kSteps / 2 + i];
        q = {rotated(q.x, first), rotated(q.y, first), rotated(q.z, second), rotated(q.w, second)};
      }
    }
  }

  /// The four warps add in the same order, so that they get the same bits.
  __device__ void sum_over_runs(float (&values)[kWidth][kSetScores]) {
    auto& parts = shared_.parts[turn_ ^= 1][group()];
    const auto four = [&](int i) { return &values[4 * i / kSetScores][4 * i % kSetScores]; };
#pragma unroll
    for (int i = 0; i < kLaneScores / 4; ++i)
      parts[run()][i][lane()] = {four(i)[0], four(i)[1], four(i)[2], four(i)[3]};
    named_barrier_sync<kWarpgroup>(1 + group());
#pragma unroll
    for (int i = 0; i < kLaneScores / 4; ++i) {
      float4 sum = parts[0][i][lane()];
#pragma unroll
      for (int from = 1; from < kRuns; ++from) {
        const float4 part = parts[from][i][lane()];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      four(i)[0] = sum.x, four(i)[1] = sum.y, four(i)[2] = sum.z, four(i)[3] = sum.w;
    }
  }

  template <int kCount>
  __device__ static float (&four_at(float (&values)[kCount], int first))[4] {
    return *reinterpret_cast<float(*)[4]>(values + first);
  }

  __device__ void score(const uint8_t* rows, float (&scores)[kWidth][kSetScores]) const {
    const int row = row_of(lane() / 4);
    const int place = 2 * run() * kSubtileBytes + swizzled(row, lane() % 4);
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
#pragma unroll
      for (int n = 0; n < kStepRows / 8; ++n) {
        const uint4 keys =
            load_16_bytes(rows + (place ^ i % 2 * 64) + i / 2 * kSubtileBytes + 8 * n * kTileRowBytes);
#pragma unroll
        for (int set = 0; set < kWidth; ++set) {
          mma_bf16(four_at(scores[set], 4 * n), queries_[set][2 * i], keys.x, keys.y);
          mma_bf16(four_at(scores[set], 4 * n), queries_[set][2 * i + 1], keys.z, keys.w);
        }
      }
    }
    if (a_.rope_keys == nullptr) return;
    const uint8_t* rope =
        rows + 8 * kSubtileBytes + swizzled(row, 2 * run() + lane() % 4 / 2) + lane() % 2 * 8;
#pragma unroll
    for (int n = 0; n < kStepRows / 8; ++n) {
      const uint2 keys = *reinterpret_cast<const uint2*>(rope + 8 * n * kTileRowBytes);
#pragma unroll
      for (int set = 0; set < kWidth; ++set)
        mma_bf16(four_at(scores[set], 4 * n), queries_[set][kSteps], keys.x, keys.y);
    }
  }

  /// Attends to kStepRows rows of a stage, of which the first `count` are real.
  __device__ void step(const uint8_t* rows, int count, bool is_first) {
    float scores[kWidth][kSetScores] = {};
    score(rows, scores);
    sum_over_runs(scores);
    uint4 probabilities[kWidth][kStepRows / 16];
#pragma unroll
    for (int set = 0; set < kWidth; ++set) {
#pragma unroll
      for (int i = 0; i < kSetScores && a_.normalizes; ++i)
        scores[set][i] *= __uint_as_float(word_of(queries_[set][kSteps], i / 2 % 2));
#pragma unroll
      for (int i = 0; i < kSetScores && count < kStepRows; ++i) {
        if (i / 4 * 8 + i % 2 * 4 + lane() % 4 >= count) scores[set][i] = -INFINITY;
      }
      if (is_first) {
        softmax_[set].start(scores[set], a_.log2_scale);
      } else if (softmax_[set].update(scores[set], a_.log2_scale)) {
        softmax_[set].rescale(sums_[set]);
      }
      pack_probs(scores[set], probabilities[set]);
    }
    const int place =
        2 * run() * kSubtileBytes + swizzled(lane() / 8 % 2 * 8 + row_of(lane() % 8), lane() / 16);
#pragma unroll
    for (int k = 0; k < kStepRows / 16; ++k) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint4 values = ldmatrix<true>(shared_address(rows) + (place ^ i % 4 * 32) +
                                            i / 4 * kSubtileBytes + 16 * k * kTileRowBytes);
#pragma unroll
        for (int set = 0; set < kWidth; ++set) {
          mma_bf16(four_at(sums_[set], 8 * i), probabilities[set][k], values.x, values.y);
          mma_bf16(four_at(sums_[set], 8 * i + 4), probabilities[set][k], values.z, values.w);
        }
      }
    }
  }

  __device__ void store(const Task& task) {
#pragma unroll
    for (int set = 0; set < kWidth; ++set) {
      flash::LazySoftmax& softmax = softmax_[set];
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        // Only one of the four warps records a partial's softmax.
        const int head = task.partial >= 0 && run() != 0 ? a_.heads : head_of(set, which);
        softmax.correction[which] =
            end_softmax(a_, task.partial, head, softmax.reference[which], softmax.total(which),
                        task.partial < 0 ? sink_of(a_, head) : 0);
      }
      softmax.rescale(sums_[set]);
      ResultRun<0, kScaleBlock / 2>(sums_[set], head_of(set, 0), run()).store(a_, task.token, task.partial);
    }
  }

  const Arguments& a_;
  Shared<kWidth>& shared_;
  Gather gather_;
  int turn_ = 0;
  uint4 queries_[kWidth][kSteps + 1];  // The last step is the warp's quarter of the rope channels.
  flash::LazySoftmax softmax_[kWidth];
  float sums_[kWidth][kScaleBlock / 2];
};

template <int kWidth>
__global__ void __launch_bounds__(Warp<kWidth>::kThreads)
    mma_sparse_attention_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  __shared__ Scheduler<kTileRows> scheduler;
  __shared__ Task task;
  prefetch_arguments(a);
  __syncthreads();
  pdl_wait();
  if (threadIdx.x < kWarp) {
    Scheduler<kTileRows> started;
    started.start(a);
    if (threadIdx.x == 0) scheduler = started;
  }
  Warp<kWidth> warp(a, *reinterpret_cast<Shared<kWidth>*>(memory));
  for (;;) {
    if (threadIdx.x == 0) task = scheduler.next(a);
    __syncthreads();
    if (task.token < 0) return;
    warp.attend(task);
    __syncthreads();
  }
}

template <int kWidth>
void launch_with_width(const Queue& queue, const SparseAttention& op, void* scratch) {
  const BlockShape block{
      .heads = Warp<kWidth>::kBlockHeads, .least_share = kWidth * kWidth, .blocks_per_sm = 2 / kWidth};
  const Arguments a = arguments_of(queue, op, block, scratch);
  launch(queue, mma_sparse_attention_kernel<kWidth>,
         {.blocks = a.schedule.blocks(),
          .threads = Warp<kWidth>::kThreads,
          .shared_bytes = sizeof(Shared<kWidth>)},
         a);
  combine(queue, a);
}

}  // namespace

void sparse_attention_portable(const Queue& queue, const SparseAttention& op, void* scratch) {
  const int64_t heads = op.queries.size(1) / kChannels;
  // Narrow blocks read each row more often, but spread few tokens over more SMs.
  const bool is_wide = heads > 32 && op.queries.size(0) * ceil_div(heads, kHeadsOnSm) * 16 > queue.sm_count;
  is_wide ? launch_with_width<2>(queue, op, scratch) : launch_with_width<1>(queue, op, scratch);
}

}  // namespace shunter::cuda
