#include "ops/residual_stream.h"

#include <utility>

#include "ops/hyper_connections.h"

namespace shunter {

ResidualStream::ResidualStream(const Step& step, const Options& options)
    : step_(step),
      options_(options),
      quantized_(step.fp8_buffer(step.tokens(), hidden())),
      pending_{.rows = options.addend} {
  if (streams() > 1) {
    coefficients_ = step.scratch->take(DType::kF32, {step.tokens(), streams() * (streams() + 1)});
    workspace_ = step.scratch->take(
        DType::kF32, {step.tokens(), ceil_div(hidden(), kHyperSliceChannels) * kHyperSliceSums});
  }
  mark_ = step.scratch->used();
}

void ResidualStream::start_block(const Tensor& norm, const HyperWeights* hyper) {
  step_.scratch->rewind(mark_);  // The norm reads the pending update before the block can overwrite it.
  norm_ = norm;
  hyper_ = hyper;
  result_scale_ = options_.scale;
  normalized_ = {};
}

LinearInput ResidualStream::normalize(bool also_fp8, const std::array<Tensor, 2>& next_weights) {
  if (normalized_.values) return normalized_;
  normalized_ = {options_.normed, also_fp8 ? quantized_ : Matrix{}};
  const AddRmsNorm op{.residual = options_.rows,
                      .update = std::exchange(pending_, {}),
                      .weight = norm_,
                      .epsilon = options_.epsilon,
                      .out = normalized_.values,
                      .quantized = normalized_.quantized,
                      .next_weights = next_weights};
  const bool needs_all_reduce = std::exchange(needs_all_reduce_, false);
  if (streams() > 1) {
    connect_streams(op, needs_all_reduce);
  } else {
    needs_all_reduce ? step_.collectives->all_reduce_add_norm(op) : step_.ops.add_rms_norm(op);
  }
  return normalized_;
}

void ResidualStream::connect_streams(AddRmsNorm norm, bool needs_all_reduce) {
  if (needs_all_reduce) {
    const Tensor sums = step_.collectives->all_reduce_buffer(norm.out);
    step_.collectives->all_reduce(norm.update, sums);
    norm.update = {.rows = sums, .scale = norm.update.scale};
  }
  const StreamState first = options_.is_empty ? StreamState::kEmpty : StreamState::kGiven;
  step_.ops.hyper_connect({.norm = norm,
                           .weights = *hyper_,
                           .state = std::exchange(is_connected_, true) ? StreamState::kConnected : first,
                           .coefficients = coefficients_,
                           .workspace = workspace_});
}

GemvInput ResidualStream::gemv_input() {
  if (pending_.rows || normalized_.values) return {normalize().values};
  return {options_.rows, norm_, options_.epsilon};
}

GemvOutput ResidualStream::gemv_output() {
  if (step_.tp_size > 1 || streams() > 1) return {gemm_output()};
  return {.rows = options_.rows, .adds = true, .scale = result_scale_};
}

Tensor ResidualStream::gemm_output() {
  Tensor out = step_.buffer(step_.tokens(), hidden());
  if (step_.tp_size > 1) out = step_.collectives->all_reduce_buffer(out);
  add({.rows = out}, step_.tp_size > 1);
  return out;
}

void ResidualStream::add(const Update& update, bool needs_all_reduce) {
  pending_ = update;
  pending_.scale *= result_scale_;
  needs_all_reduce_ = needs_all_reduce;
}

}  // namespace shunter
