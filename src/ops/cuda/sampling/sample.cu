// Sampling. A cluster of blocks takes one row and keeps its scores in shared memory, a slice to a block.
// Nothing is sorted: top-k finds its threshold by bisection, and top-p is rejection sampling. For a row
// without filters, sample_unfiltered.cu has left partial samples, which only need merging.
//
// A part of a GPU cannot run such clusters. There one block takes a row, and keeps its scores in L2.

#include <cooperative_groups.h>

#include <algorithm>

#include "ops/cuda/sampling/sample.cuh"
#include "ops/token_bans.h"

namespace shunter::cuda {
namespace {

constexpr int kClusterBlocks = 8;
constexpr int kThreads = 1024;
constexpr int kPenaltyWindow = 4096;  // Tokens whose uses are counted in one pass over the history.
constexpr int64_t kPartialBytes =
    sizeof(PartialSample) * kMaxUnfilteredRows * ceil_div(kMaxVocabulary, kPartialTokens);

/// A row of scores spread over the cluster. Every thread of the cluster makes the same calls.
template <int kBlocks>
class Scores {
 public:
  static constexpr int kClusterWarps = kBlocks * kThreads / kWarp;

  __device__ Scores(float* slice, int vocabulary)
      : slice_(slice),
        share_(ceil_div(vocabulary, kBlocks)),
        first_(blockIdx.x * share_),
        count_(min(share_, vocabulary - first_)) {}

  /// Call it between two reductions, when the block that holds the token has written it and not yet exited.
  __device__ float at(int token) const {
    if (kBlocks == 1) return slice_[token];
    return cooperative_groups::this_cluster().map_shared_rank(slice_, token / share_)[token % share_];
  }

  /// Calls visit(score, token) for this thread's share.
  __device__ void for_each(auto visit) {
#pragma unroll 8
    for (int i = threadIdx.x; i < count_; i += kThreads) visit(slice_[i], first_ + i);
  }

  /// The largest term(score, token), which is a float.
  __device__ Ranked best(auto term) {
    float largest = -INFINITY;
    int best_token = first_ + threadIdx.x;
    for_each([&](float score, int token) {
      const float value = term(score, token);
      best_token = value > largest ? token : best_token;
      largest = fmaxf(largest, value);
    });
    return highest(static_cast<int>(threadIdx.x) < count_ ? rank_of(largest, best_token) : 0);
  }

  /// The best below `bound`, or 0 if there is none.
  __device__ Ranked best_below(Ranked bound) {
    Ranked largest = 0;
    for_each([&](float score, int token) {
      if (rank_of(score, token) < bound) largest = max(largest, rank_of(score, token));
    });
    return highest(largest);
  }

  __device__ float sum(auto term, float total = 0) {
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

  /// A warp takes each ban. Several may name one token, and of two negative floats the lower has the larger
  /// bits.
  __device__ void apply_bans(const LogitBias* records, const SamplingRow& row, const int* history,
                             int position) {
    __syncthreads();
    for (int i = threadIdx.x / kWarp; i < row.bias_count; i += kThreads / kWarp) {
      const TokenBan::Effect ban = TokenBan::effect(records, i, history, row.prompt_length, position);
      const int end = min(ban.end - first_, count_);
      for (int index = max(ban.first - first_, 0) + threadIdx.x % kWarp; index < end; index += kWarp)
        atomicMax(reinterpret_cast<unsigned*>(slice_ + index), __float_as_uint(ban.ceiling));
    }
    __syncthreads();
  }

 private:
  __device__ Ranked highest(Ranked mine) {
    return reduce(mine, [](Ranked a, Ranked b) { return max(a, b); });
  }

  // Each warp writes its part to every block. Two buffers alternate, so one barrier a call is enough.
  template <typename T, typename Combine>
  __device__ T reduce(T value, Combine combine) {
    __shared__ T buffers[2][kClusterWarps];
    const auto across_lanes = [&](T part) {
      for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        part = combine(part, __shfl_xor_sync(kAllLanes, part, distance));
      }
      return part;
    };
    const auto cluster = cooperative_groups::this_cluster();
    const int lane = threadIdx.x % kWarp;
    T* buffer = buffers[phase_ ^= 1];
    value = across_lanes(value);
    if (lane < kBlocks) cluster.map_shared_rank(buffer, lane)[thread_in_grid() / kWarp] = value;
    cluster.sync();
    value = buffer[lane];
    for (int warp = lane + kWarp; warp < kClusterWarps; warp += kWarp) value = combine(value, buffer[warp]);
    return across_lanes(value);
  }

  float* slice_;
  int share_;
  int first_;
  int count_;
  int phase_ = 0;
};

// Finds a bound, up to `limit`, that admits the `count` least gaps and those that tie with them. Floats that
// are not negative sort as their bits do.
__device__ float bound_of_least(auto& gaps, int count, float limit) {
  uint32_t low = 0;
  uint32_t high = __float_as_uint(limit);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    const float bound = __uint_as_float(middle);
    const float within = gaps.sum([&](float gap) { return gap <= bound ? 1.0F : 0.0F; });
    if (within == count) return bound;
    if (within > count) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return __uint_as_float(high);
}

__device__ int draw(auto& scores, float peak, const SamplingRow& row, int position) {
  // From here each score is its gap below the best, in nats, and each filter is a bound on the gap.
  const float inv_temp = 1 / row.temperature;
  scores.for_each([&](float& score, int /*token*/) { score = gap_below(peak, score, inv_temp); });
  const auto odds_within = [&](float bound) {
    return scores.sum([&](float gap) { return gap <= bound ? __expf(-gap) : 0; });
  };
  float bound = fabsf(logf(row.min_p));
  if (row.top_k > 0) bound = bound_of_least(scores, row.top_k, bound);
  const float nucleus = row.top_p < 1 ? row.top_p * odds_within(bound) : 0;
  const uint64_t key = noise_key(row.seed, position);
  // The noise stays the same, so a winner within the nucleus is also the winner of the nucleus alone.
  // It takes 1 + ln(1 / top-p) rounds on average.
  while (true) {
    const int token = token_of(scores.best([&](float gap, int rival) {
      return gap <= bound ? quick_gumbel_noise(key, rival) - gap : -INFINITY;
    }));
    if (row.top_p >= 1) return token;
    const float gap = scores.at(token);
    bound = nextafterf(gap, -1);
    if (odds_within(bound) < nucleus || !(gap > 0)) return token;
  }
}

__device__ void report(const Sampling& a, int index, int token, float peak, float log_total) {
  const Span& span = a.spans[a.scored.span_of(index)];
  const float logit = a.logits_of(index)[token];
  if (a.stores) a.history[span.slot * a.history_stride + a.position_of(index)] = token;
  a.out[index].token = token;
  a.out[index].logprob = logit - peak - log_total;
}

// A norm spreads a NaN over its row, so one channel of each token tells. Whole blocks call this.
__device__ float fault_in_span(const Sampling& a, const Span& span) {
  float fault = 0;
  for (int i = threadIdx.x; i < span.token_count; i += kThreads)
    fault += nan_unless_finite(__bfloat162float(__ldcg(a.hidden + (span.first_token + i) * a.hidden_stride)));
  return __syncthreads_or(fault != 0) != 0 ? NAN : 0;
}

// One warp calls this.
__device__ void merge_partials(const Sampling& a, int index, const SamplingRow& row, float fault) {
  constexpr int kAtOnce = 4;
  const float inv_temp = row.temperature > 0 ? 1 / row.temperature : INFINITY;
  const PartialSample* partials = a.partials + index * a.partials_each();
  PartialSample whole;
  for (int first = threadIdx.x; first < a.partials_each(); first += kAtOnce * kWarp) {
    PartialSample parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kWarp < a.partials_each()) parts[i] = partials[first + i * kWarp];
    }
    for (const PartialSample& part : parts) whole.merge(part, inv_temp);
  }
  whole.merge_lanes(inv_temp);
  if (threadIdx.x == 0) report(a, index, whole.winner, whole.peak, logf(whole.total + fault));
}

template <int kBlocks>
__device__ void sample_row(const Sampling& a, int index, float* slice) {
  const int span_index = a.scored.span_of(index);
  const SamplingRow row = a.settings[span_index];
  const bool lacks_logits = row.wanted == 0 || span_index >= a.scored.decode_count;
  const bool reads_hidden = a.hidden != nullptr && lacks_logits && blockIdx.x == 0;
  float fault = reads_hidden ? fault_in_span(a, a.spans[span_index]) : 0;
  if (row.wanted == 0 && !a.given) {
    if (reads_hidden && threadIdx.x == 0) a.out[index].logprob = fault;
    return;
  }
  if (a.is_unfiltered(index, row)) {
    if (thread_in_grid() < kWarp) merge_partials(a, index, row, fault);
    return;
  }
  const Span span = a.spans[span_index];
  const int position = a.position_of(index);
  const float* logits = a.logits_of(index);
  int* history = a.history + span.slot * a.history_stride;
  Sampled& out = a.out[index];
  const bool writes = thread_in_grid() == 0;

  Scores<kBlocks> scores(slice, a.vocabulary);
  scores.for_each([&](float& score, int token) {
    const float logit = __ldcg(logits + token);
    score = fmaxf(logit, -INFINITY);
    fault += nan_unless_finite(logit);
  });
  cooperative_groups::this_cluster().sync();  // A block's memory exists only once it has started.

  const auto itself = [](float score, int /*token*/) { return score; };
  Ranked best = scores.best(itself);
  const float peak = score_of(best);
  const float log_total = logf(scores.sum([&](float score) { return __expf(score - peak); }, fault));

  Ranked above = ~Ranked{0};
  for (int i = 0; i < row.top_logprobs; ++i) {
    above = scores.best_below(above);
    if (!writes) continue;
    out.top_tokens[i] = token_of(above);  // -1 once none is left
    out.top_logprobs[i] = above != 0 ? score_of(above) - peak - log_total : -INFINITY;
  }

  if (a.given) {
    const float own = __ldcg(logits + history[position]);
    const float better = scores.sum([&](float score) { return score > own ? 1.0F : 0.0F; });
    if (!writes) return;
    out.token = static_cast<int>(better) + 1;
    out.logprob = own - peak - log_total;
    return;
  }

  const LogitBias* biases = a.biases + span.slot * a.bias_stride;
  if (row.bias_count > 0) scores.add_biases(biases, row.bias_count);
  if (has_penalties(row)) scores.penalise(row, history, position);
  const int place = index - a.scored.first_of(a.scored.span_of(index));
  const bool masked = a.masks != nullptr && place < row.mask_count;
  if (masked) scores.apply_mask(a.masks + (span.slot * a.masks_each + place) * a.mask_words);
  if (row.bias_count > 0 && TokenBan::is_ban(biases[row.bias_count - 1]))
    scores.apply_bans(biases, row, history, position);
  if (row.bias_count > 0 || has_penalties(row) || masked) best = scores.best(itself);

  const int token = row.temperature > 0 ? draw(scores, score_of(best), row, position) : token_of(best);
  const float none_left = score_of(best) == -INFINITY ? INFINITY : 0;
  if (writes) report(a, index, token, peak, log_total + none_left);
}

__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads)
    sample_cluster_kernel(Sampling a) {
  extern __shared__ float slice[];
  pdl_wait();
  sample_row<kClusterBlocks>(a, blockIdx.y, slice);
}

__global__ void __launch_bounds__(kThreads) sample_block_kernel(Sampling a) {
  pdl_wait();
  for (int index = blockIdx.y; index < a.rows; index += gridDim.y)
    sample_row<1>(a, index, a.scores + int64_t{blockIdx.y} * a.vocabulary);
}

}  // namespace

int64_t sample_scratch_bytes(int sm_count, bool is_shared) {
  return kPartialBytes + (is_shared ? int64_t{sizeof(float)} * kMaxVocabulary * sm_count : 0);
}

void sample(const Queue& queue, const Sample& op, void* scratch, bool is_shared) {
  const int vocabulary = extent(op.logits, 1);
  const Sampling a{.logits = op.logits.data<float>(),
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
                   .hidden = op.hidden.data<Bf16>(),
                   .hidden_stride = op.hidden ? op.hidden.stride(0) : 0,
                   .partials = static_cast<PartialSample*>(scratch),
                   .scores = static_cast<float*>(scratch) + kPartialBytes / sizeof(float)};
  sample_unfiltered(queue, a);
  if (is_shared) {
    return launch(queue, sample_block_kernel,
                  {.blocks = dim3(1, std::min(a.rows, queue.sm_count)), .threads = kThreads}, a);
  }
  launch(queue, sample_cluster_kernel,
         {.blocks = dim3(kClusterBlocks, a.rows),
          .threads = kThreads,
          .shared_bytes = ceil_div(vocabulary, kClusterBlocks) * static_cast<int>(sizeof(float))},
         a);
}

}  // namespace shunter::cuda
