// Attention over latents, for decode and for prefill. All heads read the same cache, so a task is 64 rows of
// (token, head). One persistent block an SM: a thread, or for FP8 a warpgroup, streams pages into shared
// memory, one warpgroup scores them, and it and a second each sum half of the channels.

#include "ops/cuda/attention/mla/mla_tasks.cuh"
#include "ops/cuda/attention/sm90_attention.cuh"

namespace shunter::cuda {
namespace {

using namespace latent;

constexpr int kPanelBytes = kPageTokens * kTileRowBytes;  // 64 channels of a page, or of a task's queries.
constexpr int kLatentPanels = kMlaLatentDim / 64;
constexpr int kPanels = kLatentPanels + 1;  // The last has the rotated channels.
constexpr int kStages = 2;
static_assert(kTaskRows == kPageTokens && kMlaRopeDim == 64);

struct Arguments {
  CUtensorMap queries[2];  // Latent, then rotated.
  CUtensorMap cache[2];
  const Fp8* latent_codes;  // In place of the cache's first map, if the latents are FP8.
  Attention attention;
  Partial* partials;  // [blocks][2]: of the stretches that the start and the end of a block's share cut.
  volatile int* abort_flag;
};

/// A page's weights as the scoring threads hold them, for the same threads of the other warpgroup.
struct Handover {
  uint4 weights[kPageTokens / 16][kWarpgroup];
  float4 corrections_and_totals[kWarpgroup];
};

struct Shared {
  uint8_t queries[kPanels * kPanelBytes];
  uint8_t pages[kStages][kPanels * kPanelBytes];
  Handover handover;
  Ring<1> query_ring;
  Ring<kStages> page_ring;
  Ring<1> handover_ring;
};

__device__ void load_rows(uint8_t* to, const CUtensorMap (&maps)[2], int row, int matrix, Barrier& filled) {
  filled.arrive_expecting(kPanels * kPanelBytes);
  for (int panel = 0; panel < kLatentPanels; ++panel)
    load_tile(to + panel * kPanelBytes, maps[0], {panel * kTileRowBytes, row, matrix}, filled);
  load_tile(to + kLatentPanels * kPanelBytes, maps[1], {0, row, matrix}, filled);
}

__device__ void load_queries(const Arguments& a, Shared& shared, const Task& task, uint32_t query_turn) {
  load_rows(shared.queries, a.queries, task.span.first_token * a.attention.heads + task.first_row, 0,
            shared.query_ring.claim(query_turn, a.abort_flag));
}

/// Padding has no page, and all of whichever it is given is masked.
__device__ int page_number(const Arguments& a, const Task& task, int page) {
  return task.span.length == 0 ? 0 : a.attention.pages[task.span.first_page + page];
}

template <typename Walk>
__device__ void load_tasks(const Arguments& a, Shared& shared) {
  uint32_t query_turn = 0;
  uint32_t turn = 0;
  Walk walk(a.attention, a.partials);
  for (Task task; walk.next(a.attention, task); __syncwarp()) {
    for (int page = task.first_page; threadIdx.x == 0 && page < task.end_page; ++page, ++turn) {
      const int number = page_number(a, task, page);
      load_rows(shared.pages[turn % kStages], a.cache, 0, number, shared.page_ring.claim(turn, a.abort_flag));
      if (page == task.first_page) load_queries(a, shared, task, query_turn++);
    }
  }
}

/// As `load_tasks`, but the whole warpgroup widens the latents. The copy engine still brings the rest.
template <typename Walk>
__device__ void widen_tasks(const Arguments& a, Shared& shared) {
  constexpr int kPageBytes = kPageTokens * kMlaLatentDim;
  constexpr int kPagesAhead = 2;
  uint32_t query_turn = 0;
  uint32_t turn = 0;
  Walk walk(a.attention, a.partials);
  for (Task task; walk.next(a.attention, task);) {
    const auto codes_of = [&](int page) {
      return a.latent_codes + int64_t{page_number(a, task, page)} * kPageBytes;
    };
    for (int page = task.first_page; page < task.end_page; ++page, ++turn) {
      Fp8Page<kLatentPanels> latents;
      latents.load(codes_of(page), kMlaLatentDim);
      if (threadIdx.x == kWarp && page + kPagesAhead < task.end_page)
        prefetch_to_l2(codes_of(page + kPagesAhead), kPageBytes);
      uint8_t* to = shared.pages[turn % kStages];
      Barrier& filled = shared.page_ring.claim(turn, a.abort_flag);
      if (threadIdx.x == 0) {
        filled.arrive_expecting(kPanelBytes);
        load_tile(to + kLatentPanels * kPanelBytes, a.cache[1], {0, 0, page_number(a, task, page)}, filled);
      }
      __syncwarp();
      latents.store(to, kPanelBytes);
      fence_for_async_units();
      filled.arrive();
      if (threadIdx.x == 0 && page == task.first_page) load_queries(a, shared, task, query_turn++);
      __syncwarp();
    }
  }
}

/// One computing warpgroup. That of half 0 also scores.
template <int kHalf>
class Worker {
 public:
  __device__ Worker(const Arguments& a, Shared& shared) : a_(a), shared_(shared) {}

  template <typename Walk>
  __device__ void run() {
    Walk walk(a_.attention, a_.partials);
    for (Task task; __all_sync(kAllLanes, walk.next(a_.attention, task)); ++query_turn_) attend(task);
  }

 private:
  using Weights = uint4[kPageTokens / 16];
  using Sums = float[2][64];  // Two runs of 128 channels.

  __device__ static int thread() { return threadIdx.x % kWarpgroup; }
  /// Of this thread's two, among the task's.
  __device__ static int row_of(int which) { return thread() / kWarp * 16 + thread() % kWarp / 4 + 8 * which; }

  __device__ void attend(const Task& task) {
    const int pages = __shfl_sync(kAllLanes, task.end_page - task.first_page, 0);
    RunningSoftmax softmax;
    float2 totals{};
    Sums sums = {};
    if (kHalf == 0) shared_.query_ring.await(query_turn_, a_.abort_flag);
    for (int i = 0; i < pages; ++i, ++turn_) {
      const int first_key = (task.first_page + i) * kPageTokens;
      Weights weights;
      shared_.page_ring.await(turn_, a_.abort_flag);
      if constexpr (kHalf == 0) {
        score(task, first_key, softmax, weights);
        if (i == pages - 1) {
          shared_.query_ring.release(query_turn_);
          totals = {softmax.total(0), softmax.total(1)};
        }
        hand_over(weights, softmax, totals);
      } else {
        take_over(weights, softmax, totals);
      }
      clear_values_from(task.span.length - first_key);
      add_values(sums, weights, softmax);
    }
    store(task, sums, softmax, totals);
  }

  __device__ void score(const Task& task, int first_key, RunningSoftmax& softmax, Weights& weights) {
    const TileOperand queries(shared_.queries);
    const TileOperand keys(shared_.pages[turn_ % kStages]);
    float scores[kPageTokens / 2];
    issue_qk<kPanels, kPanelBytes, kPanelBytes>(scores, queries, keys);
    wgmma_wait<0>();
    pin(scores);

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
    softmax.absorb(scores, a_.attention.log2_scale);
    pack_weights(scores, weights);
  }

  __device__ void hand_over(const Weights& weights, const RunningSoftmax& softmax, float2 totals) {
    Barrier& filled = shared_.handover_ring.claim(turn_, a_.abort_flag);
#pragma unroll
    for (int i = 0; i < kPageTokens / 16; ++i) shared_.handover.weights[i][thread()] = weights[i];
    shared_.handover.corrections_and_totals[thread()] = {softmax.correction[0], softmax.correction[1],
                                                         totals.x, totals.y};
    filled.arrive();
  }

  __device__ void take_over(Weights& weights, RunningSoftmax& softmax, float2& totals) {
    shared_.handover_ring.await(turn_, a_.abort_flag);
#pragma unroll
    for (int i = 0; i < kPageTokens / 16; ++i) weights[i] = shared_.handover.weights[i][thread()];
    const float4 given = shared_.handover.corrections_and_totals[thread()];
    shared_.handover_ring.release(turn_);
    softmax.correction[0] = given.x;
    softmax.correction[1] = given.y;
    totals = {given.z, given.w};
  }

  __device__ uint8_t* own_panels() const {
    return shared_.pages[turn_ % kStages] + kHalf * kLatentPanels / 2 * kPanelBytes;
  }

  __device__ void clear_values_from(int first_row) const {
    if (first_row >= kPageTokens) return;
    named_barrier_sync<kWarpgroup>(1 + kHalf);  // The other warps may still be reading the page as keys.
    zero_rows_from<kLatentPanels / 2, kPanelBytes>(own_panels(), first_row);
    named_barrier_sync<kWarpgroup>(1 + kHalf);
  }

  __device__ void add_values(Sums& sums, const Weights& weights, const RunningSoftmax& softmax) {
    const TileOperand values(own_panels(), kPanelBytes);
    for (auto& run : sums) {
      softmax.correct(run);
      pin(run);
    }
    issue_pv<kPanelBytes>(sums, weights, values);
    wgmma_wait<0>();
    for (auto& run : sums) pin(run);
    shared_.page_ring.release(turn_);
  }

  __device__ void store(const Task& task, const Sums& sums, const RunningSoftmax& softmax,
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
  uint32_t query_turn_ = 0;
  uint32_t turn_ = 0;
};

template <typename Walk, bool kFp8>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) latent_kernel(const __grid_constant__ Arguments a) {
  constexpr int kComputingRegisters = kFp8 ? 208 : 232;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    constexpr int kWarps = kWarpgroup / kWarp;
    shared.query_ring.init(1, kWarps);
    shared.page_ring.init(kFp8 ? 1 + kWarpgroup : 1, 2 * kWarps);
    shared.handover_ring.init(kWarpgroup, kWarps);
  }
  __syncthreads();
  pdl_wait();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<kFp8 ? 88 : 40>();
    if constexpr (kFp8) {
      widen_tasks<Walk>(a, shared);
    } else if (threadIdx.x < kWarp) {
      load_tasks<Walk>(a, shared);
    }
  } else if (warpgroup == 1) {
    grow_registers<kComputingRegisters>();
    Worker<0>(a, shared).run<Walk>();
  } else {
    grow_registers<kComputingRegisters>();
    Worker<1>(a, shared).run<Walk>();
  }
}

/// Of a dense tensor, as matrices of `rows` rows of `width` channels.
CUtensorMap map_of(const Tensor& tensor, int64_t rows, int64_t width) {
  return tile_map({tensor.data(), 2 * width, 2 * width, rows, tensor.shape().elements() / width / rows},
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
    launch(queue, fp8 ? latent_kernel<DecodeWalk, true> : latent_kernel<DecodeWalk, false>, grid, a);
    mla_combine(queue, op, scratch);
  }
  a.attention = a.attention.prefill_spans(batch);
  if (a.attention.span_count > 0)
    launch(queue, fp8 ? latent_kernel<PrefillWalk, true> : latent_kernel<PrefillWalk, false>, grid, a);
}

}  // namespace shunter::cuda
