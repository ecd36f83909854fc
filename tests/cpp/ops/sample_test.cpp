#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "ops/token_bans.h"
#include "support/backend.h"

namespace shunter::test {
namespace {

constexpr int32_t kMostHistory = 300;
constexpr int32_t kMostBiases = 40;

struct Row {
  SamplingRow settings;
  std::vector<float> logits;
  std::vector<int32_t> history{0};
  std::vector<LogitBias> biases;
};

/// Samples all `rows` in one op, from shuffled slots, and checks what it did to the history.
std::vector<Sampled> sample_rows(OpTest& test, const std::vector<Row>& rows) {
  const int64_t count = std::ssize(rows);
  const auto slots = test.random().permutation(count);
  constexpr int64_t kWidth = kMostHistory + 1;
  std::vector<float> logits;
  std::vector<Span> spans;
  std::vector<SamplingRow> settings;
  std::vector<int32_t> history(count * kWidth, 1);
  std::vector<LogitBias> biases(count * kMostBiases, {1, 1000});  // What an earlier sequence left.
  for (int32_t i = 0; i < count; ++i) {
    const Row& row = rows[i];
    logits.insert(logits.end(), row.logits.begin(), row.logits.end());
    spans.push_back({slots[i], i, 1, static_cast<int32_t>(row.history.size()), 0});
    settings.push_back(row.settings);
    settings.back().bias_count = static_cast<int32_t>(row.biases.size());
    std::ranges::copy(row.history, &history[slots[i] * kWidth]);
    std::ranges::copy(row.biases, &biases[int64_t{slots[i]} * kMostBiases]);
  }
  const Sample op{.logits = test.input(logits, DType::kF32, {count, std::ssize(rows[0].logits)}).tensor,
                  .spans = test.upload(spans),
                  .settings = test.upload(settings),
                  .biases = test.upload(biases).reshape({count, kMostBiases, 2}),
                  .history = test.upload(history).reshape({count, kWidth}),
                  .out = test.poisoned(DType::kI32, {count, kWords<Sampled>})};
  test.ops().sample(op);

  auto out = test.download<Sampled>(op.out);
  for (int64_t i = 0; i < count; ++i) {
    const bool wanted = settings[i].wanted != 0;
    if (wanted) history[slots[i] * kWidth + spans[i].length] = out[i].token;
    const bool valid = out[i].token >= 0 && out[i].token < op.logits.size(1);
    test.check("valid ids, for wanted rows only")
        .that(i, 0, out[i].token, wanted ? valid : out[i].token == -1);
  }
  const auto stored = test.download(op.history);
  Check& history_check = test.check("history");
  for (int64_t i = 0; i < std::ssize(stored); ++i)
    history_check.equal(i / kWidth, i % kWidth, stored[i], history[i]);
  const auto after = test.floats(op.logits);
  const bool unchanged = std::memcmp(after.data(), logits.data(), op.logits.bytes()) == 0;
  test.check("logits unchanged").that(0, 0, 0, unchanged);
  return out;
}

std::vector<double> adjusted_scores(const Row& row) {
  std::vector<double> scores(row.logits.begin(), row.logits.end());
  for (const LogitBias& bias : row.biases) scores[bias.token] += bias.bias;
  std::vector<int32_t> seen = row.history;
  std::ranges::sort(seen);
  seen.erase(std::unique(seen.begin(), seen.end()), seen.end());
  for (const int32_t token : seen) {
    double& score = scores[token];
    score = score > 0 ? score / row.settings.repetition_penalty : score * row.settings.repetition_penalty;
    const auto uses = std::count(row.history.begin() + row.settings.prompt_length, row.history.end(), token);
    if (uses > 0)
      score -= row.settings.frequency_penalty * static_cast<double>(uses) + row.settings.presence_penalty;
  }
  return scores;
}

/// The lowest score that is kept. A positive `margin` loosens min-p and top-p; a negative one tightens them.
double lowest_kept(const std::vector<double>& falling, const SamplingRow& settings, double margin) {
  std::vector<double> weights;
  for (int64_t rank = 0; rank < std::ssize(falling); ++rank) {
    const double weight = std::exp((falling[rank] - falling[0]) / settings.temperature);
    if (weight < std::min(1.0, settings.min_p * (1 - margin))) break;
    if (settings.top_k > 0 && rank >= settings.top_k && falling[rank] < falling[settings.top_k - 1]) break;
    weights.push_back(weight);
  }
  size_t last = weights.size() - 1;
  if (settings.top_p < 1) {
    std::partial_sum(weights.begin(), weights.end(), weights.begin());
    const double needed = (settings.top_p + margin) * weights.back();
    last = std::min<size_t>(last, std::ranges::lower_bound(weights, needed) - weights.begin());
  }
  return falling[last];
}

/// The token that must be drawn; or `got`, if rounding could have made it the winner.
int32_t expected_token(const Row& row, int32_t got) {
  const auto scores = adjusted_scores(row);
  const auto best = static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
  if (row.settings.temperature == 0) return best;
  auto falling = scores;
  std::ranges::sort(falling, std::greater{});
  const uint64_t key = noise_key(row.settings.seed, static_cast<int>(row.history.size()));
  const auto noisy = [&](int32_t token) {
    return (scores[token] - scores[best]) / row.settings.temperature + gumbel_noise(key, token);
  };
  constexpr double kMargin = 1e-4;
  const double surely_kept = lowest_kept(falling, row.settings, -kMargin);
  int32_t winner = best;
  for (int32_t token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] >= surely_kept && noisy(token) > noisy(winner)) winner = token;
  }
  const bool close =
      scores[got] >= lowest_kept(falling, row.settings, kMargin) && noisy(got) > noisy(winner) - 1e-3;
  return close ? got : winner;
}

void verify_row(OpTest& test, int64_t index, const Row& row, const Sampled& got) {
  const int64_t vocabulary = std::ssize(row.logits);
  if (row.settings.wanted == 0 || got.token < 0 || got.token >= vocabulary) return;
  test.check("token").equal(index, 0, got.token, expected_token(row, got.token));

  std::vector<int32_t> order(vocabulary);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, order.begin() + std::min<int64_t>(vocabulary, kMaxTopLogprobs), {},
                            [&](int32_t token) { return std::pair(-row.logits[token], token); });
  const double peak = row.logits[order[0]];
  double total = 0;
  for (const float logit : row.logits) total += std::exp(logit - peak);
  const auto logprob = [&](int32_t token) { return row.logits[token] - peak - std::log(total); };
  test.check("logprob").near(index, 0, got.logprob, logprob(got.token), 2e-4);
  for (int i = 0; i < row.settings.top_logprobs; ++i) {
    test.check("top_tokens").equal(index, i, got.top_tokens[i], i < vocabulary ? order[i] : -1);
    if (i < vocabulary)
      test.check("top_logprobs").near(index, i, got.top_logprobs[i], logprob(order[i]), 2e-4);
  }
}

/// The history and the biases name likely tokens, so that they change the outcome.
Row random_row(Random& random, int32_t vocabulary, const SamplingRow& settings, int style) {
  Row row{.settings = settings, .logits = random.bells(vocabulary, 2, random.pick<float>({-20, 0, 90}))};
  row.settings.seed = uint64_t{random.bits()} << 20U;
  auto likely = random.permutation(vocabulary);
  likely.resize(std::min(vocabulary, kMostBiases));
  if (style % 2 == 0) {
    for (const int32_t token : likely) row.logits[token] += 10;
  }
  for (int32_t token = 0; token < vocabulary; ++token) {
    if (style % 3 == 1) row.logits[token] = std::round(row.logits[token]) + 0.0F;  // Ties, and no -0.
    if (style % 4 == 2 && token % 3 == 1) row.logits[token] = -1e30F;
  }
  row.history.resize(random.pick<int32_t>({1, 9, 40, kMostHistory}));
  for (int32_t& token : row.history) token = random.pick(likely);
  row.settings.prompt_length = random.between(1, static_cast<int32_t>(row.history.size()));
  for (int i = 0; i < std::min(settings.bias_count, vocabulary); ++i) {
    row.biases.push_back({likely[i], i == 0 ? -100 : random.uniform(-6, 6)});
  }
  return row;
}

void run_settings(OpTest& test, const std::string& name, const SamplingRow& settings) {
  for (const int32_t vocabulary : {5, 333, 49155, 151936}) {
    test.run_case(text(name, ", vocabulary=", vocabulary), [&] {
      std::vector<Row> rows(vocabulary < 1000 ? 70 : 300000 / vocabulary);
      for (Row& row : rows)
        row = random_row(test.random(), vocabulary, settings, test.random().between(0, 11));
      if (rows.size() > 3) rows[3].settings.wanted = 0;
      const auto out = sample_rows(test, rows);
      for (int64_t i = 0; i < std::ssize(rows); ++i) verify_row(test, i, rows[i], out[i]);
    });
  }
}

constexpr SamplingRow kEverything{.temperature = 3,
                                  .top_k = 20,
                                  .top_p = 0.7F,
                                  .min_p = 0.2F,
                                  .repetition_penalty = 1.07F,
                                  .frequency_penalty = 0.21F,
                                  .presence_penalty = 0.43F,
                                  .bias_count = 7,
                                  .top_logprobs = 5};

TEST_P(OpTest, SampleGreedily) {
  run_settings(*this, "plain", {});
  run_settings(*this, "20 log-probabilities", {.top_logprobs = kMaxTopLogprobs});
  run_settings(*this, "bias", {.bias_count = kMostBiases, .top_logprobs = 3});
  run_settings(*this, "repetition", {.repetition_penalty = 1.3F});
  run_settings(*this, "frequency", {.frequency_penalty = 0.73F, .top_logprobs = 1});
  run_settings(*this, "presence", {.presence_penalty = -1.9F});
}

TEST_P(OpTest, SampleWithFilters) {
  run_settings(*this, "temperature", {.temperature = 0.7F});
  run_settings(*this, "tiny temperature alone", {.temperature = 1e-30F});
  run_settings(*this, "tiny temperature", {.temperature = 1e-30F, .top_p = 0.9F});
  run_settings(*this, "top-k 1", {.temperature = 1, .top_k = 1});
  run_settings(*this, "top-k 3", {.temperature = 50, .top_k = 3});
  run_settings(*this, "top-k 2000", {.temperature = 20, .top_k = 2000});
  run_settings(*this, "top-p", {.temperature = 1.5F, .top_p = 0.6F});
  run_settings(*this, "tiny top-p", {.temperature = 2, .top_p = 1e-9F});
  run_settings(*this, "min-p", {.temperature = 4, .min_p = 0.6F});
  run_settings(*this, "min-p 1", {.temperature = 1, .min_p = 1});
  run_settings(*this, "everything", kEverything);
}

// Small enough for compute-sanitizer's racecheck.
TEST_P(OpTest, SampleOneRowThroughEveryStep) {
  run_case("everything", [&] {
    const Row row = random_row(random(), 5001, kEverything, 0);
    verify_row(*this, 0, row, sample_rows(*this, {row})[0]);
  });
  run_case("nothing", [&] {
    const Row row = random_row(random(), 5001, {.temperature = 1}, 0);
    verify_row(*this, 0, row, sample_rows(*this, {row})[0]);
  });
}

TEST_P(OpTest, SampleRowsWithDifferentSettings) {
  for (const int32_t vocabulary : {64, 5001}) {
    run_case(text("vocabulary=", vocabulary), [&] {
      // A GPU's unfiltered path takes the first 1,024.
      std::vector<Row> rows(vocabulary < 1000 ? 1500 : 256);
      for (Row& row : rows) {
        const SamplingRow settings{.wanted = random().pick<int32_t>({0, 1, 1, 1}),
                                   .temperature = random().pick<float>({0, 0.3F, 1, 5}),
                                   .top_k = random().pick<int32_t>({0, 0, 2, 50, 100000}),
                                   .top_p = random().pick<float>({1, 1, 0.3F, 0.95F}),
                                   .min_p = random().pick<float>({0, 0, 0.1F}),
                                   .repetition_penalty = random().pick<float>({1, 1, 0.93F}),
                                   .frequency_penalty = random().pick<float>({0, 0, 0.37F}),
                                   .bias_count = random().pick<int32_t>({0, 0, 3}),
                                   .top_logprobs = random().pick<int32_t>({0, 0, 4})};
        row = random_row(random(), vocabulary, settings, random().between(0, 11));
      }
      const auto out = sample_rows(*this, rows);
      for (int64_t i = 0; i < std::ssize(rows); ++i) verify_row(*this, i, rows[i], out[i]);
    });
  }
}

TEST_P(OpTest, SampleGivesValidIdsAndReportsNanForBrokenLogits) {
  for (const int32_t vocabulary : {5, 333, 49155}) {
    for (const float broken : {NAN, -INFINITY, INFINITY}) {
      run_case(text(broken, ", vocabulary=", vocabulary), [&] {
        std::vector<Row> rows;
        for (const SamplingRow& settings : std::vector<SamplingRow>{{.top_logprobs = 4},
                                                                    {},
                                                                    {.temperature = 1},
                                                                    {.temperature = 1e-42F, .top_k = 3},
                                                                    {.temperature = 1, .top_p = 0.5F},
                                                                    {.temperature = 1, .min_p = 0.1F}}) {
          for (const int32_t step : {1, 3, vocabulary}) {
            rows.push_back(random_row(random(), vocabulary, settings, 0));
            for (int32_t token = vocabulary - 1; token >= 0; token -= step)
              rows.back().logits[token] = broken;
          }
        }
        const auto out = sample_rows(*this, rows);
        for (int64_t i = 0; i < std::ssize(out); ++i)
          check("a logprob of NaN").that(i, 0, out[i].logprob, std::isnan(out[i].logprob));
      });
    }
  }
}

TEST_P(OpTest, SampleDrawsFromTheSoftmaxOfWhatTheFiltersKeep) {
  // At temperature 2 the weights are 8, 1, 4, 2, 6, 3, 5, 7. Top-k drops 1; then top-p 0.9 of 35 drops 2.
  const std::vector<double> weights{8, 1, 4, 2, 6, 3, 5, 7};
  constexpr double kKeptWeight = 33;
  constexpr int kBatches = 32;
  constexpr int kRows = 256;
  std::vector<double> counts(weights.size());
  for (int batch = 0; batch < kBatches; ++batch) {
    run_case("chi-square", [&] {
      std::vector<Row> rows(kRows, {.settings = {.temperature = 2, .top_k = 7, .top_p = 0.9F}});
      for (int i = 0; i < kRows; ++i) {
        for (const double weight : weights)
          rows[i].logits.push_back(static_cast<float>(2 * std::log(weight)));
        rows[i].settings.seed = batch;
        rows[i].history.resize(i + 1);
      }
      for (const Sampled& sampled : sample_rows(*this, rows)) ++counts.at(sampled.token);
    });
  }
  EXPECT_EQ(counts[1] + counts[3], 0);
  double chi_square = 0;
  for (const int token : {0, 2, 4, 5, 6, 7}) {
    const double expected = kBatches * kRows * weights[token] / kKeptWeight;
    chi_square += std::pow(counts[token] - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, 20.5) << testing::PrintToString(counts);  // The 99.9th percentile for 5 degrees.
}

void ban(Row& row, TokenBan record) { row.biases.push_back(std::bit_cast<LogitBias>(record)); }

/// Bans likely tokens in every way. Returns a row that must give the same draw: it has huge biases for the
/// bans that hold.
Row add_bans(Random& random, Row& row) {
  Row twin = row;
  const auto vocabulary = static_cast<int32_t>(row.logits.size());
  const auto position = static_cast<int32_t>(row.history.size());
  const auto forbid = [&](int32_t token) { twin.biases.push_back({token, -1e32F}); };
  std::vector<int32_t> likely(vocabulary);
  std::iota(likely.begin(), likely.end(), 0);
  std::ranges::partial_sort(likely, likely.begin() + 6, {},
                            [&](int32_t token) { return -row.logits[token]; });
  likely.resize(6);

  const int32_t first = random.between(0, vocabulary / 2);
  const int32_t end = first + random.between(0, vocabulary / 2);
  ban(row, TokenBan::range(first, end));
  for (int32_t token = first; token < end; ++token) forbid(token);
  for (int word = 0; word < 6; ++word) {
    const int32_t parts = std::min(random.between(0, 3), position);
    const int32_t misspelt = random.between(-2, parts - 1);
    for (int32_t part = 0; part < parts; ++part)
      ban(row, TokenBan::word_part(row.history[position - parts + part] + (part == misspelt ? 1 : 0)));
    const int32_t last = random.pick(likely);
    ban(row, TokenBan::word_end(last, parts));
    if (misspelt < 0 && position - parts >= row.settings.prompt_length) forbid(last);

    const int32_t stop = random.pick(likely);
    const int32_t from = position + random.between(-1, 1);
    ban(row, TokenBan::before_position(stop, from));
    if (from > position) forbid(stop);
  }
  return twin;
}

TEST_P(OpTest, SampleKeepsToItsBans) {
  for (const int32_t vocabulary : {333, 49155}) {
    for (const SamplingRow& settings : {SamplingRow{}, SamplingRow{.temperature = 0.8F}, kEverything}) {
      run_case(text("temperature=", settings.temperature, ", vocabulary=", vocabulary), [&] {
        std::vector<Row> rows(vocabulary < 1000 ? 100 : 4);
        std::vector<Row> twins;
        for (Row& row : rows) {
          row = random_row(random(), vocabulary, settings, 0);
          twins.push_back(add_bans(random(), row));
        }
        const auto out = sample_rows(*this, rows);
        for (int64_t i = 0; i < std::ssize(rows); ++i) verify_row(*this, i, twins[i], out[i]);
      });
    }
  }
}

TEST_P(OpTest, SampleEndsEarlyOnlyIfItMustAndReportsWhenNothingIsLeft) {
  run_case("only token 4000 is allowed", [&] {
    std::vector<Row> rows;
    for (const SamplingRow& settings : {SamplingRow{}, SamplingRow{.temperature = 0.01F}, kEverything}) {
      Row row = random_row(random(), 5001, settings, 0);
      ban(row, TokenBan::range(0, 4000));
      ban(row, TokenBan::range(4001, 5001));
      for (const int32_t token : {17, 4000}) ban(row, TokenBan::before_position(token, kMostHistory + 1));
      rows.push_back(row);
      ban(row, TokenBan::word_end(4000, 0));
      rows.push_back(row);
    }
    const auto out = sample_rows(*this, rows);
    for (int64_t i = 0; i < std::ssize(rows); i += 2) {
      check("the end token").that(i, 0, out[i].token, out[i].token == 4000 && std::isfinite(out[i].logprob));
      check("no token").that(i, 0, out[i + 1].logprob, out[i + 1].logprob == -INFINITY);
    }
  });
}

TEST_P(OpTest, SampleEndsReasoningThatIsOverItsBudget) {
  constexpr int32_t kVocabulary = 49155;
  constexpr int32_t kStart = 7;
  constexpr int32_t kEnd = 30000;
  constexpr int32_t kLikeliest = 11;
  struct Case {
    std::vector<int32_t> output;
    std::optional<int32_t> start_token;
    int32_t expected;
  };
  const std::vector<Case> cases = {{{1, 2}, {}, kLikeliest},
                                   {{1, 2, 3}, {}, kEnd},
                                   {{1, 2, 3, 4}, {}, kEnd},
                                   {{kEnd, 2, 3}, {}, kLikeliest},
                                   {{1, 2, 3, kEnd}, {}, kLikeliest},
                                   {{kStart, 2, 3}, kStart, kEnd},
                                   {{1, kStart, 3}, kStart, kLikeliest}};
  run_case("the budget ends after three tokens", [&] {
    std::vector<Row> rows;
    for (const Case& one : cases) {
      for (const SamplingRow& settings : {SamplingRow{}, SamplingRow{.temperature = 0.8F}, kEverything}) {
        Row row = random_row(random(), kVocabulary, settings, 0);
        row.logits[kLikeliest] = 1000;
        row.history = {kStart, kEnd};  // An earlier turn's reasoning does not count.
        row.settings.prompt_length = 2;
        row.history.insert(row.history.end(), one.output.begin(), one.output.end());
        for (const auto& [first, end] : {std::pair(0, kEnd), std::pair(kEnd + 1, kVocabulary)}) {
          for (const TokenBan record : TokenBan::while_thinking(first, end, 5, kEnd, one.start_token))
            ban(row, record);
        }
        rows.push_back(row);
      }
    }
    const auto out = sample_rows(*this, rows);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const int32_t expected = cases[i / 3].expected;
      check("token").equal(i, 0, out[i].token, expected);
    }
  });
}

// The CPU skips a token whose limit cannot win, so a limit that is too low would change draws.
TEST(Noise, StaysBelowItsLimit) {
  const uint64_t key = noise_key(7, 3);
  for (int token = 0; token < (1 << 20); ++token) {
    ASSERT_LT(gumbel_noise(key, token), noise_limit(key, token)) << "token " << token;
  }
}

}  // namespace
}  // namespace shunter::test
