// MLA for decode and prefill. All heads read the same cache, so a task is 64 rows of (token, head). Each SM
// has one persistent block: a producer thread, or for FP8 a warpgroup, loads pages, one consumer warpgroup
// computes the softmax, and it and a second each do P V for half of the channels.

#include "ops/cuda/attention/mla/mla_tasks.cuh"
#include "ops/cuda/attention/sm90_attention.cuh"

namespace shunter::cuda {
namespace {

using namespace mla_tasks;

constexpr int kSubtileBytes = kPageTokens * kTileRowBytes;  // 64 channels of a page, or of a task's queries.
constexpr int kLatentSubtiles = kMlaLatentDim / 64;
constexpr int kSubtiles = kLatentSubtiles + 1;  // The last has the rope channels.
constexpr int kStages = 2;
static_assert(kTaskRows == kPageTokens && kMlaRopeDim == 64);

struct Arguments {
  CUtensorMap queries[2];  // The latent part, then the rope part.
  CUtensorMap cache[2];
  const Fp8* latent_codes;  // It replaces the cache's first map if the latents are FP8.
  Attention attention;
  Partial* partials;  // [blocks][2]: for the ranges that the start and the end of a block's share split.
  volatile int* abort_flag;
};

/// A page's probabilities, as the first consumer's threads hand them to the same threads of the second.
struct Handover {
  uint4 probs[kPageTokens / 16][kWarpgroup];
  float4 corrections_and_totals[kWarpgroup];
};

struct Shared {
  uint8_t queries[kSubtiles * kSubtileBytes];
  uint8_t pages[kStages][kSubtiles * kSubtileBytes];
  Handover handover;
  Pipeline<1> query_pipe;
  Pipeline<kStages> page_pipe;
  Pipeline<1> handover_pipe;
};

__device__ void load_rows(uint8_t* to, const CUtensorMap (&maps)[2], int row, int matrix, Mbarrier& full) {
  full.arrive_expect_tx(kSubtiles * kSubtileBytes);
  for (int subtile = 0; subtile < kLatentSubtiles; ++subtile)
    tma_load(to + subtile * kSubtileBytes, maps[0], {subtile * kTileRowBytes, row, matrix}, full);
  tma_load(to + kLatentSubtiles * kSubtileBytes, maps[1], {0, row, matrix}, full);
}

__device__ void load_queries(const Arguments& a, Shared& shared, const Task& task, uint32_t query_iter) {
  load_rows(shared.queries, a.queries, task.span.first_token * a.attention.heads + task.first_row, 0,
            shared.query_pipe.producer_acquire(query_iter, a.abort_flag));
}

/// Padding has no page, and all of whichever it is given is masked.
__device__ int page_number(const Arguments& a, const Task& task, int page) {
  return task.span.length == 0 ? 0 : a.attention.pages[task.span.first_page + page];
}

template <typename Scheduler>
__device__ void load_tasks(const Arguments& a, Shared& shared) {
  uint32_t query_iter = 0;
  uint32_t iter = 0;
  Scheduler scheduler(a.attention, a.partials);
  for (Task task; scheduler.next(a.attention, task); __syncwarp()) {
    for (int page = task.first_page; threadIdx.x == 0 && page < task.end_page; ++page, ++iter) {
      const int number = page_number(a, task, page);
      load_rows(shared.pages[iter % kStages], a.cache, 0, number,
                shared.page_pipe.producer_acquire(iter, a.abort_flag));
      if (page == task.first_page) load_queries(a, shared, task, query_iter++);
    }
  }
}

/// As `load_tasks`, but the whole warpgroup dequantises the latents. TMA still loads the rest.
template <typename Scheduler>
__device__ void dequantize_tasks(const Arguments& a, Shared& shared) {
  constexpr int kPageBytes = kPageTokens * kMlaLatentDim;
  constexpr int kPagesAhead = 2;
  uint32_t query_iter = 0;
  uint32_t iter = 0;
  Scheduler scheduler(a.attention, a.partials);
  for (Task task; scheduler.next(a.attention, task);) {
    const auto codes_of = [&](int page) {
      return a.latent_codes + int64_t{page_number(a, task, page)} * kPageBytes;
    };
    for (int page = task.first_page; page < task.end_page; ++page, ++iter) {
      Fp8Page<kLatentSubtiles> latents;
      latents.load(codes_of(page), kMlaLatentDim);
      if (threadIdx.x == kWarp && page + kPagesAhead < task.end_page)
        prefetch_to_l2(codes_of(page + kPagesAhead), kPageBytes);
      uint8_t* to = shared.pages[iter % kStages];
      Mbarrier& full = shared.page_pipe.producer_acquire(iter, a.abort_flag);
      if (threadIdx.x == 0) {
        full.arrive_expect_tx(kSubtileBytes);
        tma_load(to + kLatentSubtiles * kSubtileBytes, a.cache[1], {0, 0, page_number(a, task, page)}, full);
      }
      __syncwarp();
      latents.store(to, kSubtileBytes);
      fence_proxy_async();
      full.arrive();
      if (threadIdx.x == 0 && page == task.first_page) load_queries(a, shared, task, query_iter++);
      __syncwarp();
    }
  }
}

/// One consumer warpgroup. That of half 0 also computes the softmax.
template <int kHalf>
class Consumer {
 public:
  __device__ Consumer(const Arguments& a, Shared& shared) : a_(a), shared_(shared) {}

  template <typename Scheduler>
  __device__ void run() {
    Scheduler scheduler(a_.attention, a_.partials);
    for (Task task; __all_sync(kAllLanes, scheduler.next(a_.attention, task)); ++query_iter_) attend(task);
  }

 private:
  using Probs = uint4[kPageTokens / 16];
  using Sums = float[2][64];  // Two runs of 128 channels.

  __device__ static int thread() { return threadIdx.x % kWarpgroup; }
  /// One of this thread's two rows, counted from the task's first.
  __device__ static int row_of(int which) { return thread() / kWarp * 16 + thread() % kWarp / 4 + 8 * which; }

  __device__ void attend(const Task& task) {
    const int pages = __shfl_sync(kAllLanes, task.end_page - task.first_page, 0);
    OnlineSoftmax softmax;
    float2 totals{};
    Sums sums = {};
    if (kHalf == 0) shared_.query_pipe.consumer_wait(query_iter_, a_.abort_flag);
    for (int i = 0; i < pages; ++i, ++iter_) {
      const int first_key = (task.first_page + i) * kPageTokens;
      Probs probs;
      shared_.page_pipe.consumer_wait(iter_, a_.abort_flag);
      if constexpr (kHalf == 0) {
        score(task, first_key, softmax, probs);
        if (i == pages - 1) {
          shared_.query_pipe.consumer_release(query_iter_);
          totals = {softmax.total(0), softmax.total(1)};
        }
        hand_over(probs, softmax, totals);
      } else {
        take_over(probs, softmax, totals);
      }
      clear_values_from(task.span.length - first_key);
      add_values(sums, probs, softmax);
    }
    store(task, sums, softmax, totals);
  }

  __device__ void score(const Task& task, int first_key, OnlineSoftmax& softmax, Probs& probs) {
    const WgmmaOperand queries(shared_.queries);
    const WgmmaOperand keys(shared_.pages[iter_ % kStages]);
    float scores[kPageTokens / 2];
    issue_qk<kSubtiles, kSubtileBytes, kSubtileBytes>(scores, queries, keys);
    wgmma_wait<0>();
    fence_registers(scores);

    const int first_position = task.span.length - task.span.token_count;
    if (first_key + kPageTokens - 1 > first_position + task.first_row / a_.attention.heads) {
      const auto last_visible = [&](int which) {
        return first_position + (task.first_row + row_of(which)) / a_.attention.heads - first_key -
               thread() % 4 * 2;
      };
      const int limits[] = {last_visible(0), last_visible(1)};
#pragma unroll
      for (int i = 0; i < kPageTokens / 2; ++i) {
        if (i / 4 * 8 + i % 2 > limits[i / 2 % 2]) scores[i] = -INFINITY;
      }
    }
    softmax.update(scores, a_.attention.log2_scale);
    pack_probs(scores, probs);
  }

  __device__ void hand_over(const Probs& probs, const OnlineSoftmax& softmax, float2 totals) {
    Mbarrier& full = shared_.handover_pipe.producer_acquire(iter_, a_.abort_flag);
#pragma unroll
    for (int i = 0; i < kPageTokens / 16; ++i) shared_.handover.probs[i][thread()] = probs[i];
    shared_.handover.corrections_and_totals[thread()] = {softmax.correction[0], softmax.correction[1],
                                                         totals.x, totals.y};
    full.arrive();
  }

  __device__ void take_over(Probs& probs, OnlineSoftmax& softmax, float2& totals) {
    shared_.handover_pipe.consumer_wait(iter_, a_.abort_flag);
#pragma unroll
    for (int i = 0; i < kPageTokens / 16; ++i) probs[i] = shared_.handover.probs[i][thread()];
    const float4 given = shared_.handover.corrections_and_totals[thread()];
    shared_.handover_pipe.consumer_release(iter_);
    softmax.correction[0] = given.x;
    softmax.correction[1] = given.y;
    totals = {given.z, given.w};
  }

  __device__ uint8_t* own_subtiles() const {
    return shared_.pages[iter_ % kStages] + kHalf * kLatentSubtiles / 2 * kSubtileBytes;
  }

  __device__ void clear_values_from(int first_row) const {
    if (first_row >= kPageTokens) return;
    named_barrier_sync<kWarpgroup>(1 + kHalf);  // The other warps may still be reading the page as keys.
    zero_rows_from<kLatentSubtiles / 2, kSubtileBytes>(own_subtiles(), first_row);
    named_barrier_sync<kWarpgroup>(1 + kHalf);
  }

  __device__ void add_values(Sums& sums, const Probs& probs, const OnlineSoftmax& softmax) {
    const WgmmaOperand values(own_subtiles(), kSubtileBytes);
    for (auto& run : sums) {
      softmax.rescale(run);
      fence_registers(run);
    }
    issue_pv<kSubtileBytes>(sums, probs, values);
    wgmma_wait<0>();
    for (auto& run : sums) fence_registers(run);
    shared_.page_pipe.consumer_release(iter_);
  }

  __device__ void store(const Task& task, const Sums& sums, const OnlineSoftmax& softmax,
                        float2 totals) const {
    const int heads = a_.attention.heads;
    const int first_column = kHalf * kMlaLatentDim / 2 + thread() % 4 * 2;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int row = row_of(which);
      if (task.first_row + row >= task.span.token_count * heads) continue;
      const float total = which == 0 ? totals.x : totals.y;
      const auto pair = [&](int j) {
        return float2{sums[j / 16][j % 16 * 4 + 2 * which], sums[j / 16][j % 16 * 4 + 2 * which + 1]};
      };
      if (task.partial != nullptr) {
        if (first_column == 0) task.partial->peak_and_total[row] = {softmax.peak[which], total};
#pragma unroll
        for (int j = 0; j < 32; ++j)
          *reinterpret_cast<float2*>(&task.partial->sums[row][first_column + 8 * j]) = pair(j);
        continue;
      }
      const float inverse = __frcp_rn(fmaxf(total, 1e-30F));
      Bf16* out =
          a_.attention.out + (int64_t{task.span.first_token} * heads + task.first_row + row) * kMlaLatentDim;
#pragma unroll
      for (int j = 0; j < 32; ++j)
        *reinterpret_cast<uint32_t*>(out + first_column + 8 * j) =
            pack_bf16(pair(j).x * inverse, pair(j).y * inverse);
    }
  }

  const Arguments& a_;
  Shared& shared_;
  uint32_t query_iter_ = 0;
  uint32_t iter_ = 0;
};

template <typename Scheduler, bool kFp8>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) sm90_mla_kernel(const __grid_constant__ Arguments a) {
  constexpr int kConsumerRegisters = kFp8 ? 208 : 232;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    constexpr int kWarps = kWarpgroup / kWarp;
    shared.query_pipe.init(1, kWarps);
    shared.page_pipe.init(kFp8 ? 1 + kWarpgroup : 1, 2 * kWarps);
    shared.handover_pipe.init(kWarpgroup, kWarps);
  }
  __syncthreads();
  pdl_wait();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<kFp8 ? 88 : 40>();
    if constexpr (kFp8) {
      dequantize_tasks<Scheduler>(a, shared);
    } else if (threadIdx.x < kWarp) {
      load_tasks<Scheduler>(a, shared);
    }
  } else if (warpgroup == 1) {
    grow_registers<kConsumerRegisters>();
    Consumer<0>(a, shared).run<Scheduler>();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer<1>(a, shared).run<Scheduler>();
  }
}

/// Describes a dense tensor as matrices of `rows` rows of `width` channels.
CUtensorMap map_of(const Tensor& tensor, int64_t rows, int64_t width) {
  return tma_descriptor({tensor.data(), 2 * width, 2 * width, rows, tensor.shape().elements() / width / rows},
                        kTaskRows);
}

}  // namespace

void mla(const Queue& queue, const Mla& op, void* scratch) {
  const Batch& batch = op.batch;
  const int64_t rows = op.queries.shape().elements() / kMlaLatentDim;
  const bool fp8 = op.cache.latents.dtype() == DType::kFP8;
  Arguments a{
      .queries = {map_of(op.queries, rows, kMlaLatentDim), map_of(op.rope_queries, rows, kMlaRopeDim)},
      .cache = {fp8 ? CUtensorMap{} : map_of(op.cache.latents, kPageTokens, kMlaLatentDim),
                map_of(op.cache.rope_keys, kPageTokens, kMlaRopeDim)},
      .latent_codes = op.cache.latents.data<Fp8>(),
      .attention = Attention::of(as_gqa(op), kTaskRows),
      .partials = static_cast<Partial*>(scratch),
      .abort_flag = queue.abort_flag};
  const Grid grid{.blocks = dim3(queue.sm_count), .threads = 3 * kWarpgroup, .shared_bytes = sizeof(Shared)};
  if (batch.decode_count > 0) {
    launch(queue, fp8 ? sm90_mla_kernel<DecodeScheduler, true> : sm90_mla_kernel<DecodeScheduler, false>,
           grid, a);
    mla_combine(queue, op, scratch);
  }
  a.attention = a.attention.prefill_spans(batch);
  if (a.attention.span_count > 0)
    launch(queue, fp8 ? sm90_mla_kernel<PrefillScheduler, true> : sm90_mla_kernel<PrefillScheduler, false>,
           grid, a);
}

}  // namespace shunter::cuda
