// The table of GEMM kernels is host code, so these tests need no GPU.

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "ops/arena.h"
#include "ops/cuda/gemm/selector/kernel_table.h"
#include "ops/weight_layout.h"

namespace shunter::cuda {
namespace {

constexpr GemmTarget kH200{.sm_count = 132, .has_sm90_kernels = true};
constexpr GemmTarget kPortable{.sm_count = 148};
constexpr GemmTarget kB200{
    .sm_count = 148,
    .grouped_gemms = {reference_grouped_gemm, reference_grouped_gemm, reference_grouped_gemm,
                      reference_grouped_gemm, reference_grouped_gemm},
    .swap_ab_gemm = reference_grouped_gemm};

Matrix weight_of(Format format, const Shape& shape) {
  const auto nowhere = [](DType dtype, const Shape& sizes) { return Arena().take(dtype, sizes); };
  return format == Format::kPlain ? Matrix{nowhere(DType::kBF16, shape)}
                                  : quantized_weight(format, shape, nowhere);
}

/// As `Linear` asks: with the input in any form.
GemmProblem open_problem(const GemmTarget& target, const Matrix& weight, int64_t rows, bool logits = false) {
  const bool grouped = weight.values.shape().rank() == 3;
  GemmProblem problem{{weight, rows, !grouped, logits}, target, grouped ? weight.values.size(0) : 1};
  problem.plain = true;
  problem.quantized = weight.format() != Format::kPlain && !weight.weight_only && !logits;
  return problem;
}

std::string_view name_for(const GemmTarget& target, const Matrix& weight, int64_t rows, bool logits = false) {
  return select_gemm_kernel(open_problem(target, weight, rows, logits)).name;
}

TEST(GemmSelector, FollowsTheBatchSizeOnHopper) {
  const Matrix qkv = weight_of(Format::kBlockFp8, {5120, 2048});
  EXPECT_EQ(name_for(kH200, qkv, 4), "fused_gemv");
  EXPECT_EQ(name_for(kH200, qkv, 8), "mma");
  EXPECT_EQ(name_for(kH200, qkv, 64), "sm90_swap_ab");
  EXPECT_EQ(name_for(kH200, qkv, 6000), "sm90");
  EXPECT_EQ(name_for(kH200, weight_of(Format::kPlain, {128, 2048}), 1, true), "router_gemv");
  EXPECT_EQ(name_for(kH200, weight_of(Format::kPlain, {151936, 2048}), 1, true), "mma");
}

TEST(GemmSelector, FollowsTheBatchSizeWithMicroscaledWeights) {
  const Matrix qkv = weight_of(Format::kNvFp4, {5120, 2048});
  EXPECT_EQ(name_for(kH200, qkv, 4), "fused_gemv");
  EXPECT_EQ(name_for(kH200, qkv, 8), "mma");
  EXPECT_EQ(name_for(kH200, qkv, 64), "sm90_microscaled_dense");
  EXPECT_EQ(name_for(kH200, qkv, 6000), "sm90_microscaled");
  EXPECT_EQ(name_for(kH200, weight_of(Format::kMxFp4, {5120, 384}), 1), "mma");  // Not a whole step.
  const Matrix experts = weight_of(Format::kNvFp4, {128, 2048, 768});
  EXPECT_EQ(name_for(kH200, experts, 512), "sm90_microscaled_decode");
  EXPECT_EQ(name_for(kH200, experts, 48000), "sm90_microscaled");
}

TEST(GemmSelector, KeepsRoutersAndWeightOnlyInputsUnroundedOnBlackwell) {
  Matrix experts = weight_of(Format::kNvFp4, {128, 768, 2048});
  EXPECT_EQ(name_for(kB200, experts, 48000), "sm100_cutlass");
  experts.weight_only = true;
  EXPECT_EQ(name_for(kB200, experts, 48000), "sm100_cutlass_weight_only");
  EXPECT_EQ(name_for(kB200, weight_of(Format::kPlain, {256, 7168}), 6000, true), "mma");
}

TEST(GemmSelector, SwapsAAndBForFewRowsOfBlockFp8OnBlackwell) {
  const Matrix experts = weight_of(Format::kBlockFp8, {6, 2048, 7168});
  GemmProblem dispatched = open_problem(kB200, experts, 3);
  dispatched.plain = false;
  EXPECT_EQ(select_gemm_kernel(dispatched).name, "sm100_cutlass_swap_ab");
  EXPECT_EQ(name_for(kB200, experts, 3), "mma");
  EXPECT_EQ(name_for(kB200, experts, 120), "sm100_cutlass_swap_ab");
  EXPECT_EQ(name_for(kB200, experts, 1200), "sm100_cutlass");
}

TEST(GemmSelector, ForcesAKernelOnlyWhereItSupportsTheProblem) {
  const Matrix qkv = weight_of(Format::kBlockFp8, {5120, 2048});
  EXPECT_EQ(select_gemm_kernel(open_problem(kH200, qkv, 1), "sm90").name, "sm90");
  EXPECT_EQ(select_gemm_kernel(open_problem(kH200, qkv, 6000), "mma").name, "mma");
  EXPECT_EQ(select_gemm_kernel(open_problem(kH200, qkv, 6000), "fused_gemv").name, "sm90");
  EXPECT_EQ(select_gemm_kernel(open_problem(kPortable, qkv, 6000), "sm90").name, "mma");
}

TEST(GemmSelector, RefusesAnInputThatNoKernelTakes) {
  const Matrix weight = weight_of(Format::kMxFp4, {256, 256});
  GemmProblem problem{{weight, 64}, kH200};
  problem.quantized = true;
  EXPECT_THROW(select_gemm_kernel(problem), Error);
}

// `Linear` asks first, prepares the input as it is told, and only then runs the op.
TEST(GemmSelector, RunsTheKernelThatTheInputWasPreparedFor) {
  std::mt19937 random(7);
  const auto up_to = [&](int bits) { return 1 + static_cast<int64_t>(random() % (1U << random() % bits)); };
  std::set<std::string_view> seen;
  for (int trial = 0; trial < 20'000; ++trial) {
    const GemmTarget& target = *std::array{&kH200, &kB200, &kPortable}.at(random() % 3);
    const int64_t n = 8 * up_to(12);
    const int64_t k = 128 * up_to(8);
    Matrix weight = weight_of(static_cast<Format>(random() % 6),
                              random() % 2 == 0 ? Shape{n, k} : Shape{up_to(10), n, k});
    weight.weight_only = weight.weight_only || (weight.scales && random() % 2 == 0);
    const std::string_view forced =
        random() % 2 == 0 ? "" : gemm_kernels()[random() % gemm_kernels().size()].name;
    GemmProblem problem = open_problem(target, weight, up_to(17), random() % 4 == 0);
    const GemmKernel& asked = select_gemm_kernel(problem, forced);

    problem.may_fuse = asked.prefers == GemmKernel::Input::kFused;
    problem.quantized = problem.quantized && asked.prefers == GemmKernel::Input::kQuantized;
    problem.plain = !problem.may_fuse && !problem.quantized;
    ASSERT_EQ(select_gemm_kernel(problem, forced).name, asked.name) << "trial " << trial;
    if (forced.empty()) seen.insert(asked.name);
  }
  EXPECT_EQ(seen.size(), gemm_kernels().size()) << "some kernel never wins";
}

}  // namespace
}  // namespace shunter::cuda
