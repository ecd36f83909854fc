#include "ops/indexer.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "ops/ops.h"
#include "support/backend.h"

namespace shunter::test {
namespace {

constexpr int64_t kKeyWidth = 128;
constexpr int64_t kTurnedWidth = 64;

struct IndexerCase {
  std::vector<Sequence> sequences;
  int decode_count = 0;
  int64_t heads = 64;
  int64_t top_k = 48;
  int ratio = 1;
  bool has_host_spans = false;
  bool has_least_workspace = false;
  int trailing_padding = 0;
  int skipped_tokens = 0;

  [[nodiscard]] std::string label() const {
    return text(sequences.size(), " spans from ", sequences[0].token_count, " of ", sequences[0].length, ", ",
                heads, " heads, top ", top_k, ", ratio ", ratio);
  }
};

/// A step of the indexer, with poisoned outputs. A test gives it its queries, weights, keys and cache.
struct IndexerTrial {
  IndexerTrial(OpTest& owner, const IndexerCase& shape)
      : test(owner),
        batch(owner.batch_of(shape.sequences, shape.decode_count)),
        page_keys(kPageTokens / shape.ratio) {
    std::vector<int32_t> cache_rows;
    for (Span& span : batch.spans) {
      for (int position = span.length - span.token_count; position < span.length; ++position) {
        positions.push_back(std::max(position, -1));
        cache_rows.push_back(position < 0 ? -1 : static_cast<int32_t>(batch.cache_row(span, position)));
        span_of.push_back(&span);
      }
      span.first_token += shape.skipped_tokens;
      op.most_positions = std::max<int64_t>(op.most_positions, span.length);
    }
    tokens = batch.batch.token_count += shape.trailing_padding;
    positions.resize(tokens, -1);
    cache_rows.resize(tokens, -1);
    op.batch = batch.batch;
    op.batch.spans = test.upload(batch.spans);
    op.batch.skipped_tokens = shape.skipped_tokens;
    if (shape.decode_count > 0) op.batch.decode_width = shape.sequences[0].token_count;
    if (shape.has_host_spans) op.batch.host_spans = batch.spans;
    op.positions = test.upload(positions);
    op.cache_rows = test.upload(cache_rows);
    op.rows = test.poisoned(DType::kI32, {tokens, shape.top_k});
    op.counts = test.poisoned(DType::kI32, {tokens});
    attention_queries = test.random_input(OpTest::act(), {tokens, 16}).tensor;
    op.poisoned = attention_queries.slice(1, 0, 8);
    const int64_t row_tiles = ceil_div(op.most_positions / shape.ratio, kIndexerTileKeys);
    const int64_t score_rows = shape.has_least_workspace ? kLeastScoredTokens : tokens;
    op.workspace = {test.poisoned(DType::kFP8, {tokens * shape.heads, kKeyWidth}),
                    test.poisoned(DType::kF32, {tokens, shape.heads}),
                    test.poisoned(DType::kI32, {tokens + 2, kIndexerPlanWords}),
                    test.poisoned(DType::kI32, {score_rows * row_tiles, kIndexerTileWords})};
  }

  [[nodiscard]] static DType key_type() { return OpTest::act() == DType::kF32 ? DType::kF32 : DType::kFP8; }
  [[nodiscard]] Shape cache_shape(int64_t width) const { return {batch.page_count, 1, page_keys, width}; }
  [[nodiscard]] int ratio() const { return static_cast<int>(kPageTokens / page_keys); }
  [[nodiscard]] int visible(int64_t token) const { return (positions[token] + 1) / ratio(); }
  [[nodiscard]] int32_t row_of(const Span& span, int key) const {
    return static_cast<int32_t>(batch.cache_row(span, key * ratio()) / ratio());
  }
  /// The tokens whose attention queries are NaN.
  [[nodiscard]] std::vector<int64_t> poisoned_tokens() const {
    const std::vector<float> values = test.floats(attention_queries);
    std::vector<int64_t> found;
    for (int64_t token = 0; token < tokens; ++token) {
      if (std::isnan(values[token * attention_queries.size(1)])) found.push_back(token);
    }
    return found;
  }

  OpTest& test;
  TestBatch batch;
  int64_t page_keys;
  int64_t tokens = 0;
  std::vector<int32_t> positions;
  std::vector<const Span*> span_of;
  Tensor attention_queries;
  SelectKeys op;
};

/// Gives a cached key's scale from its number. It decides how the scores are spread.
using ScaleOfKey = std::function<float(Random& random, int key)>;

/// Inputs for which nothing rounds, so that the lists must equal those of a sort. Each query and each new key
/// is 448 in one channel, which stays exact in FP8, and the cached keys are a few vectors of small integers.
class ExactScores {
 public:
  ExactScores(OpTest& test, const IndexerCase& shape, const ScaleOfKey& scale_of)
      : trial_(test, shape), heads_(shape.heads) {
    Random& random = test.random();
    for (int64_t i = 0; i < kVectors * kKeyWidth; ++i)
      vectors_.push_back(static_cast<float>(random.between(-2, 2)));
    for (int channel = 0; channel < kKeyWidth; ++channel) {
      for (int i = 0; i < kKeyWidth; ++i) vectors_.push_back(encoded(channel, i));
    }
    std::vector<float> queries(trial_.tokens * (heads_ + 1) *
                               kKeyWidth);  // A token's key follows its queries.
    for (int64_t head = 0; head < trial_.tokens * (heads_ + 1); ++head) {
      channels_.push_back(random.between(0, kKeyWidth - 1));
      weights_.push_back(static_cast<float>(random.between(-2, 3)));
      queries[head * kKeyWidth + channels_.back()] = kFp8Max;
    }
    const Tensor rows = test.input(queries, OpTest::act(), {trial_.tokens, (heads_ + 1) * kKeyWidth}).tensor;
    trial_.op.queries = rows.slice(1, 0, heads_ * kKeyWidth);
    trial_.op.keys = rows.slice(1, heads_ * kKeyWidth, kKeyWidth);
    trial_.op.weights =
        test.input(weights_, DType::kF32, {trial_.tokens, heads_ + 1}).tensor.slice(1, 0, heads_);
    fill_cache(scale_of);
  }

  void run_and_verify() {
    OpTest& test = trial_.test;
    test.ops().select_keys(trial_.op);
    const std::vector<int32_t> rows = test.download(trial_.op.rows);
    const std::vector<int32_t> counts = test.download(trial_.op.counts);
    const int64_t top_k = trial_.op.rows.size(1);
    std::vector<int64_t> poisoned;
    for (int64_t token = 0; token < trial_.tokens; ++token) {
      const int64_t count = std::min<int64_t>(trial_.visible(token), top_k);
      test.check("counts").equal(token, 0, counts[token], static_cast<double>(count));
      if (count == 0) continue;
      std::vector<std::pair<float, int>> ranked = negated_scores(token);
      std::ranges::nth_element(ranked, ranked.begin() + count - 1);
      ranked.resize(count);
      if (trial_.visible(token) > top_k && std::isinf(std::ranges::min(ranked).first))
        poisoned.push_back(token);
      std::ranges::sort(ranked, {}, &std::pair<float, int>::second);
      Check& lists = test.check("lists");
      for (int64_t i = 0; i < count; ++i)
        lists.equal(token, i, rows[token * top_k + i],
                    trial_.row_of(*trial_.span_of[token], ranked[i].second));
    }
    test.check("poisoned tokens").that(0, 0, 0, trial_.poisoned_tokens() == poisoned);
  }

 private:
  static constexpr int kVectors = 61;

  /// Channel `i` of what the op makes of a vector that is 448 in `channel`.
  static float encoded(int channel, int i) {
    if (IndexerTrial::key_type() == DType::kF32) return i == channel ? kFp8Max : 0;
    return std::popcount(static_cast<unsigned>(channel & i)) % 2 == 0 ? kFp8Max : -kFp8Max;
  }

  /// Rows that hold no key yet are NaN.
  void fill_cache(const ScaleOfKey& scale_of) {
    OpTest& test = trial_.test;
    const int64_t rows = trial_.cache_shape(1).elements();
    const int64_t row_bytes = kKeyWidth * size_of(IndexerTrial::key_type());
    std::vector<uint8_t> codes(kVectors * row_bytes);
    convert(vectors_.data(), DType::kF32, codes.data(), IndexerTrial::key_type(), kVectors * kKeyWidth);
    std::vector<uint8_t> keys(rows * row_bytes, 0xFF);
    vector_of_.resize(rows);
    scales_.resize(rows, NAN);
    for (const Span& span : trial_.batch.spans) {
      for (int key = 0; key < (span.length - span.token_count) / trial_.ratio(); ++key) {
        const int32_t row = trial_.row_of(span, key);
        vector_of_[row] = test.random().between(0, kVectors - 1);
        scales_[row] = scale_of(test.random(), key);
        std::copy_n(&codes[vector_of_[row] * row_bytes], row_bytes, &keys[row * row_bytes]);
      }
    }
    trial_.op.cache = {test.poisoned(IndexerTrial::key_type(), trial_.cache_shape(kKeyWidth)),
                       test.input(scales_, DType::kF32, trial_.cache_shape(1)).tensor};
    test.copy_and_wait(trial_.op.cache.keys.data(), keys.data(), std::ssize(keys));
    for (int64_t token = 0; token < trial_.tokens; ++token) {
      if (trial_.positions[token] < 0 || (trial_.positions[token] + 1) % trial_.ratio() != 0) continue;
      const int32_t row = trial_.row_of(*trial_.span_of[token], trial_.visible(token) - 1);
      vector_of_[row] = kVectors + channels_[token * (heads_ + 1) + heads_];
      scales_[row] = 1;
    }
  }

  /// With each key's number, so that the best pair is the least.
  std::vector<std::pair<float, int>> negated_scores(int64_t token) {
    if (products_.empty()) {
      products_.resize(kKeyWidth * (kVectors + kKeyWidth));
      for (int64_t pair = 0; pair < std::ssize(products_); ++pair) {
        const float* query = &vectors_[(kVectors + pair % kKeyWidth) * kKeyWidth];
        products_[pair] =
            std::inner_product(query, query + kKeyWidth, &vectors_[pair / kKeyWidth * kKeyWidth], 0.0F);
      }
    }
    std::vector<float> sums(kVectors + kKeyWidth);
    for (int64_t head = token * (heads_ + 1); head < token * (heads_ + 1) + heads_; ++head) {
      for (int64_t vector = 0; vector < std::ssize(sums); ++vector)
        sums[vector] += weights_[head] * std::max(products_[vector * kKeyWidth + channels_[head]], 0.0F);
    }
    std::vector<std::pair<float, int>> scores;
    scores.reserve(trial_.visible(token));
    for (int key = 0; key < trial_.visible(token); ++key) {
      const int32_t row = trial_.row_of(*trial_.span_of[token], key);
      const float score = sums[vector_of_[row]] * scales_[row];
      scores.emplace_back(std::isnan(score) ? -INFINITY : -score, key);
    }
    return scores;
  }

  IndexerTrial trial_;
  int64_t heads_;
  std::vector<float> vectors_;   // Those of the cached keys, and then what each channel is encoded as.
  std::vector<float> products_;  // [vector, a query's channel]
  std::vector<int> channels_;    // [token, head], with the key as a last head
  std::vector<float> weights_;
  std::vector<int> vector_of_;  // By cache row.
  std::vector<float> scales_;
};

float spread_scale(Random& random, int /*key*/) { return random.uniform(0.5F, 2); }

void expect_exact_lists(OpTest& test, const IndexerCase& shape, const ScaleOfKey& scale_of = spread_scale) {
  test.run_case(shape.label(), [&] { ExactScores(test, shape, scale_of).run_and_verify(); });
}

TEST_P(OpTest, IndexerListsTheBestKeysOfRandomSteps) {
  const int longest = on_cpu() ? 150 : 3000;
  for (int trial = 0; trial < (on_cpu() ? 6 : 24); ++trial) {
    IndexerCase shape{.decode_count = random().between(0, on_cpu() ? 3 : 40),
                      .heads = random().pick<int64_t>({32, 64}),
                      .top_k = random().pick<int64_t>({1, 17, 48, longest / 6}),
                      .ratio = random().pick<int>({1, 4}),
                      .has_host_spans = trial % 2 == 0,
                      .has_least_workspace = trial % 3 > 0};
    const int width = random().pick<int>({1, 1, 2, 3, kMaxDrafts + 1});
    for (int span = 0; span < shape.decode_count; ++span)
      shape.sequences.push_back(
          {width, random().between(0, 5) == 0 ? 0 : random().between(width, longest * shape.ratio)});
    for (int span = random().between(shape.decode_count > 0 ? 0 : 1, 3); span > 0; --span) {
      const int tokens = random().between(1, longest / 10);
      shape.sequences.push_back(
          {tokens, tokens + random().between(0, 1) * random().between(0, longest * shape.ratio)});
    }
    const bool has_prompts = std::ssize(shape.sequences) > shape.decode_count;
    if (!shape.has_host_spans && has_prompts) {
      shape.sequences.push_back(kPadding);
      shape.trailing_padding = random().between(0, 9);
    }
    if (!shape.has_host_spans && !has_prompts) shape.skipped_tokens = 3 * width;
    expect_exact_lists(*this, shape);
  }
}

// Each spread takes another way through the GPU's selection: more digits, or more candidates than fit.
TEST_P(OpTest, IndexerIsExactHoweverTheScoresAreSpread) {
  const int length = on_cpu() ? 200 : 70'001;
  const std::vector<ScaleOfKey> spreads{
      spread_scale,
      [](Random&, int) { return 1.0F; },
      [](Random&, int) { return 0.0F; },
      [](Random&, int key) { return static_cast<float>(key); },
      [](Random& random, int key) { return key / 16 % 2 == 0 ? 0 : 1 + random.uniform(0, 1e-5F); },
      [](Random& random, int) { return std::exp2(random.uniform(-60, 60)); },
      [](Random&, int key) { return key == 77 ? NAN : 1; }};
  for (const ScaleOfKey& scale_of : spreads) {
    expect_exact_lists(*this,
                       {.sequences = {{1, length}, {1, length / 3}, {5, length / 2}},
                        .decode_count = 2,
                        .heads = 32,
                        .top_k = on_cpu() ? 20 : 2048},
                       scale_of);
  }
}

TEST_P(OpTest, IndexerChoosesAmongManyKeys) {
  expect_exact_lists(*this,
                     {.sequences = {{1, on_cpu() ? 3000 : 1'000'003}}, .decode_count = 1, .top_k = 2048});
  const int tokens = on_cpu() ? 4 : 400;
  expect_exact_lists(
      *this,
      {.sequences = {{tokens, on_cpu() ? 2050 : 60'000}}, .top_k = 2048, .has_least_workspace = !on_cpu()});
  expect_exact_lists(
      *this, {.sequences = {{tokens, 2050}, {tokens, on_cpu() ? 2500 : 60'000}}, .top_k = 512, .ratio = 4});
}

enum class IndexerRope : uint8_t { kHalves, kPairs, kEndOfQueries };

/// Random inputs for prompts that are new, and the scores that they should get, in double precision.
class RoundedScores {
 public:
  RoundedScores(OpTest& test, const IndexerCase& shape, IndexerRope rotation)
      : trial(test, shape),
        heads_(shape.heads),
        queries_(test.random_input(OpTest::act(), {trial.tokens, heads_ * kKeyWidth})),
        keys_(test.random_input(OpTest::act(), {trial.tokens, kKeyWidth}, 3, 2)),
        weights_(test.random_input(DType::kF32, {trial.tokens, heads_})),
        gains_(test.random_input(DType::kF32, {kKeyWidth}, 0.5F, 1)),
        biases_(test.random_input(DType::kF32, {kKeyWidth}, 0.5F)),
        rotary_(test.random_input(DType::kF32, {trial.tokens, kTurnedWidth})) {
    SelectKeys& op = trial.op;
    op.queries = queries_.tensor;
    op.keys = keys_.tensor;
    op.weights = weights_.tensor;
    op.key_norm = gains_.tensor;
    op.key_bias = biases_.tensor;
    op.epsilon = kEpsilon;
    (rotation == IndexerRope::kEndOfQueries ? op.query_rotary : op.rotary) = rotary_.tensor;
    op.interleaved = rotation != IndexerRope::kHalves;
    op.cache = {test.poisoned(IndexerTrial::key_type(), trial.cache_shape(kKeyWidth)),
                test.poisoned(DType::kF32, trial.cache_shape(1))};
  }

  /// Of the first span's keys up to `token`.
  [[nodiscard]] std::vector<double> scores_of(int64_t token) const {
    std::vector<std::vector<double>> queries;
    for (int64_t head = 0; head < heads_; ++head)
      queries.push_back(turned(row(queries_, token * heads_ + head), token));
    std::vector<double> scores(token + 1);
    for (int64_t earlier = 0; earlier <= token; ++earlier) {
      std::vector<double> key = normalized(row(keys_, earlier));
      if (trial.op.rotary) key = turned(key, earlier);
      for (int64_t head = 0; head < heads_; ++head) {
        scores[earlier] +=
            weights_.values[token * heads_ + head] *
            std::max(std::inner_product(key.begin(), key.end(), queries[head].begin(), 0.0), 0.0);
      }
    }
    return scores;
  }

  IndexerTrial trial;

 private:
  static constexpr float kEpsilon = 4;  // As large as the keys' variance, so that it counts.

  static std::vector<double> row(const Input& input, int64_t index) {
    return {input.values.begin() + index * kKeyWidth, input.values.begin() + (index + 1) * kKeyWidth};
  }

  [[nodiscard]] std::vector<double> normalized(std::vector<double> key) const {
    const double mean = std::accumulate(key.begin(), key.end(), 0.0) / kKeyWidth;
    const double variance =
        std::inner_product(key.begin(), key.end(), key.begin(), 0.0) / kKeyWidth - mean * mean;
    for (int64_t i = 0; i < kKeyWidth; ++i)
      key[i] = (key[i] - mean) / std::sqrt(variance + kEpsilon) * gains_.values[i] + biases_.values[i];
    return key;
  }

  [[nodiscard]] std::vector<double> turned(std::vector<double> head, int64_t token) const {
    constexpr int64_t kPairs = kTurnedWidth / 2;
    const int64_t first = trial.op.rotary ? 0 : kKeyWidth - kTurnedWidth;
    for (int64_t pair = 0; pair < kPairs; ++pair) {
      const double cosine = rotary_.values[token * kTurnedWidth + pair];
      const double sine = rotary_.values[token * kTurnedWidth + kPairs + pair];
      double& x = head[first + (trial.op.interleaved ? 2 * pair : pair)];
      double& y = head[first + (trial.op.interleaved ? 2 * pair + 1 : pair + kPairs)];
      std::tie(x, y) = std::pair(x * cosine - y * sine, y * cosine + x * sine);
    }
    return head;
  }

  int64_t heads_;
  Input queries_;
  Input keys_;
  Input weights_;
  Input gains_;
  Input biases_;
  Input rotary_;
};

TEST_P(OpTest, IndexerMisplacesOnlyKeysWithinRoundingOfTheCut) {
  constexpr int kTokens = 70;
  const IndexerCase shape{.sequences = {{kTokens, kTokens}}, .heads = 32, .top_k = 25};
  for (const IndexerRope rotation : {IndexerRope::kHalves, IndexerRope::kPairs, IndexerRope::kEndOfQueries}) {
    run_case(text("rotation ", static_cast<int>(rotation)), [&] {
      const RoundedScores inputs(*this, shape, rotation);
      ops().select_keys(inputs.trial.op);
      const std::vector<int32_t> rows = download(inputs.trial.op.rows);
      for (int token = 30; token < kTokens; token += 3) {
        const std::vector<double> scores = inputs.scores_of(token);
        std::vector<double> sorted = scores;
        std::ranges::sort(sorted, std::greater{});
        const double cut = sorted[shape.top_k - 1];
        const double allowed = (sorted.front() - sorted.back()) * (act() == DType::kF32 ? 1e-5 : 0.04);
        const auto list = std::span(rows).subspan(token * shape.top_k, shape.top_k);
        for (int key = 0; key <= token; ++key) {
          const bool is_listed =
              std::ranges::count(list, inputs.trial.row_of(inputs.trial.batch.spans[0], key)) > 0;
          check("keys").that(token, key, scores[key] - cut,
                             (is_listed ? cut - scores[key] : scores[key] - cut) <= allowed);
        }
      }
    });
  }
}

TEST_P(OpTest, IndexerPoisonsTheTokensThatAnInfinityReaches) {
  // Token 5 is the last of the first span to drop no key, and the second span must stay clean.
  const IndexerCase shape{.sequences = {{8, 8}, {9, 9}}, .heads = 32, .top_k = 6};
  for (const int input : {0, 1, 2}) {
    run_case(text("input ", input), [&] {
      const RoundedScores inputs(*this, shape, IndexerRope::kPairs);
      const SelectKeys& op = inputs.trial.op;
      const Tensor spoiled = std::array{op.queries, op.weights, op.keys}[input][3].slice(0, 21, 1);
      const Tensor infinity = this->input({INFINITY}, spoiled.dtype(), {1}).tensor;
      copy_and_wait(spoiled.data(), infinity.data(), spoiled.bytes());
      ops().select_keys(op);
      const auto wanted = input == 2 ? std::vector<int64_t>{3, 6, 7} : std::vector<int64_t>{3};
      check("poisoned tokens").that(0, 0, 0, inputs.trial.poisoned_tokens() == wanted);
    });
  }
}

TEST_P(OpTest, IndexerListsAreGatheredByToken) {
  run_case("three of four", [&] {
    constexpr int kWidth = 700;
    const std::vector<int32_t> rows = random().permutation(int64_t{4} * kWidth);
    const std::vector<int32_t> counts{kWidth, 5, 0, 513};
    const std::vector<int32_t> tokens{0, 2, 3};
    const GatherLists op{upload(rows).reshape({4, kWidth}), upload(counts), upload(tokens),
                         poisoned(DType::kI32, {3, kWidth}), poisoned(DType::kI32, {3})};
    ops().gather_lists(op);
    const std::vector<int32_t> got = download(op.out_rows);
    for (int index = 0; index < 3; ++index) {
      check("counts").equal(index, 0, download(op.out_counts)[index], counts[tokens[index]]);
      for (int i = 0; i < counts[tokens[index]]; ++i)
        check("rows").equal(index, i, got[index * kWidth + i], rows[tokens[index] * kWidth + i]);
    }
  });
}

}  // namespace
}  // namespace shunter::test
