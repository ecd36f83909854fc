#include <algorithm>
#include <cmath>
#include <vector>

#include "base/check.h"
#include "base/integers.h"
#include "bench/cases.h"
#include "bench/rig.h"

namespace shunter::bench {
namespace {

// Rounding to BF16 moves a row by 0.2%, and to FP8 by 2.7%. Experts round up to three times.
constexpr double kBf16Tolerance = 0.01;
constexpr double kFp8Tolerance = 0.1;
constexpr int64_t kSampledRows = 8;
constexpr int64_t kSampledExperts = 4;

using Row = std::vector<float>;

Matrix expert_of(const Matrix& stack, int64_t expert) {
  return {stack.values[expert], stack.scales ? stack.scales[expert] : Tensor()};
}

Matrix clone(Rig& rig, const Matrix& matrix) { return {rig.clone(matrix.values), rig.clone(matrix.scales)}; }

/// [experts, outputs, inputs], sized to keep a row's magnitude. FP8 blocks have scales that differ.
Matrix random_weights(Rig& rig, const Shape& shape, bool fp8) {
  require<InvalidInput>(shape[2] % 16 == 0, "a projection's input width is a multiple of 16, not ", shape[2]);
  const float deviation = 1 / std::sqrt(static_cast<float>(shape[2]));
  if (!fp8) return {rig.random(DType::kBF16, shape, deviation)};
  constexpr float kCodeDeviation = 128;
  const float scale = deviation / kCodeDeviation;
  const Shape blocks{shape[0], ceil_div(shape[1], kScaleBlock), ceil_div(shape[2], kScaleBlock)};
  return {rig.random(DType::kFP8, shape, kCodeDeviation), rig.random(DType::kF32, blocks, scale / 3, scale)};
}

Matrix empty_activations(Rig& rig, int64_t rows, int64_t width, bool fp8) {
  if (!fp8) return {rig.zeros(DType::kBF16, {rows, width})};
  return {rig.zeros(DType::kFP8, {rows, width}),
          rig.zeros(DType::kF32, {rows, ceil_div(width, kScaleBlock)})};
}

/// `input` in the form that the back end would be given by a model, whose norm quantises as it goes.
Matrix as_preferred(Rig& rig, const Tensor& input, const Matrix& weight) {
  if (!rig.ops().prefers_fp8_input(weight, input.size(0))) return {input};
  const Matrix quantized = empty_activations(rig, input.size(0), input.size(1), true);
  rig.ops().quantize({.input = input, .out = quantized});
  return quantized;
}

/// One [outputs, inputs] weight on the host, for the reference.
class HostWeight {
 public:
  HostWeight(Rig& rig, const Matrix& weight)
      : values_(rig.download(weight.values)), scales_(weight.scales ? rig.download(weight.scales) : Row()) {}

  [[nodiscard]] Row times(const Row& input) const {
    const size_t width = input.size();
    Row out(values_.size() / width);
    for (size_t n = 0; n < out.size(); ++n) {
      const size_t first_scale = n / kScaleBlock * ceil_div(width, kScaleBlock);
      for (size_t k = 0; k < width; ++k) {
        out[n] += input[k] * values_[n * width + k] *
                  (scales_.empty() ? 1 : scales_[first_scale + k / kScaleBlock]);
      }
    }
    return out;
  }

 private:
  Row values_;
  Row scales_;
};

struct ExpertWeights {
  Matrix gate;
  Matrix up;
  Matrix down;
};

double experts_error(Rig& rig, const ExpertsCase& shape, const ExpertWeights& weights, const Tensor& input,
                     const Tensor& out) {
  double error = 0;
  for (const int64_t expert : spread_over(shape.experts, kSampledExperts)) {
    const HostWeight gate(rig, expert_of(weights.gate, expert));
    const HostWeight up(rig, expert_of(weights.up, expert));
    const HostWeight down(rig, expert_of(weights.down, expert));
    for (const int64_t token : spread_over(shape.tokens_each, kSampledRows / kSampledExperts)) {
      const int64_t row = expert * shape.tokens_each + token;
      const Row values = rig.download(input[row]);
      const Row gates = gate.times(values);
      Row inner = up.times(values);
      for (size_t i = 0; i < inner.size(); ++i) inner[i] *= gates[i] / (1 + std::exp(-gates[i]));
      error = std::max(error, relative_error(rig.download(out[row]), down.times(inner)));
    }
  }
  return error;
}

}  // namespace

Measurement measure_projection(const std::string& device, const ProjectionCase& shape) {
  Rig rig(device);
  std::vector weights{expert_of(random_weights(rig, {1, shape.outputs, shape.inputs}, shape.fp8), 0)};
  Measurement result{.bytes = weights[0].values.bytes()};
  result.flops = 2.0 * shape.rows * shape.inputs * shape.outputs;
  const int copies = Rig::copies_to_defeat_caches(result.bytes);
  while (std::ssize(weights) < copies) weights.push_back(clone(rig, weights[0]));

  const Tensor input = rig.random(DType::kBF16, {shape.rows, shape.inputs}, 1);
  const Matrix prepared = as_preferred(rig, input, weights[0]);
  const Matrix out = empty_activations(rig, shape.rows, shape.outputs, false);
  const auto run = [&](int copy) {
    rig.ops().project({.input = prepared, .weight = weights[copy], .out = out});
  };

  run(copies - 1);
  const HostWeight reference(rig, weights[0]);
  for (const int64_t row : spread_over(shape.rows, kSampledRows)) {
    const Row expected = reference.times(rig.download(input[row]));
    result.error = std::max(result.error, relative_error(rig.download(out.values[row]), expected));
  }
  require_agreement("the projection", result.error, prepared.scales ? kFp8Tolerance : kBf16Tolerance);
  result.seconds = rig.time(copies, run).median.count();
  return result;
}

Measurement measure_experts(const std::string& device, const ExpertsCase& shape) {
  Rig rig(device);
  const Shape inward{shape.experts, shape.inner, shape.hidden};
  const ExpertWeights first{
      .gate = random_weights(rig, inward, shape.fp8),
      .up = random_weights(rig, inward, shape.fp8),
      .down = random_weights(rig, {shape.experts, shape.hidden, shape.inner}, shape.fp8)};
  const int64_t rows = shape.experts * shape.tokens_each;
  Measurement result{.bytes = 3 * first.gate.values.bytes(),
                     .flops = 6.0 * rows * shape.hidden * shape.inner};
  const int copies = Rig::copies_to_defeat_caches(result.bytes);
  std::vector weights{first};
  while (std::ssize(weights) < copies) {
    weights.push_back({clone(rig, first.gate), clone(rig, first.up), clone(rig, first.down)});
  }

  const Tensor input = rig.random(DType::kBF16, {rows, shape.hidden}, 1);
  const Matrix prepared = as_preferred(rig, input, first.gate);
  const bool fp8_inner = prepared.scales && rig.ops().prefers_fp8_input(first.down, rows);
  const Matrix inner = empty_activations(rig, rows, shape.inner, fp8_inner);
  const Matrix out = empty_activations(rig, rows, shape.hidden, false);
  std::vector<ExpertGroup> groups(shape.experts);
  const auto each = static_cast<int32_t>(shape.tokens_each);
  for (int32_t expert = 0; expert < shape.experts; ++expert) groups[expert] = {expert, expert * each, each};
  const Grouping grouping{.groups = rig.upload(groups)};
  const auto run = [&](int copy) {
    const ExpertWeights& own = weights[copy];
    rig.ops().project(
        {.input = prepared, .weight = own.gate, .up = own.up, .grouping = grouping, .out = inner});
    rig.ops().project({.input = inner, .weight = own.down, .grouping = grouping, .out = out});
  };

  run(copies - 1);
  result.error = experts_error(rig, shape, first, input, out.values);
  require_agreement("the experts' output", result.error, prepared.scales ? kFp8Tolerance : kBf16Tolerance);
  result.seconds = rig.time(copies, run).median.count();
  return result;
}

}  // namespace shunter::bench
