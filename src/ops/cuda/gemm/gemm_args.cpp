#include "base/check.h"
#include "ops/cuda/gemm/kernels.h"

namespace shunter::cuda {

GemmArgs describe(const Gemm& op) {
  const Tensor& weight = op.weight.values;
  const DType input_type = op.input.values.dtype();
  const Format format = op.weight.format();
  const bool micro = is_microscaled(format);
  require(weight.dtype() == DType::kBF16 || format != Format::kPlain,
          "CUDA's GEMMs take BF16 or quantised weights, but got ", weight.dtype());
  require(input_type == DType::kBF16 || (op.input.scales && op.input.format() == format), "cannot multiply ",
          input_type, " rows by ", weight.dtype(), " weights");
  require(op.weight.columns() == op.input.columns() && weight.size(-2) == op.out.values.size(1) &&
              op.weight.columns() % (micro ? kMicroscaledWidth : 16) == 0,
          "cannot multiply ", op.input.values.shape(), " by ", weight.shape(), " into ",
          op.out.values.shape());
  require(op.out.values.dtype() != DType::kFP8 || (op.input.format() == Format::kBlockFp8 && op.up),
          "only a gated GEMM of FP8 rows can give FP8");

  const Grouping& grouping = op.grouping;
  const Tensor& counted = grouping.input_rows    ? grouping.input_rows
                          : grouping.output_rows ? grouping.output_rows
                                                 : op.out.values;
  const int64_t group_count = grouping.groups ? grouping.groups.size(0) : 1;
  require(group_count <= kMaxExperts, "a GEMM takes at most ", kMaxExperts, " groups, not ", group_count);
  return {.input = op.input.values.data(),
          .input_scales = op.input.scales.data<float>(),
          .weight = weight.data(),
          .weight_scales = op.weight.scales.data<float>(),
          .weight_micro_scales = op.weight.scales.data<uint8_t>(),
          .up = op.up.values.data(),
          .up_scales = op.up.scales.data<float>(),
          .up_micro_scales = op.up.scales.data<uint8_t>(),
          .row_scales = op.weight.row_scales.data<float>(),
          .up_row_scales = op.up.row_scales.data<float>(),
          .out = op.out.values.data(),
          .out_scales = op.out.scales.data<float>(),
          .format = format,
          .input_format = op.input.format(),
          .out_type = op.out.values.dtype(),
          .rows = static_cast<int>(counted.size(0)),
          .expected_rows =
              static_cast<int>(grouping.expected_rows > 0 ? grouping.expected_rows : counted.size(0)),
          .n = static_cast<int>(weight.size(-2)),
          .k = static_cast<int>(op.weight.columns()),
          .expert_count = static_cast<int>(weight.shape().rank() == 3 ? weight.size(0) : 1),
          .groups = grouping.groups.data<ExpertGroup>(),
          .group_count = static_cast<int>(group_count),
          .input_rows = grouping.input_rows.data<int>(),
          .output_rows = grouping.output_rows.data<int>(),
          .is_settled = !grouping.groups || grouping.is_settled,
          .is_independent = op.is_independent && !grouping.groups,
          .swiglu_limit = op.swiglu_limit};
}

}  // namespace shunter::cuda
