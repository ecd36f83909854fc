#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "base/check.h"
#include "base/integers.h"
#include "bench/cases.h"
#include "bench/harness.h"

namespace shunter::bench {
namespace {

constexpr double kTolerance = 0.01;  // The probabilities and the output are each rounded to BF16.
constexpr int64_t kSampledSequences = 3;
constexpr int64_t kSampledTokens = 5;

/// One sequence's keys or values on the host, a page at a time.
class HostPages {
 public:
  HostPages(Harness& harness, const Tensor& cache, std::span<const int32_t> pages)
      : head_dim_(cache.size(-1)) {
    for (const int32_t page : pages) pages_.push_back(harness.download(cache[page]));
  }

  [[nodiscard]] const float* at(int64_t head, int64_t token) const {
    return &pages_[token / kPageTokens][(head * kPageTokens + token % kPageTokens) * head_dim_];
  }

 private:
  int64_t head_dim_;
  std::vector<std::vector<float>> pages_;
};

/// One token's query and its sequence's cache. In MLA, `keys` are the latents and `values` the rope channels.
struct HostOperands {
  std::vector<float> query;
  std::vector<float> rotated_query;
  HostPages keys;
  HostPages values;
};

/// Returns one token's reference output for all heads, from the first `visible` tokens of its sequence.
std::vector<float> attend_plainly(const AttentionCase& shape, const HostOperands& given, int64_t visible) {
  const int64_t width = shape.head_dim;
  std::vector<float> out(given.query.size());
  for (int64_t head = 0; head < shape.heads; ++head) {
    const int64_t kv_head = head / (shape.heads / shape.kv_heads);
    const float* own = &given.query[head * width];
    const float* rotated = given.rotated_query.data() + head * shape.rotated;
    std::vector<double> sum(width);
    double total = 0;
    for (int64_t token = 0; token < visible; ++token) {
      const float* key = given.keys.at(kv_head, token);
      const float* other = given.values.at(kv_head, token);
      const double score = std::inner_product(own, own + width, key, 0.0) +
                           std::inner_product(rotated, rotated + shape.rotated, other, 0.0);
      const double odds = std::exp(score / std::sqrt(width));
      const float* value = shape.rotated > 0 ? key : other;
      for (int64_t i = 0; i < width; ++i) sum[i] += odds * value[i];
      total += odds;
    }
    for (int64_t i = 0; i < width; ++i) out[head * width + i] = static_cast<float>(sum[i] / total);
  }
  return out;
}

double attention_error(Harness& harness, const AttentionCase& shape, const Gqa& op,
                       const Tensor& rope_queries, std::span<const int32_t> pages) {
  const int64_t pages_each = ceil_div(shape.context, kPageTokens);
  double error = 0;
  for (const int64_t sequence : spread_over(shape.sequences, kSampledSequences)) {
    const auto own_pages = pages.subspan(sequence * pages_each, pages_each);
    HostOperands given{.keys = {harness, op.cache.keys, own_pages},
                       .values = {harness, op.cache.values, own_pages}};
    for (const int64_t token : spread_over(shape.new_tokens, kSampledTokens)) {
      const int64_t row = sequence * shape.new_tokens + token;
      const int64_t visible = shape.context - shape.new_tokens + token + 1;
      given.query = harness.download(op.queries[row]);
      if (rope_queries) given.rotated_query = harness.download(rope_queries[row]);
      error = std::max(error,
                       relative_error(harness.download(op.out[row]), attend_plainly(shape, given, visible)));
    }
  }
  return error;
}

Batch upload_batch(Harness& harness, const AttentionCase& shape, const std::vector<int32_t>& pages) {
  const auto sequences = static_cast<int32_t>(shape.sequences);
  const auto tokens = static_cast<int32_t>(shape.new_tokens);
  std::vector<Span> spans(sequences);
  for (int32_t i = 0; i < sequences; ++i) {
    spans[i] = {.slot = i,
                .first_token = i * tokens,
                .token_count = tokens,
                .length = static_cast<int32_t>(shape.context),
                .first_page = i * static_cast<int32_t>(pages.size() / sequences)};
  }
  return {.spans = harness.upload(spans),
          .pages = harness.upload(pages),
          .decode_count = tokens == 1 ? sequences : 0,
          .token_count = sequences * tokens};
}

}  // namespace

Measurement measure_attention(const std::string& device, const AttentionCase& shape) {
  require<InvalidInput>(shape.new_tokens <= shape.context, shape.new_tokens,
                        " new tokens do not fit in a context of ", shape.context);
  require<InvalidInput>(shape.heads % shape.kv_heads == 0, shape.heads, " heads cannot share ",
                        shape.kv_heads, " KV heads evenly");
  const bool latent = shape.rotated > 0;
  require<InvalidInput>(!latent || shape.kv_heads == 1, "latent attention has 1 KV head, not ",
                        shape.kv_heads);
  Harness harness(device);
  const int64_t width = shape.heads * shape.head_dim;
  harness.ops().require_support({.hidden = kScaleBlock,
                                 .heads = shape.heads,
                                 .kv_heads = shape.kv_heads,
                                 .head_dim = latent ? shape.rotated : shape.head_dim,
                                 .vocabulary = 1,
                                 .latent = latent ? shape.head_dim : 0});
  const int64_t page_count = shape.sequences * ceil_div(shape.context, kPageTokens);
  const auto cache_of = [&](int64_t channels) {
    return harness.random(DType::kBF16, {page_count, shape.kv_heads, kPageTokens, channels}, 1);
  };
  const int64_t other_width = latent ? shape.rotated : shape.head_dim;
  std::vector<KvCache> caches{{cache_of(shape.head_dim), cache_of(other_width)}};
  const int copies = Harness::copies_to_defeat_caches(caches[0].keys.bytes() + caches[0].values.bytes());
  while (std::ssize(caches) < copies)
    caches.push_back({harness.clone(caches[0].keys), harness.clone(caches[0].values)});

  std::vector<int32_t> pages(page_count);
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin(), pages.end(), std::mt19937());
  const Shape rows{shape.sequences * shape.new_tokens, width};
  // Scores with a deviation of 2 favour a few keys, so a lost page shows in the output.
  Gqa op{.batch = upload_batch(harness, shape, pages),
         .queries = harness.random(DType::kBF16, rows, 2),
         .scale = 1 / std::sqrt(static_cast<float>(shape.head_dim)),
         .out = harness.zeros(DType::kBF16, rows)};
  const Tensor rotated =
      latent ? harness.random(DType::kBF16, {rows[0], shape.heads * shape.rotated}, 2) : Tensor();
  const auto run = [&](int copy) {
    op.cache = caches[copy];
    if (!latent) return harness.ops().gqa(op);
    harness.ops().mla({op.batch, op.queries, rotated, {op.cache.keys, op.cache.values}, op.scale, op.out});
  };

  run(copies - 1);
  const double error = attention_error(harness, shape, op, rotated, pages);
  require_agreement("attention", error, kTolerance);
  const double mean_visible = shape.context - (shape.new_tokens - 1) / 2.0;
  return {.seconds = harness.time(copies, run).median.count(),
          .error = error,
          .bytes = shape.sequences * shape.context * shape.kv_heads * (shape.head_dim + other_width) *
                   size_of(DType::kBF16),
          .flops = 2 * mean_visible * rows[0] * shape.heads * (2 * shape.head_dim + shape.rotated)};
}

}  // namespace shunter::bench
