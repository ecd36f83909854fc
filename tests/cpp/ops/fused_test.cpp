#include <algorithm>

#include "base/format_names.h"
#include "support/backend.h"
#include "support/microscaled.h"
#include "support/reference.h"

namespace shunter::test {
namespace {

constexpr float kEpsilon = 1e-3F;
constexpr float kAddedScale = 0.5F;

constexpr const char* kOnlyOnHopper = "other GPUs have no kernels for these ops";

/// The longest input that a GPU's shared memory holds for each of four tokens.
constexpr int64_t kWidest = 6656;

const std::vector kFormats{Format::kPlain, Format::kBlockFp8, Format::kMxFp8,
                           Format::kMxFp4, Format::kNvFp4,    Format::kInt4};

using FloatRow = std::vector<float>;

bool fuses(OpTest& test, int64_t tokens, int64_t width) {
  return test.ops()
      .select_gemm({{Tensor(nullptr, DType::kBF16, {16, width})}, tokens, /*may_fuse=*/true})
      .fused;
}

/// A GPU fuses weight rows of a multiple of 128 bytes.
int64_t whole_steps(Format format, int64_t width) { return round_up(width, is_4bit(format) ? 256 : 128); }

/// Some rows, and what an op must make of them before it multiplies.
struct Source {
  Input stored;
  GemvInput input;
  std::vector<FloatRow> rows;

  Source(OpTest& test, int64_t tokens, int64_t width, bool normed) {
    FloatRow values = test.random().bells(tokens * width);
    for (int64_t i = 0; normed && i < tokens * width; ++i)
      values[i] *= 0.05F * static_cast<float>(1 << i / width);
    stored = test.input(values, OpTest::act(), {tokens, width});
    const Input norm = test.random_input(DType::kF32, {width}, 0.3F, 1);
    input = {stored.tensor, normed ? norm.tensor : Tensor(), kEpsilon};
    for (int64_t token = 0; token < tokens; ++token) {
      const float* row = &stored.values[token * width];
      const std::vector<double> result = rms_normalized(row, norm.values, kEpsilon);
      rows.push_back(normed ? FloatRow(result.begin(), result.end()) : FloatRow(row, row + width));
    }
  }
};

/// Half of the FP8 weights have a scale for each row, so an op also meets both kinds at once.
Operand random_weight(OpTest& test, Format format, const Shape& shape) {
  const float deviation = 1 / std::sqrt(static_cast<float>(shape[2]));
  if (is_microscaled(format)) return microscaled_operand(test, format, shape, deviation);
  if (format == Format::kPlain) return random_operand(test, DType::kBF16, shape, kScaleBlock, deviation);
  const Operand weight = random_operand(test, DType::kFP8, shape, kScaleBlock, deviation);
  return test.random().between(0, 1) == 0 ? weight : per_channel(test, weight);
}

FloatRow times(const Operand& weight, int64_t expert, const FloatRow& input) {
  FloatRow out(weight.matrix.values.size(1));
  for (int64_t n = 0; n < std::ssize(out); ++n) {
    const float* row = &weight.values[(expert * std::ssize(out) + n) * std::ssize(input)];
    out[n] = static_cast<float>(dot(input.data(), row, std::ssize(input)));
  }
  return out;
}

/// Results have a deviation of about 1, and pass through the activation type up to three times.
void compare(Check& check, int64_t token, const FloatRow& all, const FloatRow& wanted) {
  for (int64_t n = 0; n < std::ssize(wanted); ++n) {
    check.near(token, n, all[token * std::ssize(wanted) + n], wanted[n],
               1e-4 + 2 * precision_of(OpTest::act()) * (1 + std::abs(wanted[n])));
  }
}

void add_to(FloatRow& result, const float* before) {
  for (size_t n = 0; n < result.size(); ++n) result[n] = before[n] + kAddedScale * result[n];
}

struct GemvCase {
  int64_t tokens;
  int64_t n;
  int64_t k;
  bool normed = false;
  bool adds = false;
  int64_t side = 0;
  bool f32 = false;
};

void run_gemv(OpTest& test, Format format, GemvCase p) {
  p.k = whole_steps(format, p.k);
  if (p.tokens * p.n * p.k > kMostProducts) return;
  const std::string label = text("T=", p.tokens, " N=", p.n, " K=", p.k, ' ', format,
                                 p.normed ? " normed" : "", p.adds ? " adds" : "", " side=", p.side);
  test.run_case(label, [&] {
    const Source source(test, p.tokens, p.k, p.normed);
    const Operand weight = random_weight(test, format, {1, p.n, p.k});
    const Operand side = p.side > 0 ? random_weight(test, Format::kPlain, {1, p.side, p.k}) : Operand();
    const Input before = test.random_input(OpTest::act(), {p.tokens, p.n});
    const Tensor fresh = test.poisoned(p.f32 ? DType::kF32 : OpTest::act(), {p.tokens, p.n});
    const FusedGemv op{.input = source.input,
                       .weight = only_expert(weight.matrix),
                       .out = p.adds ? GemvOutput{before.tensor, true, kAddedScale} : GemvOutput{fresh},
                       .side = only_expert(side.matrix),
                       .side_out = p.side > 0 ? test.poisoned(DType::kF32, {p.tokens, p.side}) : Tensor()};
    ASSERT_TRUE(test.ops().select_gemm({op.weight, p.tokens, true}).fused) << label;
    test.ops().fused_gemv(op);

    const FloatRow out = test.floats(op.out.rows);
    for (int64_t token = 0; token < p.tokens; ++token) {
      FloatRow wanted = times(weight, 0, source.rows[token]);
      if (p.adds) add_to(wanted, &before.values[token * p.n]);
      compare(test.check("out"), token, out, wanted);
      if (p.side > 0)
        compare(test.check("side"), token, test.floats(op.side_out), times(side, 0, source.rows[token]));
    }
  });
}

TEST_P(OpTest, FusedGemv) {
  if (!fuses(*this, 1, 128)) GTEST_SKIP() << kOnlyOnHopper;
  const std::vector<GemvCase> cases{{1, 5120, 2048, true},
                                    {1, 2048, 4096, false, true},
                                    {2, 9000, 384, true, false, 256},
                                    {3, 333, 7168, true, false, 0, true},
                                    {1, 48, 16384, false, true},
                                    {4, 2200, 2176, true, false, 5},
                                    {1, 128, 2048, true, false, 0, true},
                                    {2, 7, 384, false, false, 0, true},
                                    {2, 520, 256, true, false, 0, true},
                                    {4, 100, kWidest, true, false, 8},
                                    {3, 1, 128}};
  for (const Format format : kFormats) {
    for (const GemvCase& gemv_case : cases) run_gemv(*this, format, gemv_case);
  }
  EXPECT_EQ(fuses(*this, kMaxGemvTokens, kWidest + 128), on_cpu());
}

TEST_P(OpTest, FusedGemvRandomShapes) {
  if (!fuses(*this, 1, 128)) GTEST_SKIP() << kOnlyOnHopper;
  for (int round = 0; round < 30; ++round) {
    const bool adds = random().between(0, 1) == 1;
    run_gemv(*this, random().pick(kFormats),
             {.tokens = random().between(1, kMaxGemvTokens),
              .n = round_up(random().between(1, 400), adds ? 2 : 1),
              .k = int64_t{128} * random().between(1, 20),
              .normed = random().between(0, 1) == 1,
              .adds = adds,
              .side = random().pick<int64_t>({0, 0, 7, 64})});
  }
}

struct GatedMlp {
  Operand gate;
  Operand up;
  Operand down;
  float limit;

  GatedMlp(OpTest& test, Format format, int64_t experts, int64_t width, int64_t hidden, float swiglu_limit)
      : gate(random_weight(test, format, {experts, width, hidden})),
        up(random_weight(test, format, {experts, width, hidden})),
        down(random_weight(test, format, {experts, hidden, width})),
        limit(swiglu_limit) {}

  void add(FloatRow& total, int64_t expert, double weight, const FloatRow& input) const {
    FloatRow inner = times(up, expert, input);
    const FloatRow gates = times(gate, expert, input);
    for (size_t i = 0; i < inner.size(); ++i) {
      const float clamped = std::min(gates[i], limit);
      inner[i] = std::clamp(inner[i], -limit, limit) * clamped / (1 + std::exp(-clamped));
    }
    const FloatRow result = times(down, expert, inner);
    for (size_t i = 0; i < total.size(); ++i) total[i] += static_cast<float>(weight * result[i]);
  }
};

enum class Shared : uint8_t { kNone, kPlain, kGated };

struct MoeCase {
  int64_t tokens;
  int experts;
  int64_t top_k;
  int64_t hidden;
  int64_t width;
  Shared shared = Shared::kNone;
  bool in_place = true;  // The op reads the residual stream, and adds back to it.
  int first_expert = 0;
  int local_experts = 0;
  Scoring scoring = Scoring::kSoftmax;
  int padding = 0;
  bool is_hashed = false;
  float swiglu_limit = INFINITY;
  std::optional<Format> shared_format;  // If it is not the experts'. The shared expert is then 128 wide.
};

ScoreRule rule_of(OpTest& test, const MoeCase& m) {
  if (m.scoring == Scoring::kSoftmax) return {};
  if (!m.is_hashed) return {m.scoring, test.random_input(DType::kF32, {m.experts}, 0.1F).tensor, 4, 2};
  std::vector<int32_t> table(m.tokens * m.top_k);
  for (int32_t& expert : table) expert = test.random().between(0, m.experts - 1);
  return {.scoring = m.scoring, .table = test.upload(table).reshape({m.tokens, m.top_k})};
}

Route route_of(OpTest& test, const MoeCase& m) {
  std::vector<int32_t> positions(m.tokens, 5);
  std::fill(positions.end() - m.padding, positions.end(), -1);
  return {.logits = test.poisoned(DType::kF32, {m.tokens, m.experts}),
          .positions = test.upload(positions),
          .renormalize = m.top_k % 2 == 0,
          .experts = test.poisoned(DType::kI32, {m.tokens, m.top_k}),
          .weights = test.poisoned(DType::kF32, {m.tokens, m.top_k}),
          .first_expert = m.first_expert,
          .local_experts = m.local_experts,
          .rule = rule_of(test, m),
          .scale = 1.5F,
          .token_ids = test.upload(test.random().permutation(m.tokens))};
}

// `Route` has tests of its own, so its choices serve as the reference's.
void run_moe(OpTest& test, Format format, MoeCase m) {
  m.hidden = whole_steps(format, m.hidden);
  m.width = whole_steps(format, m.width);
  const int local = m.local_experts > 0 ? m.local_experts : m.experts;
  if (local * m.hidden * m.width > kMostProducts / 8) return;
  const std::string label =
      text("T=", m.tokens, " E=", m.experts, " L=", local, " k=", m.top_k, " H=", m.hidden, " W=", m.width,
           ' ', format, " shared=", static_cast<int>(m.shared));
  test.run_case(label, [&] {
    const Source source(test, m.tokens, m.hidden, m.in_place);
    const GatedMlp experts(test, format, local, m.width, m.hidden, m.swiglu_limit);
    const GatedMlp shared(test, m.shared_format.value_or(format), 1, m.shared_format ? 128 : m.width,
                          m.hidden, m.swiglu_limit);
    const Input gate =
        test.random_input(DType::kF32, {m.hidden}, 1 / std::sqrt(static_cast<float>(m.hidden)));
    const int64_t choices = m.top_k + (m.shared == Shared::kNone ? 0 : 1);
    FusedMoe op{.input = source.input,
                .route = route_of(test, m),
                .experts = {experts.gate.matrix, experts.up.matrix, experts.down.matrix, m.swiglu_limit},
                .shared_gate = m.shared == Shared::kGated ? gate.tensor : Tensor(),
                .inner = test.poisoned(OpTest::act(), {m.tokens * choices, m.width}),
                .out = m.in_place ? GemvOutput{source.input.rows, true, kAddedScale}
                                  : GemvOutput{test.poisoned(OpTest::act(), {m.tokens, m.hidden})}};
    if (m.shared != Shared::kNone)
      op.shared = {only_expert(shared.gate.matrix), only_expert(shared.up.matrix),
                   only_expert(shared.down.matrix), m.swiglu_limit};
    ASSERT_TRUE(test.ops().select_gemm({op.experts.down, m.tokens, true, false, choices}).fused) << label;
    const Tensor padding = op.input.rows.slice(0, m.tokens - m.padding, m.padding);
    const std::vector<uint8_t> nans(padding.bytes(), 0xFF);
    if (m.padding > 0) test.copy_and_wait(padding.data(), nans.data(), padding.bytes());
    const Route uncounted = op.route;
    const Tensor totals(test.upload(std::vector<int32_t>(2 + 2 * local)).data(), DType::kI64, {1 + local});
    op.route.load = {totals.first(1), totals.slice(0, 1, local)};
    const Operand router = random_weight(test, Format::kPlain, {1, m.experts, m.hidden});
    // In a graph the kernels overlap, as in a step. One that reads the logits too soon finds poison.
    const auto block = test.stream().capture([&] {
      test.ops().fused_gemv(
          {.input = op.input, .weight = only_expert(router.matrix), .out = {op.route.logits}});
      test.ops().fused_moe(op);
    });
    block();

    test.ops().route(uncounted);
    const std::vector<int32_t> chosen = test.download(op.route.experts);
    const FloatRow weights = test.floats(op.route.weights);
    const FloatRow out = test.floats(op.out.rows);
    std::vector<int64_t> load(1 + local);
    for (int64_t token = 0; token < m.tokens - m.padding; ++token) {
      const FloatRow& input = source.rows[token];
      FloatRow wanted(m.hidden);
      for (int64_t pair = token * m.top_k; pair < (token + 1) * m.top_k; ++pair) {
        const int expert = chosen[pair] - m.first_expert;
        if (expert < 0 || expert >= local) continue;
        experts.add(wanted, expert, weights[pair], input);
        load[0] += load[1 + expert]++ == 0 ? 1 : 0;
      }
      const double share = 1 / (1 + std::exp(-dot(input.data(), gate.values.data(), m.hidden)));
      if (m.shared != Shared::kNone) shared.add(wanted, 0, op.shared_gate ? share : 1, input);
      if (m.in_place) add_to(wanted, &source.stored.values[token * m.hidden]);
      compare(test.check("out"), token, out, wanted);
    }
    EXPECT_EQ(test.download<int64_t>(totals), load) << label;
  });
}

TEST_P(OpTest, FusedMoe) {
  if (!fuses(*this, 1, 128)) GTEST_SKIP() << kOnlyOnHopper;
  const std::vector<MoeCase> cases{{1, 9, 8, 2048, 256},
                                   {2, 200, 8, 128, 128, Shared::kGated},
                                   {4, 512, 10, 128, 128, Shared::kGated, false, 384, 128},
                                   {3, 8, 3, 4224, 128, Shared::kPlain, true, 0, 0, Scoring::kSigmoid, 1},
                                   {4, 6, 6, 128, 1152, Shared::kNone, false},
                                   {4, 3, 2, kWidest, 128, Shared::kGated},
                                   {1, 256, 1, 128, 128, Shared::kNone, false, 7, 1},  // Nothing is local.
                                   {2, 4, 2, 128, 128, Shared::kPlain, true, 0, 0, Scoring::kSoftmax, 2}};
  for (const Format format : kFormats) {
    for (const MoeCase& moe_case : cases) run_moe(*this, format, moe_case);
  }
}

TEST_P(OpTest, FusedMoeWithASharedExpertOfAnotherFormat) {
  if (!fuses(*this, 1, 128)) GTEST_SKIP() << kOnlyOnHopper;
  for (const int64_t tokens : {1, 2, 4}) {
    for (const Format shared_format : {Format::kPlain, Format::kBlockFp8}) {
      run_moe(*this, Format::kMxFp4,
              {.tokens = tokens,
               .experts = 8,
               .top_k = 3,
               .hidden = tokens == 1 && !on_cpu() ? 4096 : 256,
               .width = 256,
               .shared = Shared::kPlain,
               .in_place = tokens == 2,
               .first_expert = 2,
               .local_experts = 5,
               .scoring = Scoring::kSqrtSoftplus,
               .padding = tokens == 4 ? 1 : 0,
               .is_hashed = shared_format == Format::kPlain,
               .swiglu_limit = 0.7F,
               .shared_format = shared_format});
    }
  }
}

TEST_P(OpTest, FusedMoeRandomShapes) {
  if (!fuses(*this, 1, 128)) GTEST_SKIP() << kOnlyOnHopper;
  for (int round = 0; round < 20; ++round) {
    MoeCase m{.tokens = random().between(1, kMaxGemvTokens),
              .experts = 8 * random().between(1, 4),
              .top_k = random().between(1, 4),
              .hidden = int64_t{128} * random().between(1, 3),
              .width = int64_t{128} * random().between(1, 2),
              .shared = static_cast<Shared>(random().between(0, 2)),
              .in_place = random().between(0, 1) == 1,
              .scoring = static_cast<Scoring>(random().between(0, 2)),
              .is_hashed = random().between(0, 1) == 1,
              .swiglu_limit = random().pick<float>({0.7F, INFINITY})};
    m.first_expert = random().between(0, m.experts - 1);
    m.local_experts = random().between(1, m.experts - m.first_expert);
    m.padding = random().between(0, static_cast<int32_t>(m.tokens) / 3);
    run_moe(*this, random().pick(kFormats), m);
  }
}

}  // namespace
}  // namespace shunter::test
