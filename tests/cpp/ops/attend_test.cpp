#include <algorithm>

#include "backend.h"
#include "reference.h"

namespace shunter::test {
namespace {

struct Heads {
  int64_t kv_heads;
  int64_t group;
  int64_t dim;
  int64_t rotated =
      0;  // If not 0, this is latent attention: there is one KV head, whose keys are its values.
};

struct Attention {
  Heads heads;
  std::vector<Sequence> sequences;
  int decode_count = 0;
  float sharpness = 1;  // The deviation of the scores.
};

int64_t products_in(const Attention& attention) {
  int64_t pairs = 0;
  for (const auto [token_count, length] : attention.sequences) pairs += int64_t{token_count} * length;
  return pairs * attention.heads.kv_heads * attention.heads.group * attention.heads.dim;
}

/// One attention step over a random cache, in which whatever no sequence holds is NaN.
class Trial {
 public:
  Trial(OpTest& test, const Attention& attention)
      : test_(test),
        heads_(attention.heads),
        batch_(test.batch_of(attention.sequences, attention.decode_count)),
        cache_{batch_.page_count, heads_.kv_heads, kPageTokens, heads_.dim},
        width_(heads_.kv_heads * heads_.group * heads_.dim),
        stride_(width_ + (latent() ? 0 : 2 * heads_.kv_heads * heads_.dim)),
        scale_(1 / std::sqrt(static_cast<float>(heads_.dim))),
        keys_(random_cache(heads_.dim)),
        values_(latent() ? keys_ : random_cache(heads_.dim)),
        queries_(random_queries(attention.sharpness)) {
    if (!latent()) return;
    rotated_keys_ = random_cache(heads_.rotated);
    rotated_queries_ =
        test.random_input(OpTest::act(), {batch_.batch.token_count, heads_.group * heads_.rotated}, 3);
  }

  /// With a fresh output.
  Attend op() {
    return {.batch = batch_.batch,
            .queries = queries_.tensor.slice(1, 0, width_),
            .cache = {keys_.tensor, values_.tensor},
            .scale = scale_,
            .out = test_.poisoned(OpTest::act(), {batch_.batch.token_count, width_})};
  }

  void run(const Attend& op) {
    if (!latent()) return test_.ops().attend(op);
    test_.ops().attend_latent({op.batch,
                               op.queries,
                               rotated_queries_.tensor,
                               {keys_.tensor, rotated_keys_.tensor},
                               op.scale,
                               op.out});
  }

  /// Every element must be written. Large steps compare only some of each token's heads.
  void verify(const Tensor& out, int64_t products) {
    constexpr int64_t kReferenceProducts = 20'000'000;
    const auto got = test_.floats(out);
    Check& written = test_.check("finite");
    for (int64_t i = 0; i < std::ssize(got); ++i)
      written.that(i / width_, i % width_, got[i], std::isfinite(got[i]));

    const int64_t head_count = width_ / heads_.dim;
    const int64_t step = std::min(products / kReferenceProducts + 1, head_count);
    for (const Span& span : batch_.spans) {
      for (int i = 0; i < span.token_count; ++i) {
        for (int64_t head = test_.random().bits() % step; head < head_count; head += step) {
          verify_head(span, i, head, got);
        }
      }
    }
  }

 private:
  [[nodiscard]] bool latent() const { return heads_.rotated > 0; }

  [[nodiscard]] int64_t offset(const Span& span, int position, int64_t kv_head) const {
    return cache_offset(cache_, batch_.cache_row(span, position), kv_head);
  }

  Input random_cache(int64_t width) {
    const Shape cache{batch_.page_count, heads_.kv_heads, kPageTokens, width};
    std::vector<float> values(cache.elements(), NAN);
    for (const Span& span : batch_.spans) {
      for (int64_t i = 0; i < span.length * heads_.kv_heads; ++i) {
        const int64_t row = batch_.cache_row(span, static_cast<int>(i % span.length));
        std::generate_n(&values[cache_offset(cache, row, i / span.length)], width,
                        [&] { return test_.random().bell(); });
      }
    }
    return test_.input(std::move(values), OpTest::act(), cache);
  }

  /// A query leans towards its own key and the next, so that a mask that is off by one shows at any length.
  Input random_queries(float sharpness) {
    auto values = test_.random().bells(batch_.batch.token_count * stride_, sharpness);
    for (const Span& span : batch_.spans) {
      for (int i = 0; i < span.token_count && span.length > 0; ++i) {
        const int own = span.length - span.token_count + i;
        const float lean = 0.6F * std::log(static_cast<float>(own + 1)) * scale_;
        for (int position = own; position < std::min(own + 2, span.length); ++position) {
          for (int64_t head = 0; head < width_ / heads_.dim; ++head) {
            const float* key = &keys_.values[offset(span, position, head / heads_.group)];
            float* query = &values[(span.first_token + i) * stride_ + head * heads_.dim];
            for (int64_t c = 0; c < heads_.dim; ++c) query[c] += lean * key[c];
          }
        }
      }
    }
    return test_.input(std::move(values), OpTest::act(), {batch_.batch.token_count, stride_});
  }

  void verify_head(const Span& span, int index, int64_t head, const std::vector<float>& got) {
    const int64_t token = span.first_token + index;
    const int64_t kv_head = head / heads_.group;
    const int visible = span.length - span.token_count + index + 1;
    std::vector<double> scores(visible);
    double peak = -INFINITY;
    for (int position = 0; position < visible; ++position) {
      scores[position] = scale_ * dot(&queries_.values[token * stride_ + head * heads_.dim],
                                      &keys_.values[offset(span, position, kv_head)], heads_.dim);
      if (latent()) {
        scores[position] +=
            scale_ * dot(&rotated_queries_.values[(token * heads_.group + head) * heads_.rotated],
                         &rotated_keys_.values[batch_.cache_row(span, position) * heads_.rotated],
                         heads_.rotated);
      }
      peak = std::max(peak, scores[position]);
    }
    std::vector<double> sums(heads_.dim);
    double total = 0;
    double squares = 0;
    for (int position = 0; position < visible; ++position) {
      const double weight = std::exp(scores[position] - peak);
      const float* value = &values_.values[offset(span, position, kv_head)];
      for (int64_t c = 0; c < heads_.dim; ++c) sums[c] += weight * value[c];
      total += weight;
      squares += weight * weight;
    }
    if (visible == 0) total = 1;
    // Tensor cores take the weights in BF16. The errors add up as the terms do.
    const double slack = (OpTest::on_cpu() ? 3e-4 : 2e-2) * std::sqrt(squares) / total;
    Check& check = test_.check(span.first_token < batch_.batch.decode_count ? "decode rows" : "prefill rows");
    for (int64_t c = 0, column = head * heads_.dim; c < heads_.dim; ++c, ++column) {
      const double wanted = sums[c] / total;
      check.near(token, column, got[token * width_ + column], wanted,
                 slack + precision_of(OpTest::act()) * std::abs(wanted));
    }
  }

  OpTest& test_;
  Heads heads_;
  TestBatch batch_;
  Shape cache_;
  int64_t width_;
  int64_t stride_;
  float scale_;
  Input keys_;
  Input values_;
  Input queries_;
  Input rotated_keys_;
  Input rotated_queries_;
};

std::string describe(const Attention& attention) {
  std::string spans;
  for (size_t i = 0; i < std::min<size_t>(attention.sequences.size(), 10); ++i) {
    spans += text(' ', attention.sequences[i].token_count, '/', attention.sequences[i].length);
  }
  const auto [kv_heads, group, dim, rotated] = attention.heads;
  return text("heads=", kv_heads * group, '/', kv_heads, 'x', dim, '+', rotated,
              " S=", attention.sequences.size(), " decode=", attention.decode_count,
              " sharpness=", attention.sharpness, " tokens/length:", spans);
}

void run_attention(OpTest& test, const Attention& attention) {
  if (products_in(attention) > kMostProducts) return;
  test.run_case(describe(attention), [&] {
    Trial trial(test, attention);
    const Attend op = trial.op();
    trial.run(op);
    trial.verify(op.out, products_in(attention));
    // A back end's workspace must be ready for the next layer.
    const Attend again = trial.op();
    trial.run(again);
    const auto first = test.floats(op.out);
    const auto second = test.floats(again.out);
    Check& same = test.check("a second run");
    for (int64_t i = 0; i < std::ssize(first); ++i) {
      if (std::isfinite(first[i]))
        same.near(i / op.out.size(1), i % op.out.size(1), second[i], first[i], 0.02);
    }
  });
}

Attention decode(Heads heads, const std::vector<int32_t>& lengths, float sharpness = 1) {
  Attention attention{
      .heads = heads, .decode_count = static_cast<int>(lengths.size()), .sharpness = sharpness};
  for (const int32_t length : lengths) attention.sequences.push_back({1, length});
  return attention;
}

TEST_P(OpTest, AttendDecode) {
  for (const Heads heads : std::vector<Heads>{{2, 1, 64},
                                              {8, 2, 64},
                                              {3, 3, 64},
                                              {1, 16, 64},
                                              {2, 1, 128},
                                              {1, 3, 128},
                                              {4, 8, 128},
                                              {2, 16, 128}}) {
    run_attention(*this, decode(heads, {1, 2, 63, 0, 64, 65, 127, 128, 129, 257, 700, 0}));
  }
  for (const int32_t length : {0, 1, 17, 1024, 5000}) run_attention(*this, decode({4, 8, 128}, {length}));
  run_attention(*this, decode({2, 2, 64}, {4097, 3, 0, 2048}));
  run_attention(*this, decode({2, 8, 128}, {3000, 1, 130, 64}, 30));
  for (const int count : {64, 300}) {
    std::vector<int32_t> lengths(count);
    for (int32_t& length : lengths) length = std::max(random().between(-15, 30000 / count), 0);
    lengths[7] = 2500;
    run_attention(*this, decode({2, 8, count == 64 ? 128 : 64}, lengths));
  }
}

TEST_P(OpTest, AttendPrefill) {
  for (const Heads heads : std::vector<Heads>{{2, 1, 64},
                                              {4, 2, 64},
                                              {3, 3, 64},
                                              {1, 16, 64},
                                              {2, 1, 128},
                                              {1, 3, 128},
                                              {2, 8, 128},
                                              {1, 16, 128}}) {
    run_attention(*this, {heads, {{1, 1}, {2, 2}, {63, 63}, {64, 64}, {65, 65}, {128, 128}, {129, 129}}});
    run_attention(*this, {heads, {{5, 66}, {100, 137}, {1, 200}, {64, 128}, {130, 321}}});
  }
  run_attention(*this, {{2, 8, 128}, {{1300, 1300}}});
  run_attention(*this, {{2, 2, 64}, {{140, 5000}}});
  run_attention(*this, {{1, 8, 128}, {{300, 300}, {70, 1025}}, 0, 30});
  Attention crowd{.heads = {2, 3, 64}};
  for (int i = 0; i < 300; ++i) crowd.sequences.push_back({i % 9 + 1, i % 9 + 1 + i % 4 * 31});
  run_attention(*this, crowd);
}

TEST_P(OpTest, AttendRandomMixedBatches) {
  std::vector<int64_t> dims{64, 128};
  if (on_cpu()) dims.insert(dims.end(), {6, 16, 24, 80});
  for (int round = 0; round < 20; ++round) {
    Attention attention{.heads = {random().between(1, 3), random().pick<int64_t>({1, 2, 3, 4, 5, 8, 16}),
                                  random().pick(dims)},
                        .decode_count = random().between(1, 5),
                        .sharpness = random().pick<float>({1, 3})};
    for (int i = 0; i < attention.decode_count; ++i)
      attention.sequences.push_back({1, random().between(1, 600)});
    if (round % 3 == 0) attention.sequences.back() = kPadding;
    for (int left = random().between(1, 3); left > 0; --left) {
      const int32_t tokens = random().between(1, random().pick<int32_t>({1, 20, 150}));
      attention.sequences.push_back({tokens, tokens + random().between(0, 200)});
    }
    if (round % 4 == 0) attention.sequences.push_back(kPadding);
    with_each_instruction_set([&] { run_attention(*this, attention); });
  }
}

TEST_P(OpTest, AttendLatent) {
  // A task on the GPU has 64 rows of (token, head).
  for (const int64_t count : {1, 3, 16, 64, 72, 128}) {
    const Heads heads{1, count, on_cpu() && count > 3 ? 40 : 512, on_cpu() && count > 3 ? 8 : 64};
    run_attention(*this, decode(heads, {1, 2, 63, 0, 64, 65, 128, 257, 700, 0}));
    run_attention(*this, {heads, {{1, 1}, {2, 2}, {63, 63}, {65, 65}, {5, 66}, {1, 200}, {30, 137}}});
    run_attention(*this, {heads, {{1, 300}, kPadding, {9, 70}, kPadding}, 2, 10});
  }
  if (on_cpu()) return;  // The rest is about how SMs share the work.
  for (const int32_t length : {0, 1, 9000}) run_attention(*this, decode({1, 128, 512, 64}, {length}));
  std::vector<int32_t> lengths(200);
  for (int32_t& length : lengths) length = std::max(random().between(-15, 300), 0);
  run_attention(*this, decode({1, 128, 512, 64}, lengths));
  run_attention(*this, {{1, 32, 512, 64}, {{700, 700}, {20, 3000}}});
}

// The CPU promises the same bits.
TEST_P(OpTest, AttendGivesATokenTheSameResultInAnyChunk) {
  constexpr int32_t kLength = 150;
  const Attention attention{{2, 3, 64}, {{kLength, kLength}}};
  for (const int32_t chunk : {1, 7, 64}) {
    run_case(text("chunks of ", chunk), [&] {
      Trial trial(*this, attention);
      const Attend whole = trial.op();
      ops().attend(whole);
      std::vector<Span> spans;
      for (int32_t first = 0; first < kLength; first += chunk) {
        const int32_t count = std::min(chunk, kLength - first);
        spans.push_back({.first_token = first, .token_count = count, .length = first + count});
      }
      Attend cut = trial.op();
      cut.batch.spans = upload(spans);
      cut.batch.decode_count = chunk == 1 ? kLength : 0;
      ops().attend(cut);
      const auto together = floats(whole.out);
      const auto apart = floats(cut.out);
      Check& same = check("out");
      for (int64_t i = 0; i < std::ssize(apart); ++i) {
        same.near(i / cut.out.size(1), i % cut.out.size(1), apart[i], together[i], on_cpu() ? 0 : 0.04);
      }
    });
  }
}

}  // namespace
}  // namespace shunter::test
