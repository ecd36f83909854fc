#include "ops/linear.h"

namespace shunter {
namespace {

/// The rows of the result, and of the input unless the grouping gathers it.
int64_t rows_of(const Step& step, const Linear& op) {
  if (op.out) return op.out.size(0);
  return op.input.values ? op.input.values.size(0) : step.tokens();
}

GemmChoice choose(const Step& step, const Linear& op) {
  if (!op.input.values && !op.input.stream) return {.input = op.input.quantized.format()};
  const bool logits = op.out && op.out.dtype() == DType::kF32;
  return step.ops.select_gemm(
      {.weight = op.weight,
       .rows = op.grouping.expected_rows > 0 ? op.grouping.expected_rows : rows_of(step, op),
       .may_fuse = !op.up && !op.grouping.groups && !op.side.scales,
       .logits = logits});
}

/// Gives the input both as it is and, if `format` is block FP8, quantised. A kernel that wants a microscaled
/// format makes that itself.
LinearInput prepare(const Step& step, const Linear& op, Format format) {
  const bool fp8 = format == Format::kBlockFp8;
  LinearInput input = op.input.stream ? op.input.stream->normalize(fp8) : op.input;
  if (!input.quantized && op.weight.format() == Format::kBlockFp8) {
    // The buffer is taken whatever the format, so that a dry run finds the most memory that a step needs.
    input.quantized = step.fp8_buffer(input.values.size(0), input.values.size(1));
    if (fp8) step.ops.quantize({.input = input.values, .out = input.quantized});
  }
  return {input.values, fp8 || !input.values ? input.quantized : Matrix{}};
}

Matrix operand(const LinearInput& input) { return input.quantized ? input.quantized : Matrix{input.values}; }

}  // namespace

Tensor linear(const Step& step, const Linear& op) {
  const GemmChoice choice = choose(step, op);
  const Tensor out =
      op.out || op.residual ? op.out : step.buffer(rows_of(step, op), op.weight.values.size(-2));
  if (choice.fused) {
    step.ops.fused_gemv(
        {.input = op.input.stream ? op.input.stream->gemv_input() : GemvInput{op.input.values},
         .weight = op.weight,
         .out = op.residual ? op.residual->gemv_output() : GemvOutput{out},
         .side = op.side,
         .side_out = op.side_out});
    return out;
  }
  const LinearInput input = prepare(step, op, choice.input);
  // A GEMM of a few rows fills every SM. One of more rows has larger tiles, and leaves some for the side's.
  constexpr int64_t kFewRows = 8;
  const Gemm side{.input = {input.values},
                  .weight = op.side,
                  .out = {op.side_out},
                  .is_independent = rows_of(step, op) > kFewRows};
  if (op.side && !side.is_independent) step.ops.gemm(side);
  step.ops.gemm({.input = operand(input),
                 .weight = op.weight,
                 .up = op.up,
                 .grouping = op.grouping,
                 .out = {op.residual ? op.residual->gemm_output() : out}});
  if (op.side && side.is_independent) step.ops.gemm(side);
  return out;
}

LinearInput input_buffer(const Step& step, const Matrix& weight) {
  const GemmChoice choice = step.ops.select_gemm({.weight = weight, .rows = step.tokens(), .may_fuse = true});
  if (choice.fused || choice.input != Format::kBlockFp8)
    return {step.buffer(step.tokens(), weight.columns())};
  return {.quantized = step.fp8_buffer(step.tokens(), weight.columns())};
}

Tensor gated_mlp(const Step& step, const GatedWeights& weights, const Linear& op) {
  const Grouping& grouping = op.grouping;
  const Linear first{.input = op.input, .weight = weights.gate, .up = weights.up};
  const Matrix input = operand(grouping.groups ? op.input : prepare(step, first, choose(step, first).input));
  // Between two FP8 GEMMs, the first one's epilogue quantises.
  const bool stays_fp8 = input.format() == Format::kBlockFp8 && weights.down.format() == Format::kBlockFp8;
  const int64_t rows = rows_of(step, op);
  const int64_t width = weights.down.columns();
  Linear second = op;
  second.input = stays_fp8 ? LinearInput{.quantized = step.fp8_buffer(rows, width)}
                           : LinearInput{step.buffer(rows, width)};
  step.ops.gemm({.input = input,
                 .weight = weights.gate,
                 .up = weights.up,
                 .grouping = {grouping.groups, grouping.input_rows, {}, grouping.expected_rows},
                 .out = operand(second.input),
                 .swiglu_limit = weights.swiglu_limit});
  second.weight = weights.down;
  second.grouping = {grouping.groups, {}, grouping.output_rows, grouping.expected_rows, /*is_settled=*/true};
  return linear(step, second);
}

}  // namespace shunter
