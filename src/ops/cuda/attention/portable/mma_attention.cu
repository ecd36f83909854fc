// GQA prefill and MLA on mma.sync, which every supported GPU has. A block takes 64 rows of (token, query
// head) of one KV head through its pages, one at a time in shared memory.

#include "ops/cuda/attention/mla/mla_tasks.cuh"
#include "ops/cuda/ptx/mma_tiles.cuh"

namespace shunter::cuda {
namespace {

using namespace mla_tasks;

constexpr int kRowWarps = kTaskRows / kBlock;
constexpr int kMaxWarpChannels = 256;  // A warp has registers for no more accumulators.

/// In MLA, `keys` are the latents and `values` the rope keys. The other two fields are only for MLA.
struct Arguments : AttentionInputs {
  const Bf16* rope_queries;
  Schedule schedule;
};

template <int kDim, typename CacheElement>
struct Layout {
  using Element = CacheElement;
  static constexpr int kChannels = kDim;
  static constexpr bool kMla = kDim == kMlaLatentDim;
  static constexpr int kWarpChannels = std::min(kChannels, kMaxWarpChannels);
  /// Warps that share rows each compute all their scores, and sum a part of the channels.
  static constexpr int kThreads = kRowWarps * kChannels / kWarpChannels * kWarp;
  static constexpr int kOtherChannels = kMla ? kMlaRopeDim : kChannels;

  struct Shared {
    SharedTile<kTaskRows, kChannels> queries;
    SharedTile<kPageTokens, kChannels> keys;
    SharedTile<kPageTokens, kOtherChannels> values;  // In MLA, the rope keys.
    SharedTile<kMla ? kTaskRows : 1, kMlaRopeDim> rope_queries;
  };
};

__device__ uint4 load_as_bf16(const Bf16* from) { return load_16_bytes(from); }
__device__ uint4 load_as_bf16(const Fp8* from) {
  const uint2 codes = stream_8_elements(from);
  return bf16_half_of({codes.x, codes.y, 0, 0}, 0);
}

/// Rows from `count` on become zero.
template <int kThreads, int kRows, int kColumns, typename RowAt>
__device__ void fill(SharedTile<kRows, kColumns>& tile, int count, const RowAt& row_at) {
  constexpr int kVectors = kColumns / Float8::kSize;
#pragma unroll 4
  for (int i = threadIdx.x; i < kRows * kVectors; i += kThreads) {
    const int row = i / kVectors;
    tile.vector(row, i % kVectors) =
        row < count ? load_as_bf16(row_at(row) + i % kVectors * Float8::kSize) : uint4{};
  }
}

template <int kColumns>
__device__ void add_scores(Fragment (&scores)[kPageTokens / kBlock], SharedTile<kTaskRows, kColumns>& queries,
                           SharedTile<kPageTokens, kColumns>& keys) {
#pragma unroll 2
  for (int column = 0; column < kColumns / kBlock; ++column) {
    const uint4 query = queries.operand(threadIdx.x / kWarp % kRowWarps, column);
#pragma unroll
    for (int block = 0; block < kPageTokens / kBlock; ++block)
      scores[block].add_product(query, keys.operand(block, column));
  }
}

template <typename L>
class Block {
 public:
  __device__ Block(const Arguments& a, const Task& task, typename L::Shared& shared)
      : a_(a), task_(task), shared_(shared), group_(a.attention.heads / a.attention.kv_heads) {}

  __device__ void attend() {
    __syncthreads();  // The last task's tiles have been read.
    fetch_queries();
    for (int page = task_.first_page; page < task_.end_page; ++page) {
      if (page > task_.first_page) __syncthreads();
      fetch_page(page);
      __syncthreads();
      add_page(page);
    }
    store();
  }

 private:
  [[nodiscard]] __device__ int row_count() const { return task_.span.token_count * group_ - task_.first_row; }
  /// One of a lane's two rows.
  __device__ static int row_of(int which) {
    return threadIdx.x / kWarp % kRowWarps * kBlock + Fragment::row(2 * which);
  }
  __device__ static int first_channel() { return threadIdx.x / kWarp / kRowWarps * L::kWarpChannels; }
  /// The row's token, counted from the span's first.
  [[nodiscard]] __device__ int token_of(int row) const { return (task_.first_row + row) / group_; }
  [[nodiscard]] __device__ int head_of(int row) const {
    return blockIdx.y * group_ + (task_.first_row + row) % group_;
  }
  /// The row's index among all (token, head) of the step.
  [[nodiscard]] __device__ int64_t index_of(int row) const {
    return int64_t{task_.span.first_token + token_of(row)} * a_.attention.heads + head_of(row);
  }

  __device__ void fetch_queries() {
    fill<L::kThreads>(shared_.queries, row_count(), [&](int row) {
      return a_.queries + (task_.span.first_token + token_of(row)) * a_.query_stride +
             head_of(row) * L::kChannels;
    });
    if constexpr (L::kMla) {
      fill<L::kThreads>(shared_.rope_queries, row_count(),
                        [&](int row) { return a_.rope_queries + index_of(row) * kMlaRopeDim; });
    }
  }

  __device__ void fetch_page(int page) {
    using Other = std::conditional_t<L::kMla, Bf16, typename L::Element>;
    const int64_t first = cache_row(a_.attention, task_.span, blockIdx.y, page);
    const int count = task_.span.length - page * kPageTokens;
    fill<L::kThreads>(shared_.keys, count, [&](int row) {
      return static_cast<const typename L::Element*>(a_.keys) + (first + row) * L::kChannels;
    });
    fill<L::kThreads>(shared_.values, count, [&](int row) {
      return static_cast<const Other*>(a_.values) + (first + row) * L::kOtherChannels;
    });
  }

  __device__ void add_page(int page) {
    Fragment products[kPageTokens / kBlock];
    add_scores(products, shared_.queries, shared_.keys);
    if constexpr (L::kMla) add_scores(products, shared_.rope_queries, shared_.values);

    const int before = task_.span.length - task_.span.token_count - page * kPageTokens;
    const int last_seen[2] = {before + token_of(row_of(0)), before + token_of(row_of(1))};
    float scores[kPageTokens / 2];
#pragma unroll
    for (int block = 0; block < kPageTokens / kBlock; ++block) {
      products[block].for_each([&](float product, int half, int i) {
        const bool visible =
            block * kBlock + Fragment::column(half, i) <= last_seen[i / 2] && task_.span.length > 0;
        scores[8 * block + 4 * half + i] = visible ? product : -INFINITY;
      });
    }
    softmax_.update(scores, a_.attention.log2_scale);

#pragma unroll
    for (int column = 0; column < L::kWarpChannels / kBlock; ++column) {
      for (auto& half : sums_[column].at) softmax_.rescale(half);
#pragma unroll
      for (int block = 0; block < kPageTokens / kBlock; ++block) {
        const int at = first_channel() / kBlock + column;
        sums_[column].add_product(as_operand(scores + 8 * block),
                                  L::kMla ? shared_.keys.transposed_operand(block, at)
                                          : shared_.values.transposed_operand(block, at));
      }
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int row = row_of(which);
      const float total = softmax_.total(which);
      if (row >= row_count()) continue;
      const bool is_split = L::kMla && task_.partial != nullptr;
      if (is_split && first_channel() + Fragment::column(0, 0) == 0)
        task_.partial->peak_and_total[row] = {softmax_.peak[which], total};
      const float inverse = total == 0 ? 0 : 1 / total;
      Bf16* const out = a_.attention.out + index_of(row) * L::kChannels;
#pragma unroll
      for (int i = 0; i < L::kWarpChannels / kBlock; ++i) {
        const int channel = first_channel() + i * kBlock;
        const float* low = sums_[i].at[0] + 2 * which;
        const float* high = sums_[i].at[1] + 2 * which;
        if (is_split) {
          task_.partial->sums[row][channel / 4 + threadIdx.x % 4] = {low[0], low[1], high[0], high[1]};
        } else {
          auto* pairs = reinterpret_cast<uint32_t*>(out + channel) + threadIdx.x % 4;
          pairs[0] = pack_bf16(low[0] * inverse, low[1] * inverse);
          pairs[4] = pack_bf16(high[0] * inverse, high[1] * inverse);
        }
      }
    }
  }

  const Arguments& a_;
  const Task& task_;
  typename L::Shared& shared_;
  int group_;
  OnlineSoftmax softmax_;
  Fragment sums_[L::kWarpChannels / kBlock];
};

// Blocks: y over KV heads, and the rest as the scheduler has them.
template <typename L, typename Scheduler>
__global__ void __launch_bounds__(L::kThreads) mma_attention_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ uint4 memory[];
  Scheduler scheduler;
  scheduler.start(a.attention, a.schedule);
  for (Task task; scheduler.next(a.attention, a.schedule, task);)
    Block<L>(a, task, *reinterpret_cast<typename L::Shared*>(memory)).attend();
}

template <typename L, typename Scheduler>
void launch_attention(const Queue& queue, dim3 blocks, const Arguments& a) {
  launch(queue, mma_attention_kernel<L, Scheduler>,
         {.blocks = blocks, .threads = L::kThreads, .shared_bytes = sizeof(typename L::Shared)}, a);
}

/// Enough blocks for one task each.
dim3 prefill_blocks(const Attention& a, const Batch& batch) {
  const int tokens = batch.token_count - batch.decode_count * batch.decode_width;
  return dim3(a.span_count + tokens * (a.heads / a.kv_heads) / kTaskRows, a.kv_heads);
}

template <typename Element>
void launch_mla(const Queue& queue, const Mla& op, void* scratch) {
  using L = Layout<kMlaLatentDim, Element>;
  Arguments a{AttentionInputs::of(as_gqa(op), kTaskRows), op.rope_queries.data<Bf16>()};
  for_each_schedule(op, queue.sm_count, scratch, [&](const Attention& attention, const Schedule& schedule) {
    a.attention = attention;
    a.schedule = schedule;
    launch_attention<L, SplitKvScheduler>(queue, schedule.blocks(), a);
    combine(queue, schedule);
  });
}

}  // namespace

void gqa_prefill_portable(const Queue& queue, const Gqa& op) {
  Arguments a{AttentionInputs::of(op, kTaskRows)};
  a.attention = a.attention.prefill_spans(op.batch);
  with_format_of(op.cache, [&]<int kHeadDim, typename Element>() {
    launch_attention<Layout<kHeadDim, Element>, PrefillScheduler>(queue,
                                                                  prefill_blocks(a.attention, op.batch), a);
  });
}

void mla_portable(const Queue& queue, const Mla& op, void* scratch) {
  op.cache.latents.dtype() == DType::kFP8 ? launch_mla<Fp8>(queue, op, scratch)
                                          : launch_mla<Bf16>(queue, op, scratch);
}

}  // namespace shunter::cuda
