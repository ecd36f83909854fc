#pragma once

#include <algorithm>

#include "ops/cuda/attention/prefill/lazy_softmax.cuh"
#include "ops/cuda/attention/prefill/prefill_tasks.cuh"
#include "ops/cuda/attention/sm90_attention.cuh"

// Causal attention for prefill, scheduled like FlashAttention-3. Each SM has one persistent block: a producer
// loads tiles, and two consumer warpgroups take 64 queries of one head each. A consumer's softmax overlaps
// its own P V, and the two ping-pong on the tensor cores.
//
// A `Problem` derives from `Arguments`, and says where keys and values come from and where results go:
//   kKeySubtiles, kValueSubtiles  the head sizes, in units of 64 channels
//   kKeyTokens                    the keys in a tile
//   kLoaders                      the threads that load a tile: one, or the producer warpgroup
//   kProducerRegisters            what the producer keeps, of the registers that it shares with the consumers
//   kQueriesInRegisters           whether the consumers have room for them
//   kRotatesQueries               whether the queries must pass through `rotate_queries`
//   kClearsValues                 whether rows past the last key may hold NaN
//   kHasMasks                     whether `masks_of` and `load_masks` take the place of the causal mask
//   load_keys, load_values, rotate_queries, finish
namespace shunter::cuda::flash {

inline constexpr int kQuerySubtileBytes = kQueryTokens * kTileRowBytes;
inline constexpr int kStages = 2;
inline constexpr int kConsumerWarps = 8;
inline constexpr int kRotatingThreads = kWarpgroup - kWarp;  // The producer's warps that load nothing.

struct Arguments {
  static constexpr bool kHasMasks = false;

  CUtensorMap queries;
  Attention attention;
  KeyRange range;
  uint8_t* out;
  float* out_scales;  // Null if `out` is BF16, and not FP8.
  volatile int* abort_flag;

  static Arguments of(const Queue& queue, const Attention& attention, const Tensor& queries,
                      const Matrix& out, const KeyRange& range = {}) {
    const MatrixStack rows{queries.data(), queries.size(1) * 2, queries.stride(0) * 2, queries.size(0)};
    return {tma_descriptor(rows, kQueryTokens), attention,       range, out.values.data<uint8_t>(),
            out.scales.data<float>(),           queue.abort_flag};
  }
};

/// The stage of a pipeline that a producer is to fill next.
struct Stage {
  Pipeline<kStages>& pipe;
  uint32_t iter;
  uint8_t* tile;

  __device__ Mbarrier& acquire(const Arguments& a) const { return pipe.producer_acquire(iter, a.abort_flag); }
};

template <typename Problem>
struct Shared {
  static constexpr int kSubtileBytes = Problem::kKeyTokens * kTileRowBytes;
  uint8_t queries[Problem::kKeySubtiles * kQuerySubtileBytes];
  uint8_t keys[kStages][Problem::kKeySubtiles * kSubtileBytes];
  uint8_t values[kStages][Problem::kValueSubtiles * kSubtileBytes];
  RowStaging staging[kConsumerWarps];
  Pipeline<1> query_pipe;
  Pipeline<kStages> key_pipe;
  Pipeline<kStages> value_pipe;
  Mbarrier queries_rotated;
};

template <typename Problem>
__device__ void load_tasks(const Problem& a, Shared<Problem>& shared) {
  uint32_t query_iter = 0;
  const auto load_queries = [&](const Task& task) {
    if (threadIdx.x == 0) {
      Mbarrier& full = shared.query_pipe.producer_acquire(query_iter, a.abort_flag);
      full.arrive_expect_tx(sizeof(shared.queries));
      for (int subtile = 0; subtile < Problem::kKeySubtiles; ++subtile) {
        tma_load(shared.queries + subtile * kQuerySubtileBytes, a.queries,
                 {(task.head * Problem::kKeySubtiles + subtile) * kTileRowBytes, task.first_token, 0}, full);
      }
    }
    if constexpr (Problem::kLoaders > 1) __syncwarp();
    ++query_iter;
  };
  const auto load_keys = [&](const Task& task, int tile, uint32_t iter) {
    a.load_keys(task, tile, {shared.key_pipe, iter, shared.keys[iter % kStages]});
  };

  TaskScheduler scheduler;
  Task next;
  bool has_next = scheduler.next(a.attention, a.range, next);
  if (has_next) load_queries(next);
  for (uint32_t iter = 0; has_next;) {
    const Task task = next;
    const int tiles = task.key_tiles(Problem::kKeyTokens);
    // Queries in registers leave their tile free for the next task's by the time that three tiles are loaded.
    const int next_queries_after = Problem::kQueriesInRegisters ? min(2, tiles - 1) : tiles - 1;
    load_keys(task, 0, iter);
    for (int tile = 0; tile < tiles; ++tile, ++iter) {
      if (tile + 1 < tiles) load_keys(task, tile + 1, iter + 1);
      a.load_values(task, tile, {shared.value_pipe, iter, shared.values[iter % kStages]});
      if (tile == next_queries_after && (has_next = scheduler.next(a.attention, a.range, next)))
        load_queries(next);
    }
  }
}

template <typename Problem>
__device__ void rotate_tasks(const Problem& a, Shared<Problem>& shared) {
  TaskScheduler scheduler;
  uint32_t iter = 0;
  for (Task task; scheduler.next(a.attention, a.range, task); ++iter) {
    shared.query_pipe.consumer_wait(iter, a.abort_flag);
    a.rotate_queries(task, shared.queries, threadIdx.x - kWarp);
    fence_proxy_async();
    shared.queries_rotated.arrive();
  }
}

/// A warp's 16 rows of a task's result, as `Problem::finish` gets them.
template <int kValueSubtiles>
struct Result {
  static constexpr int kRunSubtiles = std::min(kValueSubtiles, 2);  // The subtiles in one WGMMA of P V.
  using Sums = float[kValueSubtiles / kRunSubtiles][32 * kRunSubtiles];

  Sums& sums;
  const LazySoftmax& softmax;
  RowStaging& staging;

  /// The warp's first row within the task.
  __device__ static int first_row() { return (threadIdx.x - kWarpgroup) / kWarp * 16; }

  /// Stores the sums, after dividing each of the lane's two rows by its total, which is 0 for padding.
  __device__ void store(const Arguments& a, const Task& task, const float (&totals)[2]) const {
    const float inverse[] = {totals[0] == 0 ? 0 : __frcp_rn(totals[0]),
                             totals[1] == 0 ? 0 : __frcp_rn(totals[1])};
    if constexpr (kValueSubtiles >= 2) {
      if (a.out_scales != nullptr) return store_fp8(a, task, inverse);
    }
#pragma unroll
    for (int subtile = 0; subtile < kValueSubtiles; ++subtile) {
      const float* of_subtile = sums[subtile / kRunSubtiles] + subtile % kRunSubtiles * 32;
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        const float scale = inverse[i / 2 % 2];
        staging.pair<uint32_t>(i / 2 % 2, i / 4) =
            pack_bf16(of_subtile[i] * scale, of_subtile[i + 1] * scale);
      }
      flush<kValueSubtiles>(a, task, subtile);
    }
  }

 private:
  /// Each run of sums is one scale block.
  __device__ void store_fp8(const Arguments& a, const Task& task, const float (&inverse)[2]) const {
    constexpr int kRuns = kValueSubtiles / 2;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* pairs = sums[run] + 2 * half;
        float peak = 0;
#pragma unroll
        for (int j = 0; j < 16; ++j) peak = fmaxf(peak, fmaxf(fabsf(pairs[4 * j]), fabsf(pairs[4 * j + 1])));
        const float scale = fp8_scale_for(lanes_max<4>(peak) * inverse[half]);
        const float factor = __fdividef(inverse[half], scale);
#pragma unroll
        for (int j = 0; j < 16; ++j)
          staging.pair<uint16_t>(half, j) = pack_fp8(pairs[4 * j] * factor, pairs[4 * j + 1] * factor);
        const int row = first_row() + threadIdx.x % kWarp / 4 + 8 * half;
        if (row < task.token_count && threadIdx.x % 4 == 0)
          a.out_scales[((task.first_token + row) * a.attention.heads + task.head) * kRuns + run] = scale;
      }
      flush<kRuns>(a, task, run);
    }
  }

  /// Stores the staged rows as one of a head's `kParts` runs of 128 bytes.
  template <int kParts>
  __device__ void flush(const Arguments& a, const Task& task, int part) const {
    const int row_bytes = a.attention.heads * kParts * kTileRowBytes;
    uint8_t* out = a.out + int64_t{task.first_token + first_row()} * row_bytes +
                   (task.head * kParts + part) * kTileRowBytes;
    staging.flush([&](int row, int byte, const uint4& vector) {
      if (first_row() + row < task.token_count) store_16_bytes(out + row * row_bytes + byte, vector);
    });
  }
};

/// One consumer warpgroup, numbered 0 or 1.
template <typename Problem>
class Consumer {
 public:
  __device__ Consumer(const Problem& a, Shared<Problem>& shared, int index)
      : a_(a), shared_(shared), index_(index) {}

  __device__ void run() {
    TaskScheduler scheduler;
    Task task;
    if (!scheduler.next(a_.attention, a_.range, task)) return;
    if (index_ == 1) pass_turn();
    start_task(task);
    for (Task next;; task = next) {
      const int tiles = uniform(task.key_tiles(kKeys));
      int diagonal = diagonal_of(task);
      for (int tile = 1; tile < tiles; ++tile) attend_to_next_tile(diagonal -= kKeys);
      if constexpr (!kInRegisters) shared_.query_pipe.consumer_release(query_iter_++);
      const bool has_next = uniform(scheduler.next(a_.attention, a_.range, next));
      clear_values_from(task.key_count - (tiles - 1) * kKeys);
      if (kInRegisters && has_next) {
        switch_task(task, next);
        continue;
      }
      shared_.value_pipe.consumer_wait(iter_, a_.abort_flag);
      start_pv();
      finish_pv();
      finish_task(task, softmax_);
      if (!has_next) break;
      start_task(next);
    }
    if (index_ == 0) take_turn();
  }

 private:
  static constexpr bool kInRegisters = Problem::kQueriesInRegisters;
  static constexpr int kKeys = Problem::kKeyTokens;
  static constexpr int kSubtileBytes = Shared<Problem>::kSubtileBytes;
  static constexpr int kQuerySteps = Problem::kKeySubtiles * kTileRowBytes / kWgmmaBytes;
  using Output = Result<Problem::kValueSubtiles>;

  /// The last key that the warpgroup's first query may see.
  __device__ int diagonal_of(const Task& task) const { return uniform(task.first_position) + index_ * 64; }

  __device__ void start_task(const Task& task) {
    take_queries(task);
    load_masks();
    shared_.key_pipe.consumer_wait(iter_, a_.abort_flag);
    start_qk(iter_);
    wgmma_wait<0>();
    finish_qk(iter_, diagonal_of(task));
    softmax_.start(scores_, a_.attention.log2_scale);
    pack_probs(scores_, probs_);
  }

  /// Starts the next tile's Q K^T and this tile's P V, and waits for the first.
  __device__ void multiply(int diagonal) {
    load_masks();
    shared_.key_pipe.consumer_wait(iter_ + 1, a_.abort_flag);
    shared_.value_pipe.consumer_wait(iter_, a_.abort_flag);
    take_turn();
    start_qk(iter_ + 1);
    start_pv();
    pass_turn();
    wgmma_wait<1>();
    finish_qk(iter_ + 1, diagonal);
  }

  __device__ void attend_to_next_tile(int diagonal) {
    multiply(diagonal);
    if constexpr (Problem::kHasMasks) softmax_.start_late(scores_, a_.attention.log2_scale);
    const bool was_raised = softmax_.update(scores_, a_.attention.log2_scale);
    fence_registers(scores_);
    finish_pv();
    pack_probs(scores_, probs_);
    if (was_raised) [[unlikely]] {
#pragma unroll
      for (auto& run : sums_) softmax_.rescale(run);
    }
  }

  /// A task's last P V shares its turn with the next task's first Q K^T, so the tensor cores stay busy.
  __device__ void switch_task(const Task& task, const Task& next) {
    take_queries(next);
    multiply(diagonal_of(next));
    const LazySoftmax finished = softmax_;
    softmax_.start(scores_, a_.attention.log2_scale);
    fence_registers(scores_);
    finish_pv();
    pack_probs(scores_, probs_);
    finish_task(task, finished);
  }

  __device__ void finish_task(const Task& task, const LazySoftmax& softmax) {
    a_.finish(task, Output{sums_, softmax, shared_.staging[(threadIdx.x - kWarpgroup) / kWarp]});
#pragma unroll
    for (auto& run : sums_) {
#pragma unroll
      for (float& sum : run) sum = 0;
    }
  }

  __device__ void load_masks() {
    if constexpr (Problem::kHasMasks) a_.load_masks(next_masks_, masks_);
  }

  __device__ void take_queries(const Task& task) {
    if constexpr (Problem::kHasMasks) next_masks_ = a_.masks_of(task);
    shared_.query_pipe.consumer_wait(query_iter_, a_.abort_flag);
    if constexpr (Problem::kRotatesQueries) shared_.queries_rotated.wait(query_iter_ & 1, a_.abort_flag);
    if constexpr (kInRegisters) {
      const int lane = threadIdx.x % kWarp;
      const uint32_t tile = shared_address(shared_.queries);
#pragma unroll
      for (int step = 0; step < kQuerySteps; ++step) {
        queries_[step] = ldmatrix(tile + step / 4 * kQuerySubtileBytes +
                                  swizzled(Output::first_row() + lane % 16, step % 4 * 2 + lane / 16));
      }
      fence_proxy_async();  // Without it the release can overtake the loads, and TMA overwrite what they
                            // read.
      shared_.query_pipe.consumer_release(query_iter_++);
    }
  }

  __device__ void start_qk(uint32_t iter) {
    const WgmmaOperand keys(shared_.keys[iter % kStages]);
    if constexpr (kInRegisters) {
      wgmma_fence();
      wgmma_rs</*kNMajor=*/false, /*kAccumulates=*/false>(scores_, queries_[0], keys.at(0));
#pragma unroll
      for (int step = 1; step < kQuerySteps; ++step)
        wgmma_rs<false>(scores_, queries_[step], keys.at(step / 4 * kSubtileBytes + step % 4 * kWgmmaBytes));
      wgmma_commit();
    } else {
      const WgmmaOperand queries(shared_.queries + index_ * 64 * kTileRowBytes);
      issue_qk<Problem::kKeySubtiles, kQuerySubtileBytes, kSubtileBytes>(scores_, queries, keys);
    }
  }

  /// `diagonal` counts from the tile's first key.
  __device__ void finish_qk(uint32_t iter, int diagonal) {
    fence_registers(scores_);
    shared_.key_pipe.consumer_release(iter);
    if constexpr (Problem::kHasMasks) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
#pragma unroll
        for (int bit = 0; bit < kKeys / 4; ++bit) {
          if ((masks_[row] >> bit & 1) == 0) scores_[bit / 2 * 4 + 2 * row + bit % 2] = -INFINITY;
        }
      }
    }
    if (Problem::kHasMasks || diagonal >= kKeys - 1) return;
    const int lane = threadIdx.x % kWarp;
    const int last_visible = diagonal + threadIdx.x % kWarpgroup / kWarp * 16 + lane / 4 - lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last_visible) scores_[i] = -INFINITY;
    }
  }

  __device__ void start_pv() {
    const WgmmaOperand values(shared_.values[iter_ % kStages], kSubtileBytes);
#pragma unroll
    for (auto& run : sums_) fence_registers(run);
    issue_pv<kSubtileBytes>(sums_, probs_, values);
  }

  __device__ void finish_pv() {
    wgmma_wait<0>();
#pragma unroll
    for (auto& run : sums_) fence_registers(run);
    shared_.value_pipe.consumer_release(iter_++);
  }

  // The two warpgroups write the same zeros, so neither waits for the other.
  __device__ void clear_values_from(int first_row) {
    if (!Problem::kClearsValues || uniform(first_row) >= kKeys) return;
    shared_.value_pipe.consumer_wait(iter_, a_.abort_flag);
    zero_rows_from<Problem::kValueSubtiles, kSubtileBytes>(shared_.values[iter_ % kStages], first_row);
    named_barrier_sync<kWarpgroup>(3 + index_);
  }

  __device__ void take_turn() const { named_barrier_sync<2 * kWarpgroup>(1 + index_); }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - index_), "n"(2 * kWarpgroup) : "memory");
  }

  const Problem& a_;
  Shared<Problem>& shared_;
  int index_;
  uint32_t query_iter_ = 0;
  uint32_t iter_ = 0;  // It counts value tiles. Keys are one ahead.
  uint4 queries_[kInRegisters ? kQuerySteps : 1];
  float scores_[kKeys / 2];
  uint4 probs_[kKeys / 16];
  typename Output::Sums sums_ = {};
  LazySoftmax softmax_;
  uint32_t next_masks_;
  uint32_t masks_[2];  // For the lane's two rows, a bit for each of its scores.
};

template <typename Problem>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    sm90_flash_attention_kernel(const __grid_constant__ Problem a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<Problem>*>(memory);
  if (threadIdx.x == 0) {
    shared.queries_rotated.init(kRotatingThreads);
    shared.query_pipe.init(1, kConsumerWarps);
    shared.key_pipe.init(Problem::kLoaders, kConsumerWarps);
    shared.value_pipe.init(Problem::kLoaders, kConsumerWarps);
  }
  __syncthreads();
  pdl_wait();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<Problem::kProducerRegisters>();
    if (threadIdx.x < Problem::kLoaders) load_tasks(a, shared);
    if constexpr (Problem::kRotatesQueries) {
      if (threadIdx.x >= kWarp) rotate_tasks(a, shared);
    }
  } else {
    constexpr int kRegistersOfThreeThreads = 504;
    grow_registers<(kRegistersOfThreeThreads - Problem::kProducerRegisters) / 2>();
    Consumer<Problem>(a, shared, warpgroup - 1).run();
  }
}

/// `tokens` is that of all the problem's spans.
template <typename Problem>
void launch_attention(const Queue& queue, const Problem& problem, int tokens) {
  const int max_tiles = problem.attention.span_count + tokens / kQueryTokens;
  launch(queue, sm90_flash_attention_kernel<Problem>,
         {.blocks = dim3(std::min(max_tiles * problem.attention.heads, queue.sm_count)),
          .threads = 3 * kWarpgroup,
          .shared_bytes = sizeof(Shared<Problem>)},
         problem);
}

}  // namespace shunter::cuda::flash
