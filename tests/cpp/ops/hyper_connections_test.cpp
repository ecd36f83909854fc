#include "ops/hyper_connections.h"

#include <algorithm>

#include "support/backend.h"
#include "support/reference.h"

namespace shunter::test {
namespace {

constexpr float kHyperEpsilon = 1e-3F;
constexpr float kHyperNormEpsilon = 1e-2F;
constexpr float kHyperUpdateScale = 0.75F;

struct HyperCase {
  int64_t tokens;
  int64_t hidden;
  int64_t update_rows = 1;  // With more than one, they have weights, and a shared row follows.
  StreamState first_state = StreamState::kEmpty;
  int iterations = 20;
  int64_t streams = 4;
};

/// The weights between two blocks, and the update that the first of them made.
struct Junction {
  Input projection;
  Input bias;
  Input scales;
  Input norm;
  Input rows;
  Input weights;
  Input shared;

  Junction(OpTest& test, const HyperCase& c, bool is_head) {
    const int64_t logits = is_head ? c.streams : c.streams * (c.streams + 2);
    const int64_t width = c.streams * c.hidden;
    projection = test.random_input(DType::kF32, {logits, width}, 1 / std::sqrt(static_cast<float>(width)));
    bias = test.random_input(DType::kF32, {logits});
    scales = test.random_input(DType::kF32, {is_head ? 1 : 3}, 0.5F, 1.5F);
    norm = test.random_input(DType::kF32, {c.hidden}, 0.2F, 1);
    rows = test.random_input(OpTest::act(), {c.tokens * c.update_rows, c.hidden});
    if (c.update_rows == 1) return;
    weights = test.random_input(DType::kF32, {c.tokens, c.update_rows}, 0.4F);
    shared = test.random_input(OpTest::act(), {c.tokens, c.hidden});
  }

  [[nodiscard]] double update(const HyperCase& c, int64_t token, int64_t channel) const {
    if (c.update_rows == 1) return rows.values[token * c.hidden + channel];
    double sum = shared.values[token * c.hidden + channel];
    for (int64_t row = token * c.update_rows; row < (token + 1) * c.update_rows; ++row)
      sum += double{weights.values[row]} * rows.values[row * c.hidden + channel];
    return sum;
  }
};

/// One token's.
struct HyperCoefficients {
  std::vector<double> pre;
  std::vector<double> post;
  std::vector<double> comb;
};

HyperCoefficients reference_coefficients(const HyperCase& c, const Junction& junction, const float* streams) {
  const int64_t n = c.streams;
  const int64_t width = n * c.hidden;
  const double rms = std::sqrt(dot(streams, streams, width) / static_cast<double>(width) + kHyperNormEpsilon);
  HyperCoefficients out;
  for (int64_t i = 0; i < std::ssize(junction.bias.values); ++i) {
    const int64_t run = std::min<int64_t>(i / n, 2);
    const double z =
        dot(streams, &junction.projection.values[i * width], width) / rms * junction.scales.values[run] +
        junction.bias.values[i];
    if (run == 0) out.pre.push_back(1 / (1 + std::exp(-z)) + kHyperEpsilon);
    if (run == 1) out.post.push_back(2 / (1 + std::exp(-z)));
    if (run == 2) out.comb.push_back(std::exp(z));
  }
  const auto normalize = [&](bool rows, double epsilon) {
    std::vector<double> sums(n, epsilon);
    for (int64_t i = 0; i < std::ssize(out.comb); ++i) sums[rows ? i / n : i % n] += out.comb[i];
    for (int64_t i = 0; i < std::ssize(out.comb); ++i) out.comb[i] /= sums[rows ? i / n : i % n];
  };
  normalize(true, 0);
  for (double& value : out.comb) value += kHyperEpsilon;
  for (int iteration = 0; iteration < c.iterations; ++iteration) {
    if (iteration > 0) normalize(true, kHyperEpsilon);
    normalize(false, kHyperEpsilon);
  }
  return out;
}

/// Two blocks' ops and then the head's, on one batch.
class HyperTrial {
 public:
  HyperTrial(OpTest& test, const HyperCase& c)
      : test_(test),
        case_(c),
        first_(test.random_input(OpTest::act(), {c.tokens, c.streams * c.hidden})),
        junctions_{{test, c, false}, {test, c, false}, {test, c, true}} {}

  /// What each op left.
  struct Results {
    std::vector<float> streams;
    std::vector<float> normed;
    std::vector<float> quantized;
  };

  /// Runs the ops on the first `tokens`.
  std::vector<Results> run(int64_t tokens) {
    const HyperCase& c = case_;
    const Tensor streams = test_.poisoned(OpTest::act(), {tokens, c.streams * c.hidden});
    if (c.first_state == StreamState::kGiven)
      test_.copy_and_wait(streams.data(), first_.tensor.data(), streams.bytes());
    const Tensor coefficients = test_.poisoned(DType::kF32, {tokens, c.streams * (c.streams + 1)});
    const Tensor workspace =
        test_.poisoned(DType::kF32, {tokens, ceil_div(c.hidden, kHyperSliceChannels) * kHyperSliceSums});
    std::vector<Results> all;
    for (const Junction& j : junctions_) {
      const auto own = [&](const Tensor& rows) {
        return rows ? rows.first(rows.size(0) / c.tokens * tokens) : rows;
      };
      const HyperConnect op{
          .norm = {.residual = streams,
                   .update = {own(j.rows.tensor), own(j.weights.tensor), kHyperUpdateScale,
                              own(j.shared.tensor)},
                   .weight = j.norm.tensor,
                   .epsilon = kHyperNormEpsilon,
                   .out = test_.poisoned(OpTest::act(), {tokens, c.hidden}),
                   .quantized = test_.poisoned_matrix(DType::kFP8, tokens, c.hidden)},
          .weights = {j.projection.tensor, j.bias.tensor, j.scales.tensor, c.iterations, kHyperEpsilon},
          .state = all.empty() ? c.first_state : StreamState::kConnected,
          .coefficients = coefficients,
          .workspace = workspace};
      test_.ops().hyper_connect(op);
      all.push_back(
          {test_.floats(streams), test_.floats(op.norm.out), test_.floats(op.norm.quantized.values)});
      const std::vector<float> scales = test_.floats(op.norm.quantized.scales);
      for (int64_t i = 0; i < tokens * c.hidden; ++i)
        all.back().quantized[i] *=
            scales[i / c.hidden * ceil_div(c.hidden, kScaleBlock) + i % c.hidden / kScaleBlock];
    }
    return all;
  }

  /// Each op's reference starts from the streams that the op before it stored, so roundings do not add up.
  void verify(const std::vector<Results>& all, int64_t token) {
    const auto [tokens, hidden, update_rows, first_state, iterations, n] = case_;
    const double precision = precision_of(OpTest::act());
    HyperCoefficients by{.post = std::vector<double>(n, 1), .comb = std::vector<double>(n * n)};
    for (int64_t k = 0; first_state == StreamState::kGiven && k < n; ++k) by.comb[k * n + k] = 1;
    const float* before = &first_.values[token * n * hidden];
    Check& stream_check = test_.check("streams");
    Check& normed_check = test_.check("normed");
    Check& fp8_check = test_.check("FP8");
    for (size_t index = 0; index < all.size(); ++index) {
      const Junction& junction = junctions_[index];
      const float* after = &all[index].streams[token * n * hidden];
      for (int64_t i = 0; i < n * hidden; ++i) {
        double wanted = by.post[i / hidden] * kHyperUpdateScale * junction.update(case_, token, i % hidden);
        for (int64_t j = 0; j < n; ++j)
          wanted += by.comb[j * n + i / hidden] * before[j * hidden + i % hidden];
        stream_check.near(token, i, after[i], wanted, 2e-4 + precision / 2 * std::abs(wanted));
      }
      by = reference_coefficients(case_, junction, after);
      std::vector<float> collapsed(hidden);
      for (int64_t i = 0; i < n * hidden; ++i)
        collapsed[i % hidden] += static_cast<float>(by.pre[i / hidden] * after[i]);
      const std::vector<double> wanted =
          rms_normalized(collapsed.data(), junction.norm.values, kHyperNormEpsilon);
      for (int64_t i = 0; i < hidden; ++i) {
        const double size = std::abs(wanted[i]);
        normed_check.near(token, i, all[index].normed[token * hidden + i], wanted[i],
                          2e-4 + precision / 2 * size);
        fp8_check.near(token, i, all[index].quantized[token * hidden + i], wanted[i], 3e-4 + 0.07 * size);
      }
      before = after;
    }
  }

  Junction& junction(int index) { return junctions_[index]; }

 private:
  OpTest& test_;
  HyperCase case_;
  Input first_;
  std::vector<Junction> junctions_;
};

// On a GPU, up to 16 tokens always leave Sinkhorn's iterations to the next op, and the largest batches never
// do.
TEST_P(OpTest, HyperConnect) {
  std::vector<HyperCase> cases{{1, 4096},
                               {3, 16, 3, StreamState::kGiven, 1},
                               {9, 400, 7},
                               {17, 144, 9, StreamState::kGiven, 2},
                               {70, 272, 6}};
  if (on_cpu()) {
    cases.push_back({5, 48, 2, StreamState::kGiven, 20, 3});
  } else {
    cases.insert(cases.end(),
                 {{64, 4096, 6}, {301, 4096}, {155, 7168, 7, StreamState::kGiven}, {2, 16384}, {4500, 128}});
  }
  for (const HyperCase& c : cases) {
    run_case(text("T=", c.tokens, " H=", c.hidden, " rows=", c.update_rows), [&] {
      HyperTrial trial(*this, c);
      const auto results = trial.run(c.tokens);
      for (int64_t token = c.tokens - 1; token >= 0; token -= c.tokens * c.hidden > 200'000 ? 7 : 1)
        trial.verify(results, token);
    });
  }
}

TEST_P(OpTest, HyperConnectGivesATokenTheSameBitsInAnyBatch) {
  run_case("", [&] {
    const HyperCase c{on_cpu() ? 40 : 700, on_cpu() ? 144 : 1040, 6};
    HyperTrial trial(*this, c);
    const std::vector<float> among_all = trial.run(c.tokens).back().normed;
    for (const int64_t tokens : {1, 19}) {
      const std::vector<float> got = trial.run(tokens).back().normed;
      for (int64_t i = 0; i < std::ssize(got); ++i) check("normed").equal(tokens, i, got[i], among_all[i]);
    }
  });
}

TEST_P(OpTest, HyperConnectKeepsAFaultToItsToken) {
  for (const float fault : {NAN, INFINITY, 1e30F}) {
    run_case(text(fault), [&] {
      constexpr int64_t kHidden = 272;
      constexpr int64_t kFaulty = 5;
      HyperTrial trial(*this, {12, kHidden});
      const Tensor value = input({fault}, act(), {1}).tensor;
      copy_and_wait(trial.junction(1).rows.tensor[kFaulty].slice(0, 200, 1).data(), value.data(),
                    value.bytes());
      const auto results = trial.run(12);
      for (const int op : {1, 2}) {
        for (int64_t i = 0; i < 12 * kHidden; ++i) {
          const float got = results[op].normed[i];
          check("NaN").that(i / kHidden, i % kHidden, got, std::isnan(got) == (i / kHidden == kFaulty));
        }
      }
    });
  }
}

// A sigmoid or a softmax of an infinite logit is an ordinary number.
TEST_P(OpTest, HyperConnectDoesNotHideAnInfiniteLogit) {
  for (const int64_t logit : {1, 6, 13}) {
    run_case(text("logit ", logit), [&] {
      HyperTrial trial(*this, {2, 32});
      const float bias = -INFINITY;
      copy_and_wait(trial.junction(0).bias.tensor.data<float>() + logit, &bias, sizeof(bias));
      const auto results = trial.run(2);
      for (int64_t i = 0; i < 2 * 32; ++i) {
        const float either = results[0].normed[i] + results[1].normed[i];
        check("NaN in this block's input or the next's").that(0, i, either, std::isnan(either));
      }
    });
  }
}

}  // namespace
}  // namespace shunter::test
