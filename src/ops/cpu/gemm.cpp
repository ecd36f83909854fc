#include <vector>

#include "base/check.h"
#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/simd/microscaled.h"
#include "ops/cpu/simd/multiply.h"

namespace shunter::cpu {
namespace {

/// A task converts its rows to float once and keeps them in the L2 cache, beside a panel of the weights.
constexpr int64_t kTaskRows = 60;
constexpr int64_t kFewestTaskColumns = 16;
constexpr int64_t kTasksPerThread = 4;

/// Cuts the groups into runs of nearly equal size that fit a task. A dense GEMM is one group.
std::vector<ExpertGroup> row_blocks(const Gemm& op) {
  std::vector<ExpertGroup> blocks;
  const auto cut = [&](const ExpertGroup& group) {
    if (group.row_count == 0) return;
    const auto size = static_cast<int32_t>(
        round_up(ceil_div(group.row_count, ceil_div(group.row_count, kTaskRows)), kTileRows));
    for (int32_t done = 0; done < group.row_count; done += size) {
      blocks.push_back({group.expert, group.first_row + done, std::min(size, group.row_count - done)});
    }
  };
  if (op.grouping.groups) {
    std::ranges::for_each(records<const ExpertGroup>(op.grouping.groups), cut);
  } else {
    cut({.expert = 0, .first_row = 0, .row_count = static_cast<int32_t>(op.out.values.size(0))});
  }
  return blocks;
}

/// A divisor of kScaleBlock, so that a task's weights lie in one row of scales.
int64_t task_columns(const Gemm& op, int64_t blocks, int threads) {
  int64_t columns = kScaleBlock;
  if (op.out.values.dtype() == DType::kFP8) return columns;  // An output scale needs its whole run.
  while (columns > kFewestTaskColumns &&
         blocks * ceil_div(op.out.values.size(1), columns) < kTasksPerThread * threads) {
    columns /= 2;
  }
  return columns;
}

Panel panel_of(const Matrix& weight, int64_t expert, int64_t first_column, int64_t columns) {
  const int64_t height = weight.values.size(-2);
  const int64_t depth = weight.values.size(-1);
  const DType dtype = weight.values.dtype();
  Panel panel{
      .data = weight.values.data<std::byte>() + (expert * height + first_column) * depth * size_of(dtype),
      .dtype = dtype,
      .rows = columns,
      .width = depth};
  if (dtype == DType::kFP8) {
    const int64_t scale_row = expert * weight.scales.size(-2) + first_column / kScaleBlock;
    panel.scales = weight.scales.data<float>() + scale_row * weight.scales.size(-1);
  }
  return panel;
}

MicroscaledPanel microscaled_panel_of(const Matrix& weight, int64_t expert, int64_t first_column,
                                      int64_t columns) {
  const int64_t height = weight.values.size(-2);
  return {.format = weight.format(),
          .values = weight.values.data<uint8_t>() + expert * height * weight.values.size(-1),
          .scales = weight.scales.data<uint8_t>() + expert * weight.scales.size(-2) * weight.scales.size(-1),
          .first_row = first_column,
          .rows = columns,
          .width = weight.columns()};
}

int64_t mapped_row(const Tensor& map, int64_t row) { return map ? map.data<int32_t>()[row] : row; }

void clamp_gated(float* gates, float* ups, int64_t count, float limit) {
  for (int64_t i = 0; i < count; ++i) {
    gates[i] = std::min(gates[i], limit) + nan_unless_finite(gates[i]);
    ups[i] = std::min(std::max(ups[i], -limit), limit) + nan_unless_finite(ups[i]);
  }
}

void multiply_block(const Gemm& op, const ExpertGroup& block, int64_t first_column, int64_t columns,
                    Scratch& scratch) {
  const int64_t rows = block.row_count;
  const int64_t depth = op.weight.columns();
  const Format format = op.weight.format();
  // The extra cache line keeps rows whose size is a power of two out of each other's cache sets.
  const int64_t stride = round_up(depth, kLongestUnpackedRun) + Scratch::kLineFloats;
  const auto [inputs, sums, ups] = scratch.floats(rows * stride, rows * columns, rows * columns);

  for (int64_t row = 0; row < rows; ++row) {
    load(op.input, {mapped_row(op.grouping.input_rows, block.first_row + row), 0, depth},
         inputs + row * stride);
    is_microscaled(format) ? reorder_for_microscaled(format, inputs + row * stride, depth)
                           : reorder_for(op.weight.values.dtype(), inputs + row * stride, depth);
  }
  const FloatRows reordered{inputs, stride};
  const auto multiply_by = [&](const Matrix& weight, const FloatRows& out) {
    is_microscaled(format)
        ? multiply_microscaled(reordered, rows,
                               microscaled_panel_of(weight, block.expert, first_column, columns), out)
        : multiply(reordered, rows, panel_of(weight, block.expert, first_column, columns), out);
    if (!weight.row_scales) return;
    const float* scales =
        weight.row_scales.data<float>() + block.expert * weight.values.size(-2) + first_column;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) out[row][column] *= scales[column];
    }
  };
  multiply_by(op.weight, {sums, columns});
  if (op.up) {
    multiply_by(op.up, {ups, columns});
    if (op.swiglu_limit != INFINITY) clamp_gated(sums, ups, rows * columns, op.swiglu_limit);
    gate(sums, ups, rows * columns);
  }
  for (int64_t row = 0; row < rows; ++row) {
    const Run run{mapped_row(op.grouping.output_rows, block.first_row + row), first_column, columns};
    store(sums + row * columns, op.out, run);
  }
}

}  // namespace

void gemm(Workers& workers, const Gemm& op) {
  const Tensor& weight = op.weight.values;
  const int64_t width = op.out.values.size(1);
  require(op.weight.columns() == op.input.values.size(1) && weight.size(-2) == width, "cannot multiply ",
          op.input.values.shape(), " by ", weight.shape(), " into ", op.out.values.shape());
  if (is_microscaled(op.weight.format())) {
    require(op.weight.columns() % kMicroscaledWidth == 0,
            "a microscaled weight's width must be a multiple of ", kMicroscaledWidth, ", but is ",
            op.weight.columns());
  } else {
    require(weight.dtype() == DType::kBF16 || weight.dtype() == DType::kF32 || weight.dtype() == DType::kFP8,
            "weights must be BF16, F32, FP8 or microscaled, but are ", weight.dtype());
  }

  const std::vector<ExpertGroup> blocks = row_blocks(op);
  const int64_t columns = task_columns(op, std::ssize(blocks), workers.size());
  const int64_t panels = ceil_div(width, columns);
  workers.for_each(std::ssize(blocks) * panels, [&](int64_t task, Scratch& scratch) {
    const int64_t first_column = task % panels * columns;
    multiply_block(op, blocks[task / panels], first_column, std::min(columns, width - first_column), scratch);
  });
}

}  // namespace shunter::cpu
