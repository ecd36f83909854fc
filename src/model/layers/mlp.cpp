#include "model/layers/mlp.h"

#include "base/format_names.h"

namespace shunter {
namespace {

Shape transposed(const Shape& experts) { return {experts[0], experts[2], experts[1]}; }

std::string type_of(const Matrix& weight) {
  return is_microscaled(weight.format()) ? text(weight.format()) : text(weight.values.dtype());
}

}  // namespace

GatedMlp::GatedMlp(const Module& module, const Matrix& gate, const Matrix& up, const Matrix& down)
    : gate_proj_(gate), up_proj_(up), down_proj_(down) {
  require<InvalidInput>(type_of(gate) == type_of(up), module.path(), ": gate_proj has type ", type_of(gate),
                        ", but is multiplied together with up_proj, which has type ", type_of(up));
}

GatedMlp GatedMlp::dense(const Module& mlp, int64_t hidden, int64_t width) {
  const Share channels = mlp.shard().channels(width);
  return {mlp, mlp["gate_proj"].part_of_matrix(channels, Share::all(hidden)),
          mlp["up_proj"].part_of_matrix(channels, Share::all(hidden)),
          mlp["down_proj"].part_of_matrix(Share::all(hidden), channels)};
}

GatedMlp GatedMlp::separate_experts(const Module& experts, const Shape& shape) {
  return {experts, experts.gather_experts("gate_proj", shape), experts.gather_experts("up_proj", shape),
          experts.gather_experts("down_proj", transposed(shape))};
}

GatedMlp GatedMlp::fused_experts(const Module& gate_up, const Module& down, const Shape& shape) {
  return {gate_up, gate_up.split_experts(shape, 0, 2), gate_up.split_experts(shape, 1, 2),
          down.split_experts(transposed(shape), 0, 1)};
}

void GatedMlp::forward(const Step& step, const MlpBatch& batch) const {
  const Grouping& grouping = batch.grouping;
  const int64_t rows = batch.out.size(0);
  const int64_t expected_rows = grouping.expected_rows > 0 ? grouping.expected_rows : rows;
  const int64_t width = down_proj_.columns();
  const Tensor plain = step.buffer(rows, width);
  const Matrix quantized = step.fp8_buffer(rows, width);
  const bool stays_fp8 =
      batch.input.format() == Format::kBlockFp8 && down_proj_.format() == Format::kBlockFp8;
  step.ops.gemm({.input = batch.input,
                 .weight = gate_proj_,
                 .up = up_proj_,
                 .grouping = {.groups = grouping.groups,
                              .input_rows = grouping.input_rows,
                              .expected_rows = expected_rows},
                 .out = stays_fp8 ? quantized : Matrix{plain}});

  step.ops.gemm({.input = stays_fp8 ? quantized : step.input_for(down_proj_, expected_rows, plain, quantized),
                 .weight = down_proj_,
                 .grouping = {.groups = grouping.groups,
                              .output_rows = grouping.output_rows,
                              .expected_rows = expected_rows,
                              .is_settled = true},
                 .out = {batch.out}});
}

}  // namespace shunter
