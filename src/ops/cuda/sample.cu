// Sampling. A cluster of blocks takes one sequence and keeps its scores in shared memory, a slice to a block.
// The filters find their thresholds by bisection, so nothing is sorted.
//
// A part of a GPU cannot run such clusters. There one block takes a sequence, and keeps its scores in L2.

#include <cooperative_groups.h>

#include <algorithm>

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch.cuh"

namespace shunter::cuda {
namespace {

constexpr int kClusterBlocks = 8;
constexpr int kThreads = 1024;
constexpr int kPenaltyWindow = 4096;  // Tokens whose uses are counted in one pass over the history.

struct Arguments {
  const float* logits;
  int vocabulary;
  const Span* spans;
  const SamplingRow* settings;
  const LogitBias* biases;
  int64_t bias_stride;
  int* history;
  int64_t history_stride;
  Sampled* out;
  int rows;
  ScoredRows scored;
  int ahead;
  bool stores;
  const uint32_t* masks;
  int64_t masks_each;
  int64_t mask_words;
  bool given;
  float* scratch;  // [blocks, vocabulary], for lone blocks.
};

/// A score and a token in one integer: the larger has the better score, or else the lower token.
using Ranked = unsigned long long;
__device__ Ranked rank_of(float score, int token) {
  return Ranked{sort_key(score)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ float score_of(Ranked ranked) { return from_sort_key(static_cast<uint32_t>(ranked >> 32)); }
__device__ int token_of(Ranked ranked) { return static_cast<int>(~static_cast<uint32_t>(ranked)); }

/// A row of scores spread over the cluster. Every thread of the cluster makes the same calls.
template <int kBlocks>
class Scores {
 public:
  static constexpr int kClusterWarps = kBlocks * kThreads / kWarp;

  __device__ Scores(float* slice, int vocabulary)
      : slice_(slice),
        first_(blockIdx.x * ceil_div(vocabulary, kBlocks)),
        count_(min(ceil_div(vocabulary, kBlocks), vocabulary - first_)) {}

  /// Calls visit(score, token) for this thread's share.
  template <typename Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll 8
    for (int i = threadIdx.x; i < count_; i += kThreads) visit(slice_[i], first_ + i);
  }

  /// The largest term(score, token), which is a float.
  template <typename Term>
  __device__ Ranked best(Term term) {
    float largest = -INFINITY;
    int best_token = first_ + threadIdx.x;
    for_each([&](float score, int token) {
      const float value = term(score, token);
      best_token = value > largest ? token : best_token;
      largest = fmaxf(largest, value);
    });
    return highest(static_cast<int>(threadIdx.x) < count_ ? rank_of(largest, best_token) : 0);
  }

  /// 0 if there is none.
  __device__ Ranked best_below(Ranked bound) {
    Ranked largest = 0;
    for_each([&](float score, int token) {
      if (rank_of(score, token) < bound) largest = max(largest, rank_of(score, token));
    });
    return highest(largest);
  }

  template <typename Term>
  __device__ float sum(Term term) {
    float total = 0;
    for_each([&](float score, int /*token*/) { total += term(score); });
    return reduce(total, [](float a, float b) { return a + b; });
  }

  __device__ void add_biases(const LogitBias* biases, int count) {
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const int index = biases[i].token - first_;
      if (index >= 0 && index < count_) slice_[index] += biases[i].bias;
    }
    __syncthreads();
  }

  __device__ void penalise(const SamplingRow& row, const int* history, int length) {
    constexpr unsigned kInPrompt = 1U << 31;
    __shared__ unsigned uses[kPenaltyWindow];
    for (int window = 0; window < count_; window += kPenaltyWindow) {
      for (int i = threadIdx.x; i < kPenaltyWindow; i += kThreads) uses[i] = 0;
      __syncthreads();
      for (int position = threadIdx.x; position < length; position += kThreads) {
        const int index = history[position] - first_ - window;
        if (index < 0 || index >= kPenaltyWindow) continue;
        position < row.prompt_length ? atomicOr(&uses[index], kInPrompt) : atomicAdd(&uses[index], 1);
      }
      __syncthreads();
      for (int i = threadIdx.x; i < min(kPenaltyWindow, count_ - window); i += kThreads) {
        if (uses[i] != 0) slice_[window + i] = penalised(slice_[window + i], row, uses[i] & ~kInPrompt);
      }
    }
  }

  __device__ void apply_mask(const uint32_t* mask) {
    for_each([&](float& score, int token) { score = allows(mask, token) ? score : -INFINITY; });
  }

 private:
  __device__ Ranked highest(Ranked mine) {
    return reduce(mine, [](Ranked a, Ranked b) { return max(a, b); });
  }

  // Each warp posts its part to every block. Two mailboxes take turns, so one barrier a call is enough.
  template <typename T, typename Combine>
  __device__ T reduce(T value, Combine combine) {
    __shared__ T mailboxes[2][kClusterWarps];
    const auto across_lanes = [&](T part) {
      for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        part = combine(part, __shfl_xor_sync(kAllLanes, part, distance));
      }
      return part;
    };
    const auto cluster = cooperative_groups::this_cluster();
    const int lane = threadIdx.x % kWarp;
    T* mailbox = mailboxes[turn_ ^= 1];
    value = across_lanes(value);
    if (lane < kBlocks) cluster.map_shared_rank(mailbox, lane)[thread_in_grid() / kWarp] = value;
    cluster.sync();
    value = mailbox[lane];
    for (int warp = lane + kWarp; warp < kClusterWarps; warp += kWarp) value = combine(value, mailbox[warp]);
    return across_lanes(value);
  }

  float* slice_;
  int first_;
  int count_;
  int turn_ = 0;
};

// The smallest bound, up to `limit`, within which the gaps weigh at least `target`.
// Floats that are not negative sort as their bits do.
template <typename Weight>
__device__ float tightest_bound(auto& gaps, float limit, float target, Weight weight) {
  uint32_t low = 0;
  uint32_t high = __float_as_uint(limit);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    const float bound = __uint_as_float(middle);
    if (gaps.sum([&](float gap) { return gap <= bound ? weight(gap) : 0; }) >= target) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return __uint_as_float(high);
}

/// `gumbel_noise` from the special-function unit, whose logarithm is poor near 1. There a series takes over.
__device__ float quick_gumbel_noise(uint64_t key, int token) {
  const auto series = [](float x) { return x * (1 + x * (1.0F / 2 + x * (1.0F / 3 + x / 4))); };
  const float uniform = noise_uniform(key, token);
  return -__logf(uniform < 1.0F / 16 ? series(uniform) : -__logf(1 - uniform));
}

__device__ int draw(auto& scores, float peak, const SamplingRow& row, int position) {
  // From here each score is its gap below the best, in nats, and each filter is a bound on the gap.
  const float coldness = 1 / row.temperature;
  scores.for_each(
      [&](float& score, int /*token*/) { score = score == peak ? 0 : (peak - score) * coldness; });
  const auto odds = [](float gap) { return __expf(-gap); };
  float bound = fabsf(logf(row.min_p));
  if (row.top_k > 0) bound = tightest_bound(scores, bound, row.top_k, [](float /*gap*/) { return 1.0F; });
  if (row.top_p < 1) {
    const float kept = scores.sum([&](float gap) { return gap <= bound ? odds(gap) : 0; });
    bound = tightest_bound(scores, bound, row.top_p * kept, odds);
  }
  const uint64_t key = noise_key(row.seed, position);
  return token_of(scores.best(
      [&](float gap, int token) { return gap <= bound ? quick_gumbel_noise(key, token) - gap : -INFINITY; }));
}

template <int kBlocks>
__device__ void sample_row(const Arguments& a, int index, float* slice) {
  const SamplingRow row = a.settings[a.scored.span_of(index)];
  if (row.wanted == 0 && !a.given) return;
  const Span span = a.spans[a.scored.span_of(index)];
  const int position = span.length - a.scored.tokens_after(index) + a.ahead;
  const float* logits = a.logits + int64_t{index} * a.vocabulary;
  int* history = a.history + span.slot * a.history_stride;
  Sampled& out = a.out[index];
  const bool writes = thread_in_grid() == 0;

  Scores<kBlocks> scores(slice, a.vocabulary);
  scores.for_each([&](float& score, int token) { score = fmaxf(__ldcg(logits + token), -INFINITY); });
  cooperative_groups::this_cluster().sync();  // A block's memory exists only once it has started.

  const auto itself = [](float score, int /*token*/) { return score; };
  Ranked best = scores.best(itself);
  const float peak = score_of(best);
  const float log_total = logf(scores.sum([&](float score) { return __expf(score - peak); }));

  Ranked above = ~Ranked{0};
  for (int i = 0; i < row.top_logprobs; ++i) {
    above = scores.best_below(above);
    if (!writes) continue;
    out.top_tokens[i] = token_of(above);  // -1 once none is left
    out.top_logprobs[i] = above != 0 ? score_of(above) - peak - log_total : -INFINITY;
  }

  if (a.given) {
    if (!writes) return;
    out.token = history[position];
    out.logprob = logits[history[position]] - peak - log_total;
    return;
  }

  if (row.bias_count > 0) scores.add_biases(a.biases + span.slot * a.bias_stride, row.bias_count);
  if (has_penalties(row)) scores.penalise(row, history, position);
  const int place = index - a.scored.first_of(a.scored.span_of(index));
  const bool masked = a.masks != nullptr && place < row.mask_count;
  if (masked) scores.apply_mask(a.masks + (span.slot * a.masks_each + place) * a.mask_words);
  if (row.bias_count > 0 || has_penalties(row) || masked) best = scores.best(itself);

  const int token = row.temperature > 0 ? draw(scores, score_of(best), row, position) : token_of(best);
  if (writes) {
    if (a.stores) history[position] = token;
    out.token = token;
    out.logprob = logits[token] - peak - log_total;
  }
}

__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads)
    cluster_kernel(Arguments a) {
  extern __shared__ float slice[];
  await_inputs();
  sample_row<kClusterBlocks>(a, blockIdx.y, slice);
}

__global__ void __launch_bounds__(kThreads) lone_block_kernel(Arguments a) {
  await_inputs();
  for (int index = blockIdx.y; index < a.rows; index += gridDim.y)
    sample_row<1>(a, index, a.scratch + int64_t{blockIdx.y} * a.vocabulary);
}

}  // namespace

int64_t sample_scratch_bytes(int sm_count) { return int64_t{sizeof(float)} * kMaxVocabulary * sm_count; }

void sample(const Queue& queue, const Sample& op, void* scratch) {
  const int vocabulary = extent(op.logits, 1);
  const Arguments a{.logits = op.logits.data<float>(),
                    .vocabulary = vocabulary,
                    .spans = op.spans.data<Span>(),
                    .settings = op.settings.data<SamplingRow>(),
                    .biases = op.biases.data<LogitBias>(),
                    .bias_stride = op.biases.size(1),
                    .history = op.history.data<int>(),
                    .history_stride = op.history.size(1),
                    .out = op.out.data<Sampled>(),
                    .rows = extent(op.logits, 0),
                    .scored = op.scored,
                    .ahead = op.ahead,
                    .stores = op.stores,
                    .masks = op.masks ? op.masks.data<uint32_t>() : nullptr,
                    .masks_each = op.masks ? op.masks.size(1) : 0,
                    .mask_words = op.masks ? op.masks.size(2) : 0,
                    .given = op.given,
                    .scratch = static_cast<float*>(scratch)};
  if (scratch != nullptr) {
    return launch(queue, lone_block_kernel,
                  {.blocks = dim3(1, std::min(a.rows, queue.sm_count)), .threads = kThreads}, a);
  }
  launch(queue, cluster_kernel,
         {.blocks = dim3(kClusterBlocks, a.rows),
          .threads = kThreads,
          .shared_bytes = ceil_div(vocabulary, kClusterBlocks) * static_cast<int>(sizeof(float))},
         a);
}

}  // namespace shunter::cuda
