#include "ops/cpu/indexer.h"

#include <functional>
#include <limits>

#include "ops/cpu/elements.h"
#include "ops/cpu/rope.h"
#include "ops/cpu/simd/multiply.h"

namespace shunter::cpu {
namespace {

void layer_normalize(std::span<float> values, const SelectKeys& op) {
  const auto count = static_cast<float>(values.size());
  float sum = 0;
  for (const float value : values) sum += value;
  for (float& value : values) value -= sum / count;
  rms_normalize(values.data(), op.key_norm, op.epsilon);
  for (size_t i = 0; i < values.size(); ++i) values[i] += op.key_bias.data<float>()[i];
}

/// The number of values is a power of two.
void walsh_hadamard(std::span<float> values) {
  for (size_t distance = 1; distance < values.size(); distance *= 2) {
    for (size_t i = 0; i < values.size(); ++i) {
      if ((i & distance) != 0) continue;
      const float second = values[i + distance];
      values[i + distance] = values[i] - second;
      values[i] += second;
    }
  }
}

/// Brings a query or a key to the values that the cache's type holds. Returns their scale, which is NaN if
/// any of them is not finite.
float encode_head(std::span<float> values, const SelectKeys& op, int64_t token) {
  if (op.rotary && op.interleaved) rotate<true>(values.data(), op.rotary, token);
  if (op.rotary && !op.interleaved) rotate<false>(values.data(), op.rotary, token);
  if (op.cache.keys.dtype() != DType::kFP8)
    return 1 + nan_unless_all_finite(values.data(), std::ssize(values));
  walsh_hadamard(values);
  float peak = kSmallestPeak;
  for (const float value : values) peak = std::max(peak, std::abs(value));
  const float scale = peak / kFp8Max + nan_unless_all_finite(values.data(), std::ssize(values));
  for (float& value : values) value /= scale;
  std::vector<uint8_t> codes(values.size());
  convert(values.data(), DType::kF32, codes.data(), DType::kFP8, std::ssize(values));
  convert(codes.data(), DType::kFP8, values.data(), DType::kF32, std::ssize(values));
  return scale;
}

void poison_token(const SelectKeys& op, int64_t token) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  store(&nan, op.poisoned, {token, 0, 1});
}

void cache_key(const SelectKeys& op, int64_t token, Scratch& scratch) {
  const int32_t cache_row = op.cache_rows.data<int32_t>()[token];
  if (cache_row < 0 || (cache_row + 1) % op.cache.ratio() != 0) return;
  const int64_t width = op.keys.size(1);
  const std::span key(scratch.floats(width)[0], width);
  load(op.keys, {token, 0, width}, key.data());
  if (op.key_norm) layer_normalize(key, op);
  const float scale = op.cache.scales.data<float>()[cache_row / op.cache.ratio()] =
      encode_head(key, op, token);
  store(key.data(), op.cache.keys,
        {cache_row / kPageTokens, cache_row % kPageTokens / op.cache.ratio() * width, width});
  if (std::isnan(scale)) poison_token(op, token);
}

/// Keeps the best `top_k` of `scores`: calls keep(key) for each, in rising order. `spare` is as long.
void keep_best(std::span<const float> scores, std::span<float> spare, int64_t top_k, const auto& keep) {
  std::ranges::copy(scores, spare.begin());
  std::ranges::nth_element(spare, spare.begin() + top_k - 1, std::greater{});
  const float last = spare[top_k - 1];
  int64_t ties = top_k - std::ranges::count_if(scores, [&](float score) { return score > last; });
  for (int64_t key = 0; key < std::ssize(scores); ++key) {
    if (scores[key] > last || (scores[key] == last && ties-- > 0)) keep(key);
  }
}

void list_keys(const SelectKeys& op, int64_t token, const int32_t* pages, Scratch& scratch) {
  const int64_t heads = op.weights.size(1);
  const int64_t width = op.keys.size(1);
  const int64_t page_keys = op.cache.keys.size(2);
  const int64_t top_k = op.rows.size(1);
  const int64_t visible = (op.positions.data<int32_t>()[token] + 1) / op.cache.ratio();
  const auto [queries, weights, products, scores, spare] =
      scratch.floats(heads * width, heads, heads * page_keys, visible, visible);

  load(op.queries, {token, 0, heads * width}, queries);
  load(op.weights, {token, 0, heads}, weights);
  for (int64_t head = 0; head < heads; ++head) {
    if (op.query_rotary)
      rotate<true>(queries + (head + 1) * width - op.query_rotary.size(1), op.query_rotary, token);
    weights[head] *= encode_head(std::span(queries + head * width, width), op, token);
    reorder_for(op.cache.keys.dtype(), queries + head * width, width);
  }
  if (std::isnan(nan_unless_all_finite(weights, heads))) poison_token(op, token);

  int32_t* list = op.rows.data<int32_t>() + token * top_k;
  const auto keep = [&](int64_t key) {
    *list++ = static_cast<int32_t>(pages[key / page_keys] * page_keys + key % page_keys);
  };
  op.counts.data<int32_t>()[token] = static_cast<int32_t>(std::min(visible, top_k));
  if (visible <= top_k) {
    for (int64_t key = 0; key < visible; ++key) keep(key);
    return;
  }

  for (int64_t first = 0; first < visible; first += page_keys) {
    const int32_t page = pages[first / page_keys];
    const Panel keys{address(op.cache.keys, page), op.cache.keys.dtype(),
                     std::min(page_keys, visible - first), width};
    multiply({queries, width}, heads, keys, {products, page_keys});
    for (int64_t key = 0; key < keys.rows; ++key) {
      float score = 0;
      for (int64_t head = 0; head < heads; ++head)
        score += weights[head] * std::max(products[head * page_keys + key], 0.0F);
      score *= op.cache.scales.data<float>()[page * page_keys + key];
      // NaN has no place in an order, and either value poisons the token.
      scores[first + key] = std::isnan(score) ? std::numeric_limits<float>::infinity() : score;
      if (scores[first + key] > std::numeric_limits<float>::max()) poison_token(op, token);
    }
  }
  keep_best(std::span(scores, visible), std::span(spare, visible), top_k, keep);
}

}  // namespace

void select_keys(Workers& workers, const SelectKeys& op) {
  const int64_t tokens = op.batch.token_count;
  workers.for_rows(tokens, op.keys.size(1),
                   [&](int64_t token, Scratch& scratch) { cache_key(op, token, scratch); });
  const std::span spans = records<const Span>(op.batch.spans);
  workers.for_each(tokens, [&](int64_t token, Scratch& scratch) {
    op.counts.data<int32_t>()[token] = 0;
    if (op.positions.data<int32_t>()[token] < 0) return;
    const Span& span =
        *--std::ranges::upper_bound(spans, token + op.batch.skipped_tokens, {}, &Span::first_token);
    list_keys(op, token, op.batch.pages.data<int32_t>() + span.first_page, scratch);
  });
}

void gather_lists(const GatherLists& op) {
  for (int64_t index = 0; index < op.tokens.size(0); ++index) {
    const int32_t token = op.tokens.data<int32_t>()[index];
    const int32_t count = op.out_counts.data<int32_t>()[index] = op.counts.data<int32_t>()[token];
    std::copy_n(op.rows[token].data<int32_t>(), count, op.out_rows[index].data<int32_t>());
  }
}

}  // namespace shunter::cpu
