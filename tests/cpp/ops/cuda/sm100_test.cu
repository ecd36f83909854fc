// What can be known of Blackwell's GEMMs without a Blackwell.

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "../support/random.h"
#include "device/cuda/cuda_device.h"
#include "ops/cuda/gemm/sm100/self_check.h"
#include "ops/cuda/gemm/sm100/sm100_scale_layouts.cuh"
#include "ops/weight_layout.h"

namespace shunter::cuda {
namespace {

template <Format kFormat>
int64_t our_offset(int row, int column, int k, int block_rows) {
  if (!is_microscaled(kFormat)) return row / block_rows * ceil_div(k, kScaleBlock) + column / kScaleBlock;
  return scale_offset(row, column / group_size(kFormat), scale_tiles_across(kFormat, k));
}

template <Format kFormat>
void expect_same_layouts() {
  test::Random random;
  for (int round = 0; round < 20; ++round) {
    const int rows = random.between(1, 400);
    const int n = random.between(1, 400);
    const int k = kMicroscaledWidth * random.between(1, 20);
    const auto of_input = ScaleLayouts<kFormat>::of_input(rows, n, k);
    const auto of_weight = ScaleLayouts<kFormat>::of_weight(rows, n, k);
    SCOPED_TRACE(text(rows, " x ", n, " x ", k));
    for (int column = 0; column < k; column += 5) {
      for (int row = 0; row < rows; ++row)
        ASSERT_EQ(of_input(row, column, 0), our_offset<kFormat>(row, column, k, 1));
      for (int row = 0; row < n; ++row)
        ASSERT_EQ(of_weight(row, column, 0), our_offset<kFormat>(row, column, k, kScaleBlock));
    }
    EXPECT_EQ(static_cast<int64_t>(cute::cosize(of_weight)), scales_shape(kFormat, {n, k}).elements());
  }
}

TEST(Blackwell, BlockFp8ScalesLieWhereCutlassReadsThem) { expect_same_layouts<Format::kBlockFp8>(); }
TEST(Blackwell, MxFp8ScalesLieWhereCutlassReadsThem) { expect_same_layouts<Format::kMxFp8>(); }
TEST(Blackwell, MxFp4ScalesLieWhereCutlassReadsThem) { expect_same_layouts<Format::kMxFp4>(); }
TEST(Blackwell, NvFp4ScalesLieWhereCutlassReadsThem) { expect_same_layouts<Format::kNvFp4>(); }

TEST(Blackwell, PassesCoverEachRowOnceAndKeepTheScalesOfGroupsApart) {
  constexpr int kK = 192;
  constexpr int64_t kScaleBytesOfRow = kK / 16;
  test::Random random;
  for (int round = 0; round < 200; ++round) {
    std::vector<ExpertGroup> groups(random.between(1, 12));
    int rows = 0;
    for (ExpertGroup& group : groups) {
      if (random.between(0, 3) == 0) continue;
      group = {0, rows + random.between(0, 2), random.between(1, 300)};
      rows = group.first_row + group.row_count;
    }
    const int count = static_cast<int>(groups.size());
    const int most_rows = random.between(1, 700);
    std::vector<uint8_t> scales((most_rows + (count + 1) * kScaleTileRows) * kScaleBytesOfRow);
    std::vector<int> covered(count);
    for (int first = 0; first < rows; first += most_rows) {
      const Pass pass{
          .gemm = {.format = Format::kNvFp4, .k = kK, .groups = groups.data(), .group_count = count},
          .first_row = first,
          .rows = std::min(most_rows, rows - first),
          .scales = scales.data()};
      int64_t end = 0;
      for (int i = 0; i < count; ++i) {
        const ExpertGroup part = pass.group(i);
        if (part.row_count == 0) continue;
        ASSERT_EQ(first + part.first_row, groups[i].first_row + covered[i]);
        covered[i] += part.row_count;
        const int64_t start = pass.scales_of(i) - scales.data();
        ASSERT_GE(start, end);
        ASSERT_EQ(start % kScaleTileBytes, 0);
        end = start + cute::cosize(ScaleLayouts<Format::kNvFp4>::of_input(part.row_count, 1, kK));
      }
      ASSERT_LE(end, std::ssize(scales));
    }
    for (int i = 0; i < count; ++i) ASSERT_EQ(covered[i], groups[i].row_count);
  }
}

void do_nothing(const Queue& /*queue*/, const Pass& /*pass*/, void* /*workspace*/) {}

void skip_the_last_group(const Queue& queue, const Pass& pass, void* workspace) {
  Pass fewer = pass;
  --fewer.gemm.group_count;
  reference_grouped_gemm(queue, fewer, workspace);
}

void misplace_the_weights(const Queue& queue, const Pass& pass, void* workspace) {
  Pass shifted = pass;
  shifted.gemm.weight = static_cast<const std::byte*>(pass.gemm.weight) + 2;
  --shifted.gemm.n;
  reference_grouped_gemm(queue, shifted, workspace);
}

TEST(Blackwell, TheSelfCheckPassesOnlyARightKernel_cuda) {
  if (!cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
  const auto device = open_cuda();
  const auto stream = device->create_stream();
  auto& native = dynamic_cast<CudaStream&>(*stream);
  const Queue queue{native.handle(), device->processors(), native.abort_flag()};
  for (const Format format :
       {Format::kPlain, Format::kBlockFp8, Format::kMxFp8, Format::kMxFp4, Format::kNvFp4}) {
    for (const GroupedGemm multiply :
         {reference_grouped_gemm, do_nothing, skip_the_last_group, misplace_the_weights}) {
      constexpr int64_t kBytes = 4 * kGroupedGemmBytes;
      const Memory workspace = device->allocate(kBytes);
      EXPECT_EQ(passes_self_check(multiply, format, *device, *stream, queue,
                                  {workspace.get(), DType::kU8, {kBytes}}),
                multiply == reference_grouped_gemm)
          << "format " << static_cast<int>(format);
    }
  }
}

}  // namespace
}  // namespace shunter::cuda
