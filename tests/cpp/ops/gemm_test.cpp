#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "base/quantized_rows.h"
#include "support/backend.h"
#include "support/microscaled.h"
#include "support/reference.h"

namespace shunter::test {
namespace {

/// "Act" stands for the back end's activation type.
enum class Out : uint8_t { kAct, kF32, kFP8 };

struct Formats {
  DType weight = DType::kBF16;
  bool quantized_input = false;
  Format micro = Format::kPlain;
  bool weight_only = false;
  bool per_channel = false;
};

constexpr Formats kBf16Weights{DType::kBF16};
constexpr Formats kF32Weights{DType::kF32};
constexpr Formats kFp8Weights{DType::kFP8};
constexpr Formats kAllFp8{DType::kFP8, true};
constexpr std::array kMicroscaled{
    Formats{DType::kFP8, false, Format::kMxFp8}, Formats{DType::kFP4Pair, false, Format::kMxFp4},
    Formats{DType::kFP4Pair, false, Format::kNvFp4}, Formats{DType::kInt4Pair, false, Format::kInt4, true}};

struct GemmCase {
  std::vector<int32_t> rows;  // The rows of each expert. A dense GEMM has one entry.
  int64_t n = 0;
  int64_t k = 0;
  bool gated = false;
  Out out = Out::kAct;
  bool gather = false;
  bool scatter = false;
  float swiglu_limit = INFINITY;
};

/// One GEMM with random operands, and its reference.
class GemmTrial {
 public:
  GemmTrial(OpTest& test, const Formats& formats, const GemmCase& gemm_case) : test_(test), case_(gemm_case) {
    const int64_t experts = std::ssize(gemm_case.rows);
    for (int32_t expert = 0; expert < experts; ++expert) {
      const int32_t count = gemm_case.rows[expert];
      if (count > 0) groups_.push_back({expert, static_cast<int32_t>(experts_.size()), count});
      experts_.insert(experts_.end(), count, expert);
    }
    groups_.resize(experts);
    // As when some tokens are padding, a grouped GEMM has rows that belong to no group.
    const auto rows = static_cast<int32_t>(experts_.size()) + (experts > 1 ? 3 : 0);
    const int32_t inputs = gemm_case.gather ? rows / 2 + 1 : rows;
    for (int32_t row = 0; row < rows; ++row) {
      input_rows_.push_back(gemm_case.gather ? test.random().between(0, inputs - 1) : row);
    }
    output_rows_ = test.random().permutation(rows);
    if (!gemm_case.scatter) std::ranges::sort(output_rows_);

    const bool micro = is_microscaled(formats.micro);
    const Shape input_shape{1, inputs, gemm_case.k};
    input_ =
        micro && uses_cutlass_path(test) && !formats.weight_only
            ? representable_rows(test, formats.micro, input_shape, formats.quantized_input)
            : random_operand(test, formats.quantized_input ? DType::kFP8 : OpTest::act(), input_shape, 1, 1);
    const Shape shape{experts, gemm_case.n, gemm_case.k};
    const float deviation = 1 / std::sqrt(static_cast<float>(gemm_case.k));
    const auto random_weight = [&] {
      if (micro) return microscaled_operand(test, formats.micro, shape, deviation);
      const Operand weight = random_operand(test, formats.weight, shape, kScaleBlock, deviation);
      return formats.per_channel ? per_channel(test, weight) : weight;
    };
    weight_ = random_weight();
    if (gemm_case.gated) up_ = random_weight();
    weight_.matrix.weight_only = up_.matrix.weight_only = formats.weight_only;

    // FP8 tensor cores keep about 14 bits of a running sum, and FP8 weights may be scaled into BF16.
    sum_error_ = OpTest::on_cpu() ? 1e-4 : (formats.weight == DType::kFP8 && !micro ? 2e-2 : 2e-3);
    if (uses_cutlass_path(test)) sum_error_ = 2e-2;
    out_type_ = std::array{OpTest::act(), DType::kF32, DType::kFP8}[static_cast<int>(gemm_case.out)];
  }

  /// Makes the op, with a poisoned output.
  Gemm op() {
    Gemm op{.input = only_expert(input_.matrix),
            .weight = only_expert(weight_.matrix),
            .up = only_expert(up_.matrix),
            .out = test_.poisoned_matrix(out_type_, std::ssize(output_rows_), case_.n),
            .swiglu_limit = case_.swiglu_limit};
    if (case_.rows.size() == 1) return op;
    op.weight = weight_.matrix;
    op.up = up_.matrix;
    op.grouping = {.groups = test_.upload(groups_),
                   .input_rows = case_.gather ? test_.upload(input_rows_) : Tensor(),
                   .output_rows = case_.scatter ? test_.upload(output_rows_) : Tensor()};
    op.grouping.is_settled = !case_.gated;
    return op;
  }

  /// Every element must be written. Large GEMMs compare an even sample of each row's columns.
  void verify(const Matrix& out) {
    constexpr int64_t kReferenceProducts = 20'000'000;
    const int64_t n = case_.n;
    const int64_t used = std::ssize(experts_);
    const int64_t step = std::min(used * n * case_.k / kReferenceProducts, n / 8) | 1;
    const auto values = test_.floats(out.values);
    const auto scales = out.scales ? test_.floats(out.scales) : std::vector<float>();
    Check& written = test_.check("written");
    Check& untouched = test_.check("rows of no group");
    Check& sums = test_.check("out");
    for (int64_t row = 0; row < std::ssize(output_rows_); ++row) {
      const int64_t to = output_rows_[row];
      const float* got = &values[to * n];
      for (int64_t column = 0; column < n; ++column) {
        (row < used ? written : untouched)
            .that(to, column, got[column], std::isnan(got[column]) == (row >= used));
      }
      if (row >= used) continue;
      if (out.scales) verify_peaks(to, got);
      for (int64_t column = row % step; column < n; column += step) {
        const double scale = out.scales ? scales[to * out.scales.size(1) + column / kScaleBlock] : 1;
        const auto [wanted, allowed] = expected(row, column);
        sums.near(to, column, got[column] * scale, wanted, allowed + (out.scales ? scale * 0x1p-9 : 0));
      }
    }
  }

 private:
  void verify_peaks(int64_t row, const float* codes) {
    for (int64_t first = 0; first < case_.n; first += kScaleBlock) {
      float peak = 0;
      for (int64_t i = first; i < std::min(case_.n, first + kScaleBlock); ++i) {
        peak = std::max(peak, std::abs(codes[i]));
      }
      test_.check("largest code of a block").equal(row, first, peak, kFp8Max);
    }
  }

  /// The element, and the error allowed in it. Operands are scaled so that a sum's deviation is about 1.
  [[nodiscard]] std::pair<double, double> expected(int64_t row, int64_t column) const {
    const float* input = &input_.values[input_rows_[row] * case_.k];
    const int64_t offset = (experts_[row] * case_.n + column) * case_.k;
    const double sum = dot(input, &weight_.values[offset], case_.k);
    // The CUTLASS path rounds sums to BF16, whatever the output's type.
    const bool narrowed = uses_cutlass_path(test_) && out_type_ == DType::kF32;
    // Per-channel scales come after that, so a BF16 result is rounded twice.
    const bool is_scaled_late = uses_cutlass_path(test_) && weight_.matrix.format() == Format::kBlockFp8 &&
                                weight_.matrix.row_scales && out_type_ == DType::kBF16;
    const double rounding = (is_scaled_late ? 1.2 : 0.6) * precision_of(narrowed ? DType::kBF16 : out_type_);
    if (!case_.gated) return {sum, sum_error_ + rounding * std::abs(sum)};
    const double limit = case_.swiglu_limit;
    const double up = std::clamp(dot(input, &up_.values[offset], case_.k), -limit, limit);
    const double gate = std::min(sum, limit);
    const double silu = gate / (1 + std::exp(-gate));
    return {silu * up, sum_error_ * (0.1 + std::abs(up) + std::abs(silu)) + rounding * std::abs(silu * up)};
  }

  OpTest& test_;
  GemmCase case_;
  std::vector<ExpertGroup> groups_;
  std::vector<int32_t> experts_;  // The expert of each row that is in a group.
  std::vector<int32_t> input_rows_;
  std::vector<int32_t> output_rows_;
  Operand input_;
  Operand weight_;
  Operand up_;
  DType out_type_;
  double sum_error_;
};

std::string describe(const Formats& formats, const GemmCase& gemm_case) {
  std::string rows;
  for (size_t i = 0; i < std::min<size_t>(gemm_case.rows.size(), 8); ++i)
    rows += text(gemm_case.rows[i], ',');
  return text("E=", gemm_case.rows.size(), " rows=", rows, " N=", gemm_case.n, " K=", gemm_case.k,
              formats.quantized_input ? " quantised" : " ACT", " x ", formats.weight,
              std::array{"", "", " MX", " MX", " NV", ""}[static_cast<int>(formats.micro)],
              formats.per_channel ? " per channel" : "", " -> ",
              std::array{"ACT", "F32", "FP8"}[static_cast<int>(gemm_case.out)],
              gemm_case.gated ? " gated" : "", gemm_case.gather ? " gather" : "",
              gemm_case.scatter ? " scatter" : "");
}

void run_cases(OpTest& test, const Formats& formats, const std::vector<GemmCase>& cases) {
  for (GemmCase gemm_case : cases) {
    if (is_microscaled(formats.micro))
      gemm_case.k = round_up(gemm_case.k, formats.quantized_input ? kQuantizedRowWidth : kMicroscaledWidth);
    const int64_t rows =
        std::reduce(gemm_case.rows.begin(), gemm_case.rows.end()) + std::ssize(gemm_case.rows);
    if (rows * gemm_case.n * gemm_case.k > kMostProducts) continue;
    if (gemm_case.out == Out::kFP8 && (!formats.quantized_input || is_microscaled(formats.micro)))
      gemm_case.out = Out::kAct;
    test.run_case(describe(formats, gemm_case), [&] {
      GemmTrial trial(test, formats, gemm_case);
      const Gemm op = trial.op();
      test.ops().gemm(op);
      trial.verify(op.out);
    });
  }
}

std::vector<GemmCase> dense_cases() {
  return {{{1}, 16, 64},
          {{1}, 5120, 2048},
          {{1}, 333, 144, false, Out::kF32},
          {{1}, 768, 4096, true, Out::kFP8},
          {{3}, 200, 576},
          {{3}, 128, 2048, false, Out::kF32},
          {{8}, 768, 768, true},
          {{8}, 333, 4096},
          {{9}, 200, 144, true, Out::kFP8},
          {{9}, 5120, 64, false, Out::kF32},
          {{17}, 128, 576, true, Out::kF32},
          {{33}, 333, 768},
          {{40}, 1160, 4496},  // Split-K with unequal splits.
          {{64}, 768, 2048},
          {{64}, 333, 144, false, Out::kF32},
          {{64}, 768, 576, true, Out::kFP8},
          {{129}, 16, 4096, false, Out::kF32},
          {{129}, 200, 64},
          {{129}, 333, 576, true, Out::kFP8},
          {{300}, 333, 144},
          {{300}, 768, 2048, true},
          {{300}, 333, 768, false, Out::kF32},
          {{1531}, 128, 2048, false, Out::kF32},
          {{1531}, 5120, 144},  // More tiles than a GPU has SMs.
          {{3100}, 768, 576, true, Out::kFP8}};
}

std::vector<GemmCase> grouped_cases() {
  const std::vector<int32_t> one_token{0, 1, 0, 1, 1, 0, 0, 1};
  const std::vector<int32_t> light{7, 0, 1, 20, 0, 8, 9, 2};
  const std::vector<int32_t> heavy{200, 0, 129, 1, 64, 385, 7, 128};
  std::vector<int32_t> skewed(64, 1);
  skewed[5] = 210;
  std::vector<int32_t> many_light(130);
  std::vector<int32_t> many_heavy(40);
  for (int32_t i = 0; i < std::ssize(many_light); ++i) many_light[i] = i * 7 % 11;
  for (int32_t i = 0; i < std::ssize(many_heavy); ++i) many_heavy[i] = i * 53 % 270;
  return {{one_token, 768, 2048, true, Out::kFP8, true},
          {one_token, 2048, 768, false, Out::kAct, false, true},
          {one_token, 333, 144, false, Out::kF32},
          {{0, 0, 0}, 128, 64},
          {light, 200, 576, true, Out::kAct, true},
          {light, 333, 64, false, Out::kAct, true, true},
          {light, 128, 4096, true, Out::kFP8},
          {skewed, 128, 576, true, Out::kFP8, true},
          {skewed, 200, 144, false, Out::kAct, false, true},
          {skewed, 1160, 272, true, Out::kFP8, true},
          {many_light, 1160, 16},  // On an eighth of a GPU, more tiles than a block lists at once.
          {many_light, 16, 768, true, Out::kAct, true, true},
          {heavy, 200, 2048, true, Out::kFP8, true},
          {heavy, 768, 768, false, Out::kAct, false, true},
          {heavy, 333, 144, false, Out::kF32, true, true},
          {heavy, 128, 64, true},
          {many_heavy, 384, 144, true, Out::kFP8, true},
          {many_heavy, 768, 256, false, Out::kAct, false, true}};
}

TEST_P(OpTest, GemmDenseBf16) { run_cases(*this, kBf16Weights, dense_cases()); }
TEST_P(OpTest, GemmDenseFp8Weights) { run_cases(*this, kFp8Weights, dense_cases()); }
TEST_P(OpTest, GemmDenseAllFp8) { run_cases(*this, kAllFp8, dense_cases()); }
TEST_P(OpTest, GemmGroupedBf16) { run_cases(*this, kBf16Weights, grouped_cases()); }
TEST_P(OpTest, GemmGroupedFp8Weights) { run_cases(*this, kFp8Weights, grouped_cases()); }
TEST_P(OpTest, GemmGroupedAllFp8) { run_cases(*this, kAllFp8, grouped_cases()); }

// The CPU has one kernel, so it takes only some of the cases.
TEST_P(OpTest, GemmPerChannelFp8) {
  size_t turn = 0;
  for (const auto& cases : {dense_cases(), grouped_cases()}) {
    for (const GemmCase& gemm_case : cases) {
      if (on_cpu() && turn++ % 5 != 0) continue;
      for (const bool quantized_input : {false, true})
        run_cases(*this, {.weight = DType::kFP8, .quantized_input = quantized_input, .per_channel = true},
                  {gemm_case});
    }
  }
}

// The formats share all but their dequantisation, so on the CPU each takes a quarter of the cases.
TEST_P(OpTest, GemmMicroscaled) {
  size_t turn = 0;
  for (const auto& cases : {dense_cases(), grouped_cases()}) {
    for (const GemmCase& gemm_case : cases) {
      for (int round = 0; round < (on_cpu() ? 1 : std::ssize(kMicroscaled)); ++round) {
        Formats formats = kMicroscaled.at(turn++ % kMicroscaled.size());
        run_cases(*this, formats, {gemm_case});
        formats.quantized_input = true;
        if (uses_cutlass_path(*this) && !formats.weight_only) run_cases(*this, formats, {gemm_case});
      }
    }
  }
}

// Sums have a deviation of 1, so the limit cuts off about half of them. The CPU clamps in one place.
TEST_P(OpTest, GemmClampsItsSwiglu) {
  for (const auto& cases : {dense_cases(), grouped_cases()}) {
    for (GemmCase gemm_case : cases) {
      if (!gemm_case.gated || (on_cpu() && gemm_case.n * gemm_case.k > 30'000)) continue;
      gemm_case.swiglu_limit = 0.7F;
      run_cases(*this, kAllFp8, {gemm_case});
      if (on_cpu()) continue;
      for (const Formats& formats : {kBf16Weights, kFp8Weights, kMicroscaled[1]})
        run_cases(*this, formats, {gemm_case});
    }
  }
}

TEST_P(OpTest, GemmClampsNoFaultAway) {
  for (const float fault : {NAN, INFINITY}) {
    for (const bool in_gate : {false, true}) {
      run_case(text(fault, in_gate ? " in gate" : " in up"), [&] {
        std::vector<float> weights(16 * 64, 1);
        const Matrix sound{input(weights, DType::kBF16, {16, 64}).tensor};
        weights[0] = fault;
        const Matrix faulty{input(weights, DType::kBF16, {16, 64}).tensor};
        const Tensor out = poisoned(act(), {1, 16});
        ops().gemm({.input = {input(std::vector<float>(64, 1), act(), {1, 64}).tensor},
                    .weight = in_gate ? faulty : sound,
                    .up = in_gate ? sound : faulty,
                    .out = {out},
                    .swiglu_limit = 2});
        const std::vector<float> got = floats(out);
        for (int64_t i = 0; i < 16; ++i) check("NaN").that(0, i, got[i], std::isnan(got[i]) == (i == 0));
      });
    }
  }
}

// The inputs are not representable in the weights' format, so rounding them to it would fail.
TEST_P(OpTest, GemmWeightOnlyDoesNotQuantizeItsInput) {
  if (!uses_cutlass_path(*this))
    return run_cases(*this, {DType::kFP4Pair, false, Format::kNvFp4, true}, {{{70}, 200, 64}});
  // These need several parts of the stand-in's workspace: by experts, by columns, and in several passes.
  const std::vector<GemmCase> large{{std::vector<int32_t>(24, 70), 512, 1024, true, Out::kAct, true},
                                    {{66}, 4500, 2048},
                                    {{66}, 4504, 2048},  // With MX weights, its parts are written in place.
                                    {{70, 0, 130}, 2300, 2048, true, Out::kAct, true, true},
                                    {{2000, 3000}, 4096, 64, true, Out::kAct, true}};
  size_t turn = 0;
  for (const auto& cases : {dense_cases(), grouped_cases(), large, large, large, large}) {
    for (const GemmCase& gemm_case : cases) {
      Formats formats = kMicroscaled.at(turn++ % kMicroscaled.size());
      formats.weight_only = true;
      run_cases(*this, formats, {gemm_case});
    }
  }
  Matrix weight = microscaled_operand(*this, Format::kNvFp4, {2, 128, 128}, 1).matrix;
  weight.weight_only = true;
  EXPECT_EQ(ops().select_gemm({weight, 4096}).input, Format::kPlain);
}

// Each input row picks one column, so the output is the weight itself.
TEST_P(OpTest, GemmDecodesEveryMicroscaledCodeUnderEveryScaleExactly) {
  for (const Formats& formats : kMicroscaled) {
    for (const int64_t rows_at_once : {8, 256}) {
      run_case(text(describe(formats, {}), ", rows at once ", rows_at_once), [&] {
        const Operand weight = every_code_and_scale(*this, formats.micro);
        const int64_t n = weight.matrix.values.size(1);
        const int64_t k = weight.matrix.columns();
        std::vector<float> identity(k * k);
        for (int64_t i = 0; i < k; ++i) identity[i * k + i] = 1;
        const Tensor picks = input(identity, act(), {k, k}).tensor;
        const Tensor out = poisoned(DType::kF32, {k, n});
        for (int64_t first = 0; first < k; first += rows_at_once) {
          ops().gemm({.input = {picks.slice(0, first, rows_at_once)},
                      .weight = only_expert(weight.matrix),
                      .out = {out.slice(0, first, rows_at_once)}});
        }
        const std::vector<float> got = floats(out);
        const double rounding = rows_at_once > 8 && uses_cutlass_path(*this) ? precision_of(DType::kBF16) : 0;
        Check& same = check("out");
        for (int64_t i = 0; i < n * k; ++i)
          same.near(i / k, i % k, got[i % k * n + i / k], weight.values[i],
                    0x1p-90 + rounding * std::abs(weight.values[i]));
      });
    }
  }
}

TEST_P(OpTest, GemmRandomShapes) {
  std::vector<Formats> formats{kBf16Weights, kFp8Weights, kAllFp8};
  formats.insert(formats.end(), kMicroscaled.begin(), kMicroscaled.end());
  if (on_cpu()) formats.push_back(kF32Weights);
  for (int round = 0; round < 90; ++round) {
    GemmCase gemm_case{.rows = std::vector<int32_t>(random().pick<size_t>({1, 2, 5})),
                       .n = random().between(1, 300),
                       .k = int64_t{16} * random().between(1, 24),
                       .gated = random().between(0, 1) == 1};
    const auto most_rows = random().pick<int32_t>({4, 40, 200});
    for (int32_t& rows : gemm_case.rows) rows = random().between(1, most_rows);
    gemm_case.out = static_cast<Out>(random().between(0, gemm_case.gated ? 2 : 1));
    gemm_case.gather = gemm_case.rows.size() > 1 && random().between(0, 1) == 1;
    gemm_case.scatter = gemm_case.rows.size() > 1 && random().between(0, 1) == 1;
    const Formats chosen = random().pick(formats);
    with_each_instruction_set([&] { run_cases(*this, chosen, {gemm_case}); });
  }
}

// The selector would give most of these small shapes to one kernel, so each is forced in turn.
TEST_P(OpTest, GemmMicroscaledKernelsTakeRandomShapes) {
  for (const char* kernel :
       {"sm90_microscaled_dense", "sm90_microscaled_decode", "sm90_microscaled", "mma"}) {
    setenv("SHUNTER_GEMM", kernel, 1);
    const auto forced = create_ops(device(), stream(), GetParam().kernels);
    unsetenv("SHUNTER_GEMM");
    for (size_t round = 0; round < (on_cpu() ? 1 : 32); ++round) {  // The CPU has one kernel.
      // The longest rows go round a pipeline's stages more than once.
      GemmCase gemm_case{.rows = std::vector<int32_t>(random().pick<size_t>({1, 1, 3, 40})),
                         .n = int64_t{random().between(1, 75)} * random().pick<int>({1, 4}),
                         .k = int64_t{kMicroscaledWidth} * random().between(1, round % 4 == 0 ? 80 : 12),
                         .gated = random().between(0, 1) == 1,
                         .out = static_cast<Out>(random().between(0, 1))};
      const bool is_dense = gemm_case.rows.size() == 1;
      const int32_t most_rows = is_dense ? random().pick<int32_t>({20, 150}) : 20;
      for (int32_t& rows : gemm_case.rows) rows = random().between(is_dense ? 1 : 0, most_rows);
      gemm_case.gather = !is_dense && random().between(0, 1) == 1;
      gemm_case.scatter = !is_dense && random().between(0, 1) == 1;
      const Formats& formats = kMicroscaled.at(round % kMicroscaled.size());
      run_case(text(kernel, ' ', describe(formats, gemm_case)), [&] {
        GemmTrial trial(*this, formats, gemm_case);
        const Gemm op = trial.op();
        forced->gemm(op);
        trial.verify(op.out);
      });
    }
  }
}

// The CPU promises the same bits. Its one-thread device stands in for another thread count.
TEST_P(OpTest, GemmGivesARowTheSameResultAloneAsInABatch) {
  const auto serial_stream = open_cpu(1)->create_stream();
  const auto serial_ops = create_ops(*open_cpu(1), *serial_stream);
  for (const Formats& formats : {kBf16Weights, kFp8Weights, on_cpu() ? kF32Weights : kAllFp8}) {
    const GemmCase gemm_case{{71}, 203, 400, true, Out::kF32};
    run_case(describe(formats, gemm_case), [&] {
      GemmTrial trial(*this, formats, gemm_case);
      const Gemm whole = trial.op();
      const Gemm cut = trial.op();
      ops().gemm(whole);
      for (int64_t first = 0, count = 1; first < gemm_case.rows[0]; first += count, count = count % 6 + 1) {
        count = std::min(count, gemm_case.rows[0] - first);
        Gemm part = cut;
        for (Tensor* rows : {&part.input.values, &part.input.scales, &part.out.values}) {
          if (*rows) *rows = rows->slice(0, first, count);
        }
        (on_cpu() ? *serial_ops : ops()).gemm(part);
      }
      const auto together = floats(whole.out.values);
      const auto apart = floats(cut.out.values);
      Check& same = check("out");
      for (int64_t i = 0; i < std::ssize(apart); ++i) {
        same.near(i / gemm_case.n, i % gemm_case.n, apart[i], together[i], on_cpu() ? 0 : 0.1);
      }
    });
  }
}

}  // namespace
}  // namespace shunter::test
