#include "model/layers/moe.h"

#include <algorithm>

namespace shunter {
namespace {

// On one rank the exchange moves nothing. The experts read each token where it lies and write their results
// in (token, choice) order, and the next norm sums them.

MlpBatch dispatch(const Hidden& hidden, const Route& routes) {
  return {.input = hidden.preferred(),
          .rows = routes.row_tokens.size(0),
          .grouping = {
              .groups = routes.groups, .input_rows = routes.row_tokens, .output_rows = routes.row_pairs}};
}

Update combine(const Tensor& results, const Route& routes) {
  return {.rows = results, .weights = routes.weights};
}

}  // namespace

Router::Router(const Module& gate, const DecoderConfig& config)
    : config_(config.experts), weight_(gate.matrix(config_.count, config.hidden, Role::kClassifier)) {}

Route Router::select(const Step& step, const Tensor& hidden) const {
  Arena& scratch = step.scratch;
  const int64_t pairs = step.tokens() * config_.top_k;
  const Route routes{.logits = scratch.take(DType::kF32, {step.tokens(), config_.count}),
                     .positions = step.positions,
                     .renormalize = config_.renormalize,
                     .experts = scratch.take(DType::kI32, {step.tokens(), config_.top_k}),
                     .weights = scratch.take(DType::kF32, {step.tokens(), config_.top_k}),
                     .groups = scratch.take_records<ExpertGroup>(std::min(config_.count, pairs)),
                     .row_tokens = scratch.take(DType::kI32, {pairs}),
                     .row_pairs = scratch.take(DType::kI32, {pairs}),
                     .experts_touched = step.experts_touched};
  step.ops.project({.input = {hidden}, .weight = weight_, .out = {routes.logits}});
  step.ops.route(routes);
  return routes;
}

bool Moe::prefers_fp8_input(const Step& step) const {
  return experts_.prefers_fp8_input(step, step.tokens() * router_.top_k());
}

Update Moe::forward(const Step& step, const Hidden& hidden) const {
  const Route routes = router_.select(step, hidden.values);
  const MlpBatch batch = dispatch(hidden, routes);
  return combine(experts_.forward(step, batch), routes);
}

Shape experts_shape(const DecoderConfig& config) {
  return {config.experts.count, config.experts.width, config.hidden};
}

GatedMlp read_experts(const Module& experts, const DecoderConfig& config) {
  if (!experts["gate_up_proj"].is_stored()) return GatedMlp::separate_experts(experts, experts_shape(config));
  return GatedMlp::fused_experts(experts["gate_up_proj"], experts["down_proj"], experts_shape(config));
}

}  // namespace shunter
