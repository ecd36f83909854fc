#include <algorithm>
#include <numeric>

#include "support/backend.h"
#include "support/reference.h"

namespace shunter::test {
namespace {

struct Routing {
  int64_t tokens;
  int64_t experts;
  int64_t top_k;
};

enum class Logits : uint8_t { kDistinct, kTied, kSkewed, kWithNan };

std::vector<float> random_logits(Random& random, const Routing& sizes, Logits kind) {
  auto logits = random.bells(sizes.tokens * sizes.experts, 2);
  for (int64_t i = 0; i < std::ssize(logits); ++i) {
    // Adding zero turns -0 into 0.
    if (kind == Logits::kTied) logits[i] = std::round(logits[i]) + 0.0F;
    if (kind == Logits::kSkewed) logits[i] += i % sizes.experts % 7 == 1 ? 120 : 100;
    if (kind == Logits::kWithNan && (i / sizes.experts % 3 == 0 || random.between(0, 20) == 0))
      logits[i] = NAN;
  }
  return logits;
}

bool is_local(const Route& op, int32_t expert) {
  return expert >= op.first_expert && expert < op.first_expert + op.local_count();
}

/// The totals started at the poison, which is -1.
void verify_load(OpTest& test, const ExpertLoad& load, std::span<const ExpertGroup> groups) {
  if (!load.touched) return;
  std::vector<int64_t> rows(load.rows.size(0), -1);
  int64_t touched = -1;
  for (const ExpertGroup& group : groups) {
    rows[group.expert] += group.row_count;
    touched += group.row_count > 0 ? 1 : 0;
  }
  EXPECT_EQ(test.download<int64_t>(load.touched)[0], touched);
  EXPECT_EQ(test.download<int64_t>(load.rows), rows);
}

void verify_choices(OpTest& test, const Route& op, const std::vector<float>& logits,
                    const std::vector<int32_t>& positions) {
  const int64_t count = op.logits.size(1);
  const int64_t top_k = op.top_k();
  const int64_t choices = op.experts.size(1);
  const auto experts = test.download(op.experts);
  const auto weights = test.floats(op.weights);
  Check& expert_check = test.check("experts");
  Check& weight_check = test.check("weights");
  for (int64_t token = 0; token < std::ssize(positions); ++token) {
    const std::span row(&logits[token * count], count);
    const std::span got(&experts[token * choices], top_k);
    const bool padding = positions[token] < 0;
    if (!padding && std::ranges::any_of(row, [](float logit) { return std::isnan(logit); })) {
      for (int64_t i = 0; i < top_k; ++i) {
        const bool valid = got[i] >= 0 && got[i] < count && std::ranges::count(got, got[i]) == 1;
        test.check("valid, distinct experts despite NaN").that(token, i, got[i], valid);
      }
      continue;
    }
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    if (!padding)
      std::ranges::stable_sort(order, std::greater{}, [&](int32_t expert) { return row[expert]; });
    const auto share = [&](int64_t rank) { return std::exp(double{row[order[rank]]} - row[order[0]]); };
    double total = 0;
    for (int64_t rank = 0; rank < (op.renormalize ? top_k : count); ++rank) total += share(rank);
    for (int64_t i = 0; i < top_k; ++i) {
      const double weight = padding || (op.groups && !is_local(op, order[i])) ? 0 : share(i) / total;
      expert_check.equal(token, i, got[i], padding ? -1 : order[i]);
      weight_check.near(token, i, weights[token * choices + i], weight, 1e-4 * weight);
    }
  }
}

/// Checks the groups against the op's own choices.
void verify_groups(OpTest& test, const Route& op) {
  const int64_t choices = op.experts.size(1);
  const auto experts = test.download(op.experts);
  const auto groups = test.download<ExpertGroup>(op.groups);
  const auto row_tokens = test.download(op.row_tokens);
  auto row_pairs = test.download(op.row_pairs);
  std::map<int32_t, std::vector<int32_t>> pairs_of;
  for (int32_t pair = 0; pair < std::ssize(experts); ++pair) {
    if (experts[pair] == op.logits.size(1)) {
      pairs_of[op.local_count()].push_back(pair);
    } else if (is_local(op, experts[pair])) {
      pairs_of[experts[pair] - op.first_expert].push_back(pair);
    }
  }
  std::vector<ExpertGroup> wanted;
  int32_t row = 0;
  Check& token_check = test.check("row_tokens");
  Check& pair_check = test.check("row_pairs, sorted within a group");
  for (const auto& [expert, pairs] : pairs_of) {
    const auto count = static_cast<int32_t>(pairs.size());
    wanted.push_back({expert, row, count});
    for (int32_t at = row; at < row + count; ++at) {
      token_check.that(at, 0, row_tokens[at], row_tokens[at] == row_pairs[at] / choices);
    }
    std::sort(row_pairs.begin() + row, row_pairs.begin() + row + count);
    for (int32_t i = 0; i < count; ++i, ++row) pair_check.equal(row, 0, row_pairs[row], pairs[i]);
  }
  wanted.resize(groups.size());
  Check& group_check = test.check("groups");
  for (int64_t i = 0; i < std::ssize(groups); ++i) {
    group_check.equal(i, 0, groups[i].expert, wanted[i].expert);
    group_check.equal(i, 1, groups[i].first_row, wanted[i].first_row);
    group_check.equal(i, 2, groups[i].row_count, wanted[i].row_count);
  }
  std::erase_if(wanted, [&](const ExpertGroup& group) { return group.expert == op.local_count(); });
  verify_load(test, op.load, wanted);
}

/// Poisons what `op` writes when it groups rows.
void add_outputs(OpTest& test, Route& op, int64_t top_k) {
  const Shape choices{op.logits.size(0), top_k + op.shared_count()};
  const int64_t pairs = choices.elements();
  const int64_t experts = op.local_count() + op.shared_count();
  op.experts = test.poisoned(DType::kI32, choices);
  op.weights = test.poisoned(DType::kF32, choices);
  op.groups = test.poisoned(DType::kI32, {std::min(experts, pairs), kWords<ExpertGroup>});
  op.row_tokens = test.poisoned(DType::kI32, {pairs});
  op.row_pairs = test.poisoned(DType::kI32, {pairs});
  op.counts = test.poisoned(DType::kI32, {ceil_div(pairs, kPairsPerCount), experts});
}

void run_routing(OpTest& test, const Routing& sizes, Logits kind, int padding_period, int ranks = 1,
                 int rank = 0) {
  const auto [tokens, experts, top_k] = sizes;
  const auto logits = random_logits(test.random(), sizes, kind);
  std::vector<int32_t> positions(tokens);
  for (int32_t token = 0; token < tokens; ++token)
    positions[token] = (token + 1) % padding_period == 0 ? -1 : token;
  const auto local = static_cast<int>(ceil_div(experts, ranks));
  Route op{.logits = test.input(logits, DType::kF32, {tokens, experts}).tensor,
           .positions = test.upload(positions),
           .renormalize = test.random().between(0, 1) == 1,
           .first_expert = rank * local,
           .local_experts = ranks > 1 ? local : 0};
  add_outputs(test, op, top_k);
  if (kind != Logits::kTied) op.load = {test.poisoned(DType::kI64, {1}), test.poisoned(DType::kI64, {local})};
  test.stream().zero(op.experts.data(), op.experts.bytes());  // The poison is also padding's answer.
  test.ops().route(op);
  verify_choices(test, op, logits, positions);
  verify_groups(test, op);

  const Route only_choices{op.logits, op.positions, op.renormalize, op.experts, op.weights};
  test.ops().route(only_choices);
  verify_choices(test, only_choices, logits, positions);
}

TEST_P(OpTest, Route) {
  for (const Routing sizes : std::vector<Routing>{{1, 128, 8},
                                                  {1, 4, 4},
                                                  {2, 8, 1},
                                                  {7, 32, 8},
                                                  {33, 40, 6},
                                                  {64, 128, 8},
                                                  {65, 512, 32},
                                                  {300, 5, 2},
                                                  {1025, 256, 10},
                                                  {6000, 128, 8}}) {
    for (const Logits kind : {Logits::kDistinct, Logits::kTied, Logits::kSkewed, Logits::kWithNan}) {
      run_case(text("T=", sizes.tokens, " E=", sizes.experts, " k=", sizes.top_k, ' ',
                    std::array{"distinct", "tied", "skewed", "NaN"}[static_cast<int>(kind)]),
               [&] { run_routing(*this, sizes, kind, kind == Logits::kSkewed ? 10000 : 5); });
    }
  }
  run_case("only padding", [&] { run_routing(*this, {3, 32, 8}, Logits::kDistinct, 1); });
}

TEST_P(OpTest, RouteGroupsOnlyTheLocalExperts) {
  // With 7 ranks, the last has room for experts that do not exist, or has none at all.
  for (const Routing sizes : std::vector<Routing>{{1, 128, 8}, {20, 10, 3}, {700, 512, 8}}) {
    for (const int rank : {0, 3, 6}) {
      run_case(text("T=", sizes.tokens, " E=", sizes.experts, " rank ", rank),
               [&] { run_routing(*this, sizes, Logits::kDistinct, 5, 7, rank); });
    }
  }
}

void run_shared_choice(OpTest& test, const Routing& sizes, int64_t hidden, bool is_gated, int ranks) {
  const auto [tokens, experts, top_k] = sizes;
  const auto logits = random_logits(test.random(), sizes, Logits::kSkewed);
  std::vector<int32_t> positions(tokens);
  for (int32_t& position : positions) position = test.random().between(-1, 5);
  const Input rows = test.random_input(OpTest::act(), {tokens, hidden});
  const Input gate = test.random_input(DType::kF32, {hidden}, 2 / std::sqrt(static_cast<float>(hidden)));
  const auto local = static_cast<int>(ceil_div(experts, ranks));
  Route op{.logits = test.input(logits, DType::kF32, {tokens, experts}).tensor,
           .positions = test.upload(positions),
           .first_expert = (ranks - 1) * local,
           .local_experts = local,
           .load = {test.poisoned(DType::kI64, {1}), test.poisoned(DType::kI64, {local})},
           .shared = {rows.tensor, is_gated ? gate.tensor : Tensor()}};
  add_outputs(test, op, top_k);
  test.ops().route(op);
  verify_choices(test, op, logits, positions);
  verify_groups(test, op);
  const auto ids = test.download(op.experts);
  const auto weights = test.floats(op.weights);
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t pair = token * (top_k + 1) + top_k;
    const bool live = positions[token] >= 0;
    const double product = dot(&rows.values[token * hidden], gate.values.data(), hidden);
    const double weight = is_gated ? 1 / (1 + std::exp(-product)) : 1;
    test.check("shared id").equal(token, 0, ids[pair], live ? static_cast<double>(experts) : -1);
    test.check("shared weight").near(token, 0, weights[pair], live ? weight : 0, 1e-4 * weight);
  }
}

TEST_P(OpTest, RouteMakesTheSharedExpertEveryTokensLastChoice) {
  for (const int64_t tokens : {1, 24, 25, 455, 456, 2500}) {
    for (const int64_t experts : {10, 256, 511}) {
      const Routing sizes{tokens, experts, experts > 256 ? 32 : 8};
      const int ranks = random().pick<int>({1, 1, 4});
      const int64_t hidden = random().pick<int64_t>({16, 144, 2048});
      const bool is_gated = random().between(0, 3) > 0;
      run_case(text("T=", tokens, " E=", experts, " ranks=", ranks, " hidden=", hidden, " gated=", is_gated),
               [&] { run_shared_choice(*this, sizes, hidden, is_gated, ranks); });
    }
  }
}

/// A token's experts under `rule`, best first. Empty if rounding could change them.
std::vector<int32_t> best_by_scores(std::vector<double> scores, const ScoreRule& rule, int64_t top_k) {
  bool close = false;
  const auto ranked = [&](std::span<const double> values, int64_t count) {
    std::vector<int32_t> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater{}, [&](int32_t i) { return values[i]; });
    for (int64_t i = 0; i < count && i + 1 < std::ssize(order); ++i)
      close = close || values[order[i]] - values[order[i + 1]] < 1e-5;
    return order;
  };
  const size_t size = scores.size() / rule.groups;
  std::vector<double> sums;
  for (int group = 0; group < rule.groups; ++group) {
    const std::span own(&scores[group * size], size);
    const auto order = ranked(own, 0);
    sums.push_back(own[order[0]] + own[order[1]]);
  }
  const auto groups = ranked(sums, rule.kept_groups);
  for (int place = rule.kept_groups; place < rule.groups; ++place)
    std::fill_n(&scores[groups[place] * size], size, -INFINITY);
  auto best = ranked(scores, top_k);
  best.resize(close ? 0 : top_k);
  return best;
}

double reference_score(Scoring scoring, double logit) {
  return scoring == Scoring::kSigmoid ? 1 / (1 + std::exp(-logit)) : std::sqrt(std::log1p(std::exp(logit)));
}

void run_biased_routing(OpTest& test, const Routing& sizes, int groups, int kept_groups,
                        Scoring scoring = Scoring::kSigmoid) {
  const auto [tokens, count, top_k] = sizes;
  const Input logits = test.random_input(DType::kF32, {tokens, count}, 2);
  // Negative, so that an expert of a dropped group would win if its score were set to 0.
  const Input bias = test.random_input(DType::kF32, {count}, 0.3F, -2);
  Route op{.logits = logits.tensor,
           .positions = test.upload(std::vector<int32_t>(tokens)),
           .renormalize = groups != 4,
           .rule = {scoring, bias.tensor, groups, kept_groups},
           .scale = 2.5F};
  add_outputs(test, op, top_k);
  test.ops().route(op);
  verify_groups(test, op);
  const auto experts = test.download(op.experts);
  const auto weights = test.floats(op.weights);
  int64_t decided = 0;
  for (int64_t token = 0; token < tokens; ++token) {
    std::vector<double> unbiased(count);
    std::vector<double> scores(count);
    for (int64_t i = 0; i < count; ++i) {
      unbiased[i] = reference_score(scoring, logits.values[token * count + i]);
      scores[i] = unbiased[i] + bias.values[i];
    }
    const auto best = best_by_scores(scores, op.rule, top_k);
    decided += best.empty() ? 0 : 1;
    double total = 0;
    for (const int32_t expert : best) total += unbiased[expert];
    for (int64_t i = 0; i < std::ssize(best); ++i) {
      const double weight = op.scale * unbiased[best[i]] / (op.renormalize ? total : 1);
      test.check("experts").equal(token, i, experts[token * top_k + i], best[i]);
      test.check("weights").near(token, i, weights[token * top_k + i], weight, 1e-4 * weight);
    }
  }
  EXPECT_GT(decided, tokens * 9 / 10);
}

TEST_P(OpTest, RouteBySigmoidWithinTheBestGroups) {
  for (const int64_t tokens : {1, 40, 700}) {
    run_case(text("DeepSeek T=", tokens), [&] { run_biased_routing(*this, {tokens, 256, 8}, 8, 4); });
    run_case(text("5 warps T=", tokens), [&] { run_biased_routing(*this, {tokens, 160, 6}, 5, 2); });
    run_case(text("Kimi T=", tokens), [&] { run_biased_routing(*this, {tokens, 384, 8}, 1, 1); });
    run_case(text("groups of 3 T=", tokens), [&] { run_biased_routing(*this, {tokens, 12, 6}, 4, 2); });
    run_case(text("32 groups T=", tokens), [&] { run_biased_routing(*this, {tokens, 480, 5}, 32, 3); });
  }
}

TEST_P(OpTest, RouteBySqrtSoftplus) {
  for (const Routing& sizes : {Routing{1, 256, 6}, Routing{200, 384, 6}, Routing{30, 11, 11}})
    run_case(text("E=", sizes.experts),
             [&] { run_biased_routing(*this, sizes, 1, 1, Scoring::kSqrtSoftplus); });
}

// With few experts, most rows of the table repeat one. The logits reach where 1 + exp(logit) rounds to 1.
TEST_P(OpTest, RouteByTokenId) {
  constexpr int32_t kVocabulary = 50;
  for (const Routing& sizes : {Routing{1, 256, 6}, Routing{900, 384, 6}, Routing{20, 5, 4}}) {
    run_case(text("E=", sizes.experts), [&] {
      const auto [tokens, count, top_k] = sizes;
      const Input logits = random_input(DType::kF32, {tokens, count}, 10, -5);
      std::vector<int32_t> table(kVocabulary * top_k);
      for (int32_t& expert : table) expert = random().between(0, static_cast<int32_t>(count) - 1);
      std::vector<int32_t> ids(tokens);
      for (int32_t& id : ids) id = random().between(0, kVocabulary - 1);
      Route op{
          .logits = logits.tensor,
          .positions = upload(std::vector<int32_t>(tokens)),
          .rule = {.scoring = Scoring::kSqrtSoftplus, .table = upload(table).reshape({kVocabulary, top_k})},
          .scale = 1.5F,
          .token_ids = upload(ids)};
      add_outputs(*this, op, top_k);
      ops().route(op);
      verify_groups(*this, op);
      const auto experts = download(op.experts);
      const auto weights = floats(op.weights);
      for (int64_t token = 0; token < tokens; ++token) {
        const std::span row(&table[ids[token] * top_k], top_k);
        const auto score = [&](int32_t expert) {
          return reference_score(Scoring::kSqrtSoftplus, logits.values[token * op.logits.size(1) + expert]);
        };
        double total = 0;
        for (const int32_t expert : row) total += score(expert);
        for (int64_t i = 0; i < top_k; ++i) {
          const bool is_first = std::ranges::find(row, row[i]) == row.begin() + i;
          const auto repeats = static_cast<double>(is_first ? std::ranges::count(row, row[i]) : 0);
          const double weight = op.scale * repeats * score(row[i]) / total;
          check("experts").equal(token, i, experts[token * top_k + i], is_first ? row[i] : -1);
          check("weights").near(token, i, weights[token * top_k + i], weight, 1e-4 * weight);
        }
      }
    });
  }
}

TEST_P(OpTest, ListGroups) {
  for (const int32_t experts : {1, 16, 45}) {
    run_case(text(experts, " experts"), [&] {
      std::vector<int32_t> counts(experts);
      std::vector<int32_t> starts(experts);
      for (int32_t& count : counts) count = static_cast<int32_t>(random().between(0, 2));
      std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
      const ListGroups op{.counts = upload(counts),
                          .starts = upload(starts),
                          .groups = poisoned(DType::kI32, {experts, kWords<ExpertGroup>}),
                          .load = {poisoned(DType::kI64, {1}), poisoned(DType::kI64, {experts})}};
      ops().list_groups(op);
      const auto groups = download<ExpertGroup>(op.groups);
      for (int32_t l = 0; l < experts; ++l) {
        EXPECT_EQ(std::tuple(groups[l].expert, groups[l].first_row, groups[l].row_count),
                  std::tuple(l, starts[l], counts[l]));
      }
      verify_load(*this, op.load, groups);
    });
  }
}

}  // namespace
}  // namespace shunter::test
