#include <cmath>
#include <functional>
#include <limits>
#include <unordered_map>

#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/ranking.h"
#include "ops/token_bans.h"

namespace shunter::cpu {
namespace {

/// A small heap turns most scores away with one predictable comparison, where partitioning mispredicts.
constexpr int kMostForAHeap = 256;

float peak_of(std::span<const float> scores) { return largest(scores.data(), std::ssize(scores)); }

void report_top_logprobs(std::span<const float> logits, const auto& logprob_of, int count, Sampled& out) {
  std::ranges::fill(out.top_tokens, -1);
  std::ranges::fill(out.top_logprobs, kImpossible);
  const std::span best(out.top_tokens, std::min<size_t>(count, logits.size()));
  rank_best(logits, best);
  for (size_t i = 0; i < best.size(); ++i) out.top_logprobs[i] = logprob_of(best[i]);
}

void penalise(std::span<float> scores, const SamplingRow& row, std::span<const int32_t> history) {
  std::unordered_map<int32_t, int> generated;
  for (int position = 0; position < std::ssize(history); ++position) {
    generated[history[position]] += position >= row.prompt_length ? 1 : 0;
  }
  for (const auto& [token, uses] : generated) scores[token] = orderable(penalised(scores[token], row, uses));
}

void apply_mask(std::span<float> scores, const uint32_t* mask) {
  for (int token = 0; token < std::ssize(scores); ++token) {
    if (!allows(mask, token)) scores[token] = kImpossible;
  }
}

void apply_bans(std::span<float> scores, const LogitBias* records, const SamplingRow& row,
                const int32_t* history, int position) {
  for (int index = 0; index < row.bias_count; ++index) {
    const auto [first, end, ceiling] = TokenBan::effect(records, index, history, row.prompt_length, position);
    for (int token = first; token < end; ++token) scores[token] = std::min(scores[token], ceiling);
  }
}

/// Finds top-p's cutoff by bisection: the best `scores` down to it hold `share`. It overwrites `scores`.
float nucleus_cutoff(std::span<float> scores, const Softmax& softmax, float share, float* spare) {
  const double total = exponentiate(scores.data(), std::ssize(scores), softmax, spare);
  // Scores this light hold under half of the rest even together. They are usually nearly all.
  const double light = (1 - share) * total / 2 / static_cast<double>(scores.size());
  size_t heavy = 0;
  for (size_t i = 0; i < scores.size(); ++i) {
    scores[heavy] = scores[i];
    heavy += spare[i] >= light ? 1 : 0;
  }
  scores = scores.first(heavy);

  double missing = share * total;
  while (scores.size() > 1) {
    const int64_t half = std::ssize(scores) / 2;
    std::ranges::nth_element(scores, scores.begin() + half, std::greater{});
    const float better = exponentiate(scores.data(), half, softmax, spare);
    if (better >= missing) {
      scores = scores.first(half);
    } else {
      missing -= better;
      scores = scores.subspan(half);
    }
  }
  return scores[0];
}

/// The lowest score that passes the filters. `kept` and `spare` have room for all the scores.
float filter_cutoff(std::span<const float> scores, const SamplingRow& row, const Softmax& softmax,
                    float* kept, float* spare) {
  float cutoff = row.min_p > 0 ? softmax.peak + row.temperature * std::log(row.min_p) : kImpossible;
  if (row.top_k <= 0 && row.top_p >= 1) return cutoff;
  float* end = std::ranges::copy_if(scores, kept, [&](float score) { return score >= cutoff; }).out;
  if (row.top_k > 0 && row.top_k < end - kept) {
    if (row.top_k <= kMostForAHeap) {
      std::partial_sort(kept, kept + row.top_k, end, std::greater{});
    } else {
      std::nth_element(kept, kept + row.top_k - 1, end, std::greater{});
    }
    cutoff = kept[row.top_k - 1];
    end = std::remove_if(kept + row.top_k, end, [&](float score) { return score < cutoff; });
  }
  return row.top_p < 1 && end > kept ? nucleus_cutoff({kept, end}, softmax, row.top_p, spare) : cutoff;
}

int32_t draw(std::span<const float> scores, const Softmax& softmax, float cutoff, uint64_t key) {
  int32_t winner = 0;
  float best = kImpossible;
  for (int32_t token = 0; token < std::ssize(scores); ++token) {
    const float scaled = (scores[token] - softmax.peak) * softmax.factor;
    if (scores[token] < cutoff || scaled + noise_limit(key, token) < best) continue;
    const float noisy = scaled + gumbel_noise(key, token);
    if (noisy > best) {
      best = noisy;
      winner = token;
    }
  }
  return winner;
}

int32_t choose(std::span<const float> scores, const SamplingRow& row, int position, float* kept,
               float* spare) {
  const float peak = peak_of(scores);
  if (row.temperature <= 0 || peak == kImpossible) {
    return static_cast<int32_t>(std::ranges::find(scores, peak) - scores.begin());
  }
  const Softmax softmax{.peak = peak,
                        .factor = std::min(1 / row.temperature, std::numeric_limits<float>::max())};
  return draw(scores, softmax, filter_cutoff(scores, row, softmax, kept, spare),
              noise_key(row.seed, position));
}

/// A norm spreads a NaN over its row, so one channel of each token tells.
float fault_in_span(const Tensor& hidden, const Span& span) {
  float fault = 0;
  for (int token = span.first_token; hidden && token < span.first_token + span.token_count; ++token) {
    float value = 0;
    load(hidden, {token, 0, 1}, &value);
    fault += nan_unless_finite(value);
  }
  return fault;
}

void sample_row(const Sample& op, int index, Scratch& scratch) {
  const SamplingRow& row = op.settings.data<SamplingRow>()[op.scored.span_of(index)];
  const Span& span = op.spans.data<Span>()[op.scored.span_of(index)];
  Sampled& out = op.out.data<Sampled>()[index];
  if (row.wanted == 0 && !op.given) {
    if (op.hidden) out.logprob = fault_in_span(op.hidden, span);
    return;
  }
  const int position = span.length - op.scored.tokens_after(index) + op.ahead;
  int32_t* history = op.history.data<int32_t>() + span.slot * op.history.stride(0);
  const int64_t vocabulary = op.logits.size(1);
  const float* logits = op.logits[index].data<float>();
  const auto [first_score, kept, spare] = scratch.floats(vocabulary, vocabulary, vocabulary);
  const std::span scores(first_score, vocabulary);
  std::transform(logits, logits + vocabulary, scores.begin(), orderable);

  const float peak = peak_of(scores);
  float fault = nan_unless_all_finite(logits, vocabulary);
  if (op.scored.span_of(index) >= op.scored.decode_count) fault += fault_in_span(op.hidden, span);
  const float log_total = std::log(exponentiate(scores.data(), vocabulary, {.peak = peak}, spare)) + fault;
  const auto logprob_of = [&](int32_t token) { return orderable(logits[token]) - peak - log_total; };
  report_top_logprobs(scores, logprob_of, row.top_logprobs, out);
  if (op.given) {
    const float own = scores[history[position]];
    out.token =
        static_cast<int32_t>(std::ranges::count_if(scores, [&](float score) { return score > own; })) + 1;
    out.logprob = logprob_of(history[position]);
    return;
  }

  const LogitBias* biases = op.biases.data<LogitBias>() + span.slot * op.biases.size(1);
  for (int i = 0; i < row.bias_count && !TokenBan::is_ban(biases[i]); ++i)
    scores[biases[i].token] = orderable(scores[biases[i].token] + biases[i].bias);
  if (has_penalties(row)) penalise(scores, row, {history, history + position});
  const int place = index - op.scored.first_of(op.scored.span_of(index));
  if (op.masks && place < row.mask_count) apply_mask(scores, op.masks[span.slot][place].data<uint32_t>());
  apply_bans(scores, biases, row, history, position);

  out.token = choose(scores, row, position, kept, spare);
  if (op.stores) history[position] = out.token;
  out.logprob = logprob_of(out.token) + (scores[out.token] == kImpossible ? kImpossible : 0);
}

}  // namespace

void sample(Workers& workers, const Sample& op) {
  workers.for_each(op.logits.size(0), [&](int64_t index, Scratch& scratch) {
    sample_row(op, static_cast<int>(index), scratch);
  });
}

}  // namespace shunter::cpu
