#include "ops/cuda/gemm/sm100/self_check.h"

#include <array>
#include <cmath>
#include <vector>

#include "ops/weight_layout.h"

namespace shunter::cuda {
namespace {

// These sizes give more than one tile each way, and a partial tile at every edge that ops allow.
constexpr std::array<ExpertGroup, 3> kGroups{{{0, 0, 130}, {1, 130, 0}, {2, 130, 5}}};
constexpr int64_t kRows = 135;
constexpr int64_t kOutputs = 328;
constexpr int64_t kInputs = 544;
constexpr double kTolerance = 0.01;  // Relative to a row's L2 norm. Rounding to BF16 moves it by 0.2%.
constexpr Seconds kTimeout{30};

class RandomTensors {
 public:
  RandomTensors(Device& device, const Queue& queue) : device_(device), queue_(queue) {}

  Tensor zeros(DType dtype, const Shape& shape) {
    return {memory_.emplace_back(device_.allocate(shape.elements() * size_of(dtype))).get(), dtype, shape};
  }
  Tensor full(const Tensor& tensor, float mean, float deviation) {
    if (tensor) fill_random(queue_, {.out = tensor, .seed = ++seed_, .mean = mean, .deviation = deviation});
    return tensor;
  }

  Matrix weight(Format format) {
    const Shape shape{std::ssize(kGroups), kOutputs, kInputs};
    if (format == Format::kPlain) return {full(zeros(DType::kBF16, shape), 0, 1)};
    const Matrix made =
        quantized_weight(format, shape, [&](DType dtype, const Shape& sizes) { return zeros(dtype, sizes); });
    const float scale = made.scales.dtype() == DType::kE8M0 ? float_bits::kMxBias : 5;
    return {full(made.values, 0, 1), full(made.scales, scale, 1), full(made.row_scales, 5, 1)};
  }

  Matrix input(Format format) {
    if (format != Format::kBlockFp8) return {full(zeros(DType::kBF16, {kRows, kInputs}), 0, 1)};
    return {full(zeros(DType::kFP8, {kRows, kInputs}), 0, 1),
            full(zeros(DType::kF32, {kRows, row_scale_words(format, kInputs)}), 5, 1)};
  }

 private:
  Device& device_;
  const Queue& queue_;
  std::vector<Memory> memory_;
  uint64_t seed_ = 0;
};

}  // namespace

bool passes_self_check(GroupedGemm multiply, Format format, Device& device, Stream& stream,
                       const Queue& queue, const Tensor& workspace) {
  RandomTensors tensors(device, queue);
  const Tensor groups = tensors.zeros(DType::kI32, {std::ssize(kGroups), kWords<ExpertGroup>});
  stream.copy(groups.data(), kGroups.data(), groups.bytes());
  const GemmArgs gemm = describe({.input = tensors.input(format),
                                  .weight = tensors.weight(format),
                                  .grouping = {.groups = groups},
                                  .out = {tensors.zeros(DType::kF32, {kRows, kOutputs})}});
  const auto result_of = [&](GroupedGemm chosen) {
    // Kernels read weights before earlier ones have finished.
    stream.synchronize(Deadline(kTimeout));
    cutlass_gemm(queue, gemm, chosen, workspace);
    stream.synchronize(Deadline(kTimeout));
    std::vector<float> out(kRows * kOutputs);
    stream.copy(out.data(), gemm.out, std::ssize(out) * size_of(DType::kF32));
    stream.synchronize(Deadline(kTimeout));
    return out;
  };
  // The kernel under test goes first, so that it cannot pass on what the reference left in the workspace.
  const std::vector<float> got = result_of(multiply);
  const std::vector<float> wanted = result_of(reference_grouped_gemm);

  for (int64_t row = 0; row < kRows; ++row) {
    double error = 0;
    double length = 0;
    for (int64_t i = row * kOutputs; i < (row + 1) * kOutputs; ++i) {
      error += std::pow(got[i] - wanted[i], 2);
      length += std::pow(wanted[i], 2);
    }
    if (!(error < kTolerance * kTolerance * length)) return false;
  }
  return true;
}

}  // namespace shunter::cuda
