#include "ops/sparse_attention.h"

#include <algorithm>
#include <complex>

#include "support/backend.h"
#include "support/reference.h"

namespace shunter::test {
namespace {

/// The lengths of a token's two lists.
using Counts = std::array<int32_t, 2>;

struct SparseCase {
  int64_t heads = 1;
  std::vector<Counts> tokens;
  bool has_rope_keys = false;  // If so, the second lists are empty.
  bool has_extras = false;     // Sinks, and without rope keys also the queries' norm and the rotations.
  bool fp8_tables = false;
  bool fp8_out = false;
  int step = 0;  // If not 0, the second table's lists are parts of one, with this step.
};

std::ostream& operator<<(std::ostream& out, const SparseCase& given) {
  return out << given.tokens.size() << " tokens from " << given.tokens[0][0] << " + " << given.tokens[0][1]
             << " rows, " << given.heads << " heads, rope keys " << given.has_rope_keys << ", extras "
             << given.has_extras << ", FP8 " << given.fp8_tables << given.fp8_out << ", step " << given.step;
}

/// Tables in which every row that no list may name is NaN, and a plain reference.
class SparseTrial {
 public:
  SparseTrial(OpTest& test, SparseCase given) : test_(test), given_(std::move(given)) {
    const bool rotates = given_.has_extras && !given_.has_rope_keys;
    op_ = {
        .scale = 1 / std::sqrt(static_cast<float>(width_)), .normalizes_queries = rotates, .epsilon = 0.5F};
    for (int table = 0; table < 2; ++table) {
      values_[table] = random_table(width_, given_.fp8_tables ? DType::kFP8 : OpTest::act());
      op_.tables[table] = {.values = values_[table].tensor, .chosen = random_lists(table)};
    }
    if (std::ranges::all_of(lists_[1], &std::vector<int32_t>::empty)) op_.tables[1] = {};
    if (given_.has_rope_keys) {
      rope_keys_ = random_table(rope_width_, OpTest::act());
      rope_queries_ = test.random_input(OpTest::act(), {tokens(), given_.heads * rope_width_});
      op_.tables[0].rope_keys = rope_keys_.tensor;
      op_.rope_queries = rope_queries_.tensor;
    }
    if (given_.has_extras) op_.sinks = (sinks_ = test.random_input(DType::kF32, {given_.heads}, 2, 3)).tensor;
    if (rotates)
      op_.rotary = (rotary_ = test.random_input(DType::kF32, {tokens(), rope_width_}, 0.7F)).tensor;
    queries_ = random_queries();
    op_.queries = queries_.tensor.slice(1, 0, given_.heads * width_);
  }

  SparseAttention& op() { return op_; }

  std::vector<float> run() {
    op_.out =
        test_.poisoned_matrix(given_.fp8_out ? DType::kFP8 : OpTest::act(), tokens(), given_.heads * width_);
    test_.ops().sparse_attention(op_);
    std::vector<float> got = test_.floats(op_.out.values);
    if (given_.fp8_out) {
      const std::vector<float> scales = test_.floats(op_.out.scales);
      for (size_t i = 0; i < got.size(); ++i) got[i] *= scales[i / kScaleBlock];
    }
    return got;
  }

  void run_and_verify() {
    const std::vector<float> got = run();
    Check& written = test_.check("finite results");
    for (int64_t head = 0; head < tokens() * given_.heads; ++head) {
      const double squares = dot(&got[head * width_], &got[head * width_], width_);
      written.that(head / given_.heads, head % given_.heads, squares, std::isfinite(squares));
    }
    // The reference is slow, so the heads take turns.
    const int64_t apart = std::clamp<int64_t>(tokens() * given_.heads / 64, 1, given_.heads);
    for (int64_t token = 0; token < tokens(); ++token) {
      for (int64_t head = token * 7 % apart; head < given_.heads; head += apart)
        verify(token, head, &got[(token * given_.heads + head) * width_]);
    }
  }

 private:
  static constexpr int32_t kUnusedApart = 5;

  [[nodiscard]] int64_t tokens() const { return std::ssize(given_.tokens); }
  [[nodiscard]] int64_t query_stride() const { return given_.heads * width_ + 64; }
  int32_t random_row() {
    return test_.random().between(0, table_rows_ / kUnusedApart - 1) * kUnusedApart +
           test_.random().between(1, kUnusedApart - 1);
  }

  Input random_table(int64_t width, DType dtype) {
    std::vector<float> values = test_.random().bells(table_rows_ * width);
    for (int64_t row = 0; row < table_rows_; row += kUnusedApart)
      std::fill_n(&values[row * width], width, NAN);
    return test_.input(std::move(values), dtype, {table_rows_ / kUnusedApart, kUnusedApart, width});
  }

  /// Whatever is not an item of a list is far outside the table.
  RowLists random_lists(int table) {
    std::vector<int32_t> counts;
    for (const Counts& both : given_.tokens) counts.push_back(both[table]);
    const int32_t most = std::max(std::ranges::max(counts), 1);
    const bool shares = table == 1 && given_.step > 0;
    const int32_t step = shares ? given_.step : 1;
    const int32_t stride = most + 3;
    std::vector<int32_t> rows(shares ? stride * step : tokens() * stride, INT32_MAX / 2);
    std::vector<int32_t> starts;
    for (int32_t item = 0; item < stride && shares; ++item) rows[item * step] = random_row();
    for (int32_t token = 0; token < tokens(); ++token) {
      starts.push_back(shares ? token % 3 * step : token * stride);
      std::vector<int32_t>& list = lists_[table].emplace_back();
      for (int32_t item = 0; item < counts[token]; ++item) {
        int32_t& row = rows[starts.back() + item * step];
        list.push_back(shares ? row : row = random_row());
      }
    }
    if (shares) return {test_.upload(rows), test_.upload(counts), test_.upload(starts), step};
    return {test_.upload(rows).reshape({tokens(), stride}).slice(1, 0, most), test_.upload(counts)};
  }

  /// Each head leans towards one row, often at an end of a list, so that one lost row shows among many.
  /// Padding gets NaN.
  Input random_queries() {
    std::vector<float> values(tokens() * query_stride(), NAN);
    for (int64_t token = 0; token < tokens(); ++token) {
      const auto [first_count, second_count] = given_.tokens[token];
      for (int64_t head = 0; head < given_.heads && first_count + second_count > 0; ++head) {
        const int table = first_count == 0 || (second_count > 0 && test_.random().between(0, 1) == 1) ? 1 : 0;
        const std::vector<int32_t>& list = lists_[table][token];
        const int32_t row =
            test_.random().pick<int32_t>({list.front(), list.back(), test_.random().pick(list)});
        // Some scores pass the earlier ones by so much that a kernel must rescale its sums.
        const float lean = test_.random().pick<float>({1, 1, 2.5F}) * op_.scale *
                           std::log(static_cast<float>(first_count + second_count));
        const float size = op_.normalizes_queries ? test_.random().uniform(0.5F, 4) : 1;
        for (int64_t i = 0; i < width_; ++i) {
          values[token * query_stride() + head * width_ + i] =
              size * (test_.random().bell() + lean * values_[table].values[row * width_ + i]);
        }
      }
    }
    return test_.input(std::move(values), OpTest::act(), {tokens(), query_stride()});
  }

  void rotate(auto& values, int64_t token, double direction) const {
    for (int64_t i = 0; i < rope_width_ / 2 && op_.rotary; ++i) {
      const float* turn = &rotary_.values[token * rope_width_ + i];
      auto* pair = &values[width_ - rope_width_ + 2 * i];
      const auto turned = std::complex<double>(pair[0], pair[1]) *
                          std::complex<double>(turn[0], direction * turn[rope_width_ / 2]);
      pair[0] = turned.real();
      pair[1] = turned.imag();
    }
  }

  void verify(int64_t token, int64_t head, const float* got) {
    if (given_.tokens[token] == Counts{})
      return test_.check("padding").equal(token, head, dot(got, got, width_), 0);
    const float* given = &queries_.values[token * query_stride() + head * width_];
    std::vector<float> query(given, given + width_);
    const double rms =
        op_.normalizes_queries ? std::sqrt(dot(given, given, width_) / width_ + op_.epsilon) : 1;
    rotate(query, token, 1);
    std::vector<double> sums(width_);
    double total = op_.sinks ? std::exp(sinks_.values[head]) : 0;
    for (int table = 0; table < 2; ++table) {
      for (const int32_t row : lists_[table][token]) {
        const float* value = &values_[table].values[row * width_];
        double score = dot(query.data(), value, width_) / rms;
        if (given_.has_rope_keys) {
          score += dot(&rope_queries_.values[(token * given_.heads + head) * rope_width_],
                       &rope_keys_.values[row * rope_width_], rope_width_);
        }
        const double weight = std::exp(op_.scale * score);
        for (int64_t i = 0; i < width_; ++i) sums[i] += weight * value[i];
        total += weight;
      }
    }
    rotate(sums, token, -1);
    double error = 0;
    double size = 0;
    for (int64_t i = 0; i < width_; ++i) {
      error += std::pow(got[i] - sums[i] / total, 2);
      size += std::pow(sums[i] / total, 2);
    }
    const double tolerance = (OpTest::act() == DType::kF32 ? 1e-5 : 0.01) + (given_.fp8_out ? 0.04 : 0);
    test_.check("a head's relative error").near(token, head, std::sqrt(error / size), 0, tolerance);
  }

  OpTest& test_;
  SparseCase given_;
  int64_t width_ = !OpTest::on_cpu() ? 512 : given_.fp8_out ? kScaleBlock : 48;
  int64_t rope_width_ = OpTest::on_cpu() ? 8 : 64;
  int32_t table_rows_ = OpTest::on_cpu() ? 200 : 1000;
  std::array<Input, 2> values_;
  std::array<std::vector<std::vector<int32_t>>, 2> lists_;
  Input rope_keys_;
  Input queries_;
  Input rope_queries_;
  Input sinks_;
  Input rotary_;
  SparseAttention op_;
};

void check_sparse_case(OpTest& test, SparseCase given) {
  for (Counts& counts : given.tokens) {
    if (given.has_rope_keys) counts = {counts[0] + counts[1], 0};
  }
  test.run_case(text(given), [&] { SparseTrial(test, given).run_and_verify(); });
}

TEST_P(OpTest, SparseAttentionTakesListsOfAnyLength) {
  const std::vector<Counts> edges{{1, 0},  {0, 1},   {0, 0},    {31, 33}, {64, 0},
                                  {65, 1}, {63, 64}, {128, 16}, {0, 129}, {0, 0}};
  for (int round = 0; round < 8; ++round) {
    const SparseCase given{.heads = round % 3 == 0 ? 50 : 3,
                           .tokens = edges,
                           .has_rope_keys = round % 2 == 1,
                           .has_extras = round / 2 % 2 == 0,
                           .fp8_tables = round >= 4,
                           .fp8_out = round % 3 == 1,
                           .step = round % 3};
    check_sparse_case(*this, given);
  }
}

// On a GPU these take every schedule: several teams for a token, ranges of tiles, and whole tokens in turn.
TEST_P(OpTest, SparseAttentionMatchesThePlainReference) {
  const std::vector<int32_t> sizes =
      on_cpu() ? std::vector{1, 2, 9} : std::vector{1, 1, 2, 5, 16, 40, 70, 150, 600};
  for (int round = 0; round < 4 * std::ssize(sizes); ++round) {
    const int32_t tokens = sizes[round / 4];
    const auto either = [&] { return random().between(0, 1) == 1; };
    SparseCase given{.heads = on_cpu() || tokens > 150 ? random().pick<int64_t>({1, 5, 17})
                                                       : random().pick<int64_t>({2, 16, 24, 64, 72, 128}),
                     .has_rope_keys = round % 2 == 0,
                     .has_extras = round % 2 == 1 || either(),
                     .fp8_tables = either(),
                     .fp8_out = either(),
                     .step = random().between(0, 2)};
    const int32_t most = on_cpu() ? 150 : tokens > 40 ? 300 : 1920;
    const bool is_skewed = round % 4 >= 2;
    for (int32_t token = 0; token < tokens; ++token) {
      const int32_t limit = random().between(0, 15) == 0 ? 4 * most : most / 4;
      given.tokens.push_back(is_skewed ? Counts{random().between(0, 70), random().between(0, limit)}
                                       : Counts{128, most});
      if (is_skewed && token % 11 == 10) given.tokens.back() = {};
    }
    check_sparse_case(*this, given);
  }
}

TEST_P(OpTest, SparseAttentionKeepsNanToItsToken) {
  for (int round = 0; round < 8; ++round) {
    const bool in_query = round % 2 == 0;
    const SparseCase given{.heads = round < 4 ? 3 : 40,
                           .tokens = std::vector<Counts>(round < 4 ? 3 : 20, {round < 4 ? 700 : 60, 0}),
                           .has_rope_keys = round / 2 % 2 == 0,
                           .has_extras = true,
                           .fp8_out = round % 3 == 0};
    run_case(text(given, in_query ? ", NaN in a query" : ", NaN in a row"), [&] {
      SparseTrial trial(*this, given);
      const SparseAttention& op = trial.op();
      const int32_t unused_row = 0;
      const int32_t nans = -1;
      if (in_query) {
        copy_and_wait(op.queries[1].data(), &nans, sizeof(nans));
      } else {
        copy_and_wait(op.tables[0].chosen.rows[1].data<int32_t>() + 50, &unused_row, sizeof(unused_row));
      }
      const std::vector<float> got = trial.run();
      const int64_t width = op.queries.size(1) / given.heads;
      for (int64_t i = 0; i < std::ssize(got); ++i) {
        const int64_t token = i / width / given.heads;
        const int64_t head = i / width % given.heads;
        check("NaN").that(token, head, got[i],
                          std::isnan(got[i]) == (token == 1 && (!in_query || head == 0)));
      }
    });
  }
}

}  // namespace
}  // namespace shunter::test
