#include "model/layers/step.h"

#include "base/narrow_rows.h"

namespace shunter {

Tensor Step::buffer(int64_t rows, int64_t columns) const {
  return scratch->take(activations, {rows, columns});
}

Matrix Step::fp8_buffer(int64_t rows, int64_t columns) const {
  return {.values = scratch->take(DType::kFP8, {rows, columns}),
          .scales = scratch->take(DType::kF32, {rows, ceil_div(columns, kScaleBlock)})};
}

Matrix Step::buffer_in(Format format, int64_t rows, int64_t columns) const {
  const Tensor plain = buffer(rows, columns);
  if (format == Format::kPlain) return {plain};
  const Tensor values(plain.data(), is_fp4(format) ? DType::kFP4Pair : DType::kFP8,
                      {rows, row_value_bytes(format, columns)});
  void* const scales = plain.data<std::byte>() + values.bytes();
  const int64_t words = row_scale_words(format, columns);
  if (format == Format::kBlockFp8) return {values, {scales, DType::kF32, {rows, words}}};
  return {values, {scales, format == Format::kNvFp4 ? DType::kFP8 : DType::kE8M0, {rows, 4 * words}}};
}

Tensor Step::partial_buffer(int64_t hidden) const {
  const Tensor spare = buffer(tokens(), hidden);
  return is_split() ? collectives->place_for_partial(spare) : spare;
}

bool Step::prefers_fp8_input(const Matrix& weight, int64_t rows) const {
  return ops.input_format(weight, rows) == Format::kBlockFp8;
}

InputForm Step::input_form(const Matrix& weight) const {
  if (ops.fuses(weight, tokens(), 1)) return InputForm::kBeforeNorm;
  return prefers_fp8_input(weight, tokens()) ? InputForm::kAlsoFp8 : InputForm::kPlain;
}

Contribution Step::contribute(const std::function<void(const GemvOutput&)>& run) const {
  const GemvOutput out = is_split() ? GemvOutput{partial_buffer(residual.rows.size(1))} : residual;
  run(out);
  return is_split() ? Contribution{.update = {.rows = out.rows}, .partial = true} : Contribution{};
}

Tensor Step::project_in(const Hidden& hidden, const Matrix& weight, const Matrix& side,
                        const Tensor& side_out) const {
  const Tensor out = buffer(tokens(), weight.values.size(0));
  if (ops.fuses(weight, tokens(), 1) && !side.scales) {
    ops.fused_gemv(
        {.input = hidden.few_rows(), .weight = weight, .out = {out}, .side = side, .side_out = side_out});
    return out;
  }
  if (side) ops.gemm({.input = {hidden.values}, .weight = side, .out = {side_out}});
  ops.gemm({.input = hidden.preferred(), .weight = weight, .out = {out}});
  return out;
}

Matrix Step::input_for(const Matrix& weight, int64_t rows, const Tensor& input, const Matrix& spare) const {
  if (!prefers_fp8_input(weight, rows)) return {input};
  ops.quantize({.input = input, .out = spare});
  return spare;
}

Tensor Step::project(const Tensor& input, const Matrix& weight, const Grouping& grouping) const {
  const int64_t rows = input.size(0);
  if (!grouping.groups && ops.fuses(weight, tokens(), 1)) return project_in({input}, weight);
  const Matrix faster = input_for(weight, rows, input, fp8_buffer(rows, input.size(1)));
  const Tensor out = buffer(rows, weight.values.size(-2));
  ops.gemm({.input = faster, .weight = weight, .grouping = grouping, .out = {out}});
  return out;
}

Contribution Step::project_out(const Tensor& input, const Matrix& weight) const {
  if (ops.fuses(weight, tokens(), 1)) {
    return contribute(
        [&](const GemvOutput& out) { ops.fused_gemv({.input = {input}, .weight = weight, .out = out}); });
  }
  const Matrix faster = input_for(weight, tokens(), input, fp8_buffer(tokens(), input.size(1)));
  const Tensor out = partial_buffer(weight.values.size(0));
  ops.gemm({.input = faster, .weight = weight, .out = {out}});
  return {.update = {.rows = out}, .partial = is_split()};
}

}  // namespace shunter
