#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/check.h"
#include "base/integers.h"
#include "base/quantize.h"
#include "bench/cases.h"
#include "bench/harness.h"
#include "ops/weight_layout.h"

namespace shunter::bench {
namespace {

// Rounding to BF16 moves a row by 0.2%, and to FP8 by 2.7%. Experts round up to three times.
constexpr double kBf16Tolerance = 0.01;
constexpr double kFp8Tolerance = 0.1;
constexpr int64_t kSampledRows = 8;
constexpr int64_t kSampledExperts = 4;

using Row = std::vector<float>;

Matrix expert_of(const Matrix& stack, int64_t expert) {
  const auto part = [&](const Tensor& tensor) { return tensor ? tensor[expert] : Tensor(); };
  return {part(stack.values), part(stack.scales), part(stack.row_scales)};
}

/// The original stays as it is stored, for the reference.
Matrix repacked(Harness& harness, const Matrix& matrix) {
  const Matrix copy{harness.clone(matrix.values), harness.clone(matrix.scales),
                    harness.clone(matrix.row_scales)};
  harness.ops().repack(copy);
  return copy;
}

/// Block FP8's scales are too few to count.
int64_t bytes_to_read(const Matrix& weight) {
  if (!is_microscaled(weight.format())) return weight.values.bytes();
  const int64_t rows = weight.values.shape().elements() / weight.values.size(-1);
  return weight.values.bytes() + rows * scale_byte(weight.format(), weight.columns());
}

/// [experts, outputs, inputs], sized to about keep a row's magnitude. Scales differ, so a wrong one shows.
Matrix random_weights(Harness& harness, const Shape& shape, Format format) {
  const int64_t multiple = is_microscaled(format) ? kMicroscaledWidth : 16;
  require<InvalidInput>(shape[2] % multiple == 0, "a GEMM's input width is a multiple of ", multiple,
                        ", not ", shape[2]);
  const float deviation = 1 / std::sqrt(static_cast<float>(shape[2]));
  if (format == Format::kPlain) return {harness.random(DType::kBF16, shape, deviation)};
  constexpr float kCodeDeviation = 128;
  constexpr float kNvFp4Scale = 64;
  constexpr float kMxBias = 127;
  const float scale = deviation / (is_fp4(format) ? kRandomFp4Deviation : kCodeDeviation);
  const auto around = [&](const Tensor& like, float mean) {
    return harness.random(like.dtype(), like.shape(), mean / 3, mean);
  };
  const Matrix layout = quantized_weight(
      format, shape, [](DType dtype, const Shape& sizes) { return Tensor(nullptr, dtype, sizes); });
  if (format == Format::kInt4) {
    // Random bytes are random pairs in either 4-bit format.
    const Tensor pairs = harness.random(DType::kFP4Pair, layout.values.shape(), 1);
    const Tensor scales = around({nullptr, DType::kBF16, {layout.scales.bytes() / scale_size(format)}},
                                 deviation / kRandomInt4Deviation);
    return {.values = {pairs.data(), DType::kInt4Pair, pairs.shape()},
            .scales = {scales.data(), DType::kU8, layout.scales.shape()},
            .weight_only = true};
  }
  const Tensor values = harness.random(layout.values.dtype(), layout.values.shape(), kCodeDeviation);
  if (format == Format::kBlockFp8) return {values, around(layout.scales, scale)};
  if (format == Format::kNvFp4)
    return {values, around(layout.scales, kNvFp4Scale), around(layout.row_scales, scale / kNvFp4Scale)};
  return {values, harness.random(DType::kE8M0, layout.scales.shape(), 1, kMxBias + std::log2(scale))};
}

bool takes_fp8_input(Harness& harness, const Matrix& weight, int64_t rows) {
  return harness.ops().select_gemm({weight, rows}).input == Format::kBlockFp8;
}

Matrix empty_activations(Harness& harness, int64_t rows, int64_t width, bool fp8) {
  if (!fp8) return {harness.zeros(DType::kBF16, {rows, width})};
  return {harness.zeros(DType::kFP8, {rows, width}),
          harness.zeros(DType::kF32, {rows, ceil_div(width, kScaleBlock)})};
}

/// `input` in the form that the back end would be given by a model, whose norm quantises as it goes.
Matrix as_preferred(Harness& harness, const Tensor& input, const Matrix& weight) {
  if (!takes_fp8_input(harness, weight, input.size(0))) return {input};
  const Matrix quantized = empty_activations(harness, input.size(0), input.size(1), true);
  harness.ops().quantize({.input = input, .out = quantized});
  return quantized;
}

/// One [outputs, inputs] weight on the host, for the reference.
class HostWeight {
 public:
  HostWeight(Harness& harness, const Matrix& weight)
      : values_(weight.scales ? decoded(harness, weight) : harness.download(weight.values)),
        row_scales_(weight.row_scales ? harness.download(weight.row_scales) : Row(weight.values.size(0), 1)) {
  }

  [[nodiscard]] Row times(const Row& input) const {
    const size_t width = input.size();
    Row out(row_scales_.size());
    for (size_t n = 0; n < out.size(); ++n) {
      for (size_t k = 0; k < width; ++k) out[n] += input[k] * values_[n * width + k];
      out[n] *= row_scales_[n];
    }
    return out;
  }

 private:
  static Row decoded(Harness& harness, const Matrix& weight) {
    const Shape shape{weight.values.size(0), weight.columns()};
    std::vector<char> storage;
    const Quantized stored = Quantized::in(storage, weight.format(), shape[0], shape[1]);
    std::ranges::copy(harness.download_bytes(weight.values), stored.values.data<std::byte>());
    const std::vector<std::byte> scales = harness.download_bytes(weight.scales);
    const int64_t row_bytes = stored.scales.size(1) * size_of(stored.scales.dtype());
    const int64_t tiles_across = weight.scales.size(1) / kScaleTileBytes;
    for (int64_t i = 0; i < stored.scales.bytes(); ++i) {
      stored.scales.data<std::byte>()[i] =
          scales[is_microscaled(stored.format) ? scale_offset(i / row_bytes, i % row_bytes, tiles_across)
                                               : i];
    }
    Row values(shape.elements());
    decode(stored, {values.data(), DType::kF32, shape});
    return values;
  }

  Row values_;
  Row row_scales_;
};

struct ExpertWeights {
  Matrix gate;
  Matrix up;
  Matrix down;
};

std::vector<ExpertGroup> groups_of(const ExpertsCase& shape) {
  std::vector<ExpertGroup> groups;
  int64_t first = 0;
  for (const int64_t rows : shape.rows) {
    require<InvalidInput>(rows > 0, "every expert needs a row, but one has ", rows);
    require<InvalidInput>(rows <= INT32_MAX - first, "the experts have more than ", INT32_MAX,
                          " rows in all");
    groups.push_back(
        {static_cast<int32_t>(groups.size()), static_cast<int32_t>(first), static_cast<int32_t>(rows)});
    first += rows;
  }
  return groups;
}

double experts_error(Harness& harness, const ExpertsCase& shape, const ExpertWeights& weights,
                     const Tensor& input, const Tensor& out) {
  std::vector<int64_t> experts = spread_over(std::ssize(shape.rows), kSampledExperts);
  const int64_t busiest = std::ranges::max_element(shape.rows) - shape.rows.begin();
  if (std::ranges::count(experts, busiest) == 0) experts.push_back(busiest);
  double error = 0;
  for (const int64_t expert : experts) {
    const int64_t first_row = std::reduce(shape.rows.begin(), shape.rows.begin() + expert);
    const HostWeight gate(harness, expert_of(weights.gate, expert));
    const HostWeight up(harness, expert_of(weights.up, expert));
    const HostWeight down(harness, expert_of(weights.down, expert));
    for (const int64_t token : spread_over(shape.rows[expert], kSampledRows / kSampledExperts)) {
      const int64_t row = first_row + token;
      const Row values = harness.download(input[row]);
      const Row gates = gate.times(values);
      Row inner = up.times(values);
      for (size_t i = 0; i < inner.size(); ++i) inner[i] *= gates[i] / (1 + std::exp(-gates[i]));
      error = std::max(error, relative_error(harness.download(out[row]), down.times(inner)));
    }
  }
  return error;
}

}  // namespace

Measurement measure_gemm(const std::string& device, const GemmCase& shape) {
  Harness harness(device);
  const Matrix first = expert_of(random_weights(harness, {1, shape.outputs, shape.inputs}, shape.format), 0);
  Measurement result{.bytes = bytes_to_read(first)};
  result.flops = 2.0 * shape.rows * shape.inputs * shape.outputs;
  const int copies = Harness::copies_to_defeat_caches(result.bytes);
  std::vector<Matrix> weights;
  while (std::ssize(weights) < copies) weights.push_back(repacked(harness, first));

  const Tensor input = harness.random(DType::kBF16, {shape.rows, shape.inputs}, 1);
  const Matrix prepared = as_preferred(harness, input, weights[0]);
  const Matrix out = empty_activations(harness, shape.rows, shape.outputs, false);
  const auto run = [&](int copy) {
    harness.ops().gemm({.input = prepared, .weight = weights[copy], .out = out});
  };

  run(copies - 1);
  const HostWeight reference(harness, first);
  for (const int64_t row : spread_over(shape.rows, kSampledRows)) {
    const Row expected = reference.times(harness.download(input[row]));
    result.error = std::max(result.error, relative_error(harness.download(out.values[row]), expected));
  }
  require_agreement("the GEMM", result.error, prepared.scales ? kFp8Tolerance : kBf16Tolerance);
  result.seconds = harness.time(copies, run).median.count();
  return result;
}

Measurement measure_experts(const std::string& device, const ExpertsCase& shape) {
  require<InvalidInput>(!shape.rows.empty(), "there must be at least one expert");
  const std::vector<ExpertGroup> groups = groups_of(shape);
  const int64_t experts = std::ssize(groups);
  Harness harness(device);
  const Shape inward{experts, shape.inner, shape.hidden};
  const ExpertWeights first{
      .gate = random_weights(harness, inward, shape.format),
      .up = random_weights(harness, inward, shape.format),
      .down = random_weights(harness, {experts, shape.hidden, shape.inner}, shape.format)};
  const int64_t rows = std::reduce(shape.rows.begin(), shape.rows.end());
  Measurement result{.bytes = 3 * bytes_to_read(first.gate),
                     .flops = 6.0 * rows * shape.hidden * shape.inner};
  const int copies = Harness::copies_to_defeat_caches(result.bytes);
  std::vector<ExpertWeights> weights;
  while (std::ssize(weights) < copies) {
    weights.push_back(
        {repacked(harness, first.gate), repacked(harness, first.up), repacked(harness, first.down)});
  }

  const Tensor input = harness.random(DType::kBF16, {rows, shape.hidden}, 1);
  const Matrix prepared = as_preferred(harness, input, first.gate);
  const bool fp8_inner = prepared.scales && takes_fp8_input(harness, first.down, rows);
  const Matrix inner = empty_activations(harness, rows, shape.inner, fp8_inner);
  const Matrix out = empty_activations(harness, rows, shape.hidden, false);
  const Grouping grouping{.groups = harness.upload(groups)};
  const auto run = [&](int copy) {
    const ExpertWeights& own = weights[copy];
    harness.ops().gemm(
        {.input = prepared, .weight = own.gate, .up = own.up, .grouping = grouping, .out = inner});
    harness.ops().gemm({.input = inner,
                        .weight = own.down,
                        .grouping = {.groups = grouping.groups, .is_settled = true},
                        .out = out});
  };

  run(copies - 1);
  result.error = experts_error(harness, shape, first, input, out.values);
  require_agreement("the experts' output", result.error, prepared.scales ? kFp8Tolerance : kBf16Tolerance);
  result.seconds = harness.time(copies, run).median.count();
  return result;
}

}  // namespace shunter::bench
