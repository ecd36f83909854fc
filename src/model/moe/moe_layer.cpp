#include "model/moe/moe_layer.h"

#include <algorithm>
#include <climits>

#include "base/narrow_rows.h"

namespace shunter {
namespace {

/// What one rank's experts get if routing is even.
int64_t expected_rows(const DpMetadata& dp_metadata, int64_t top_k, const Layout& layout) {
  return ceil_div(dp_metadata.tokens * top_k, layout.ranks());
}

}  // namespace

Router::Router(const Module& gate, const DecoderConfig& config)
    : config_(config.experts), weight_(gate.matrix(config_.count, config.hidden, Role::kClassifier)) {
  if (config_.sigmoid) bias_ = gate["e_score_correction_bias"].bias(Share::all(config_.count));
}

Route Router::score(const Step& step, const Hidden& hidden) const {
  const Route routes{
      .logits = step.scratch->take(DType::kF32, {step.tokens(), config_.count}),
      .positions = step.positions,
      .renormalize = config_.renormalize,
      .experts = step.scratch->take(DType::kI32, {step.tokens(), config_.top_k}),
      .weights = step.scratch->take(DType::kF32, {step.tokens(), config_.top_k}),
      .sigmoid = {bias_, static_cast<int>(config_.groups), static_cast<int>(config_.kept_groups)},
      .scale = config_.scale};
  if (fuses(step)) {
    step.ops.fused_gemv({.input = hidden.few_rows(), .weight = weight_, .out = {routes.logits}});
  } else {
    step.ops.gemm({.input = {hidden.values}, .weight = weight_, .out = {routes.logits}});
  }
  return routes;
}

// Between replicas no all-reduce follows that could sum its parts, so there every rank holds it whole.
SharedExpert::SharedExpert(const Module& mlp, const DecoderConfig& config, const std::optional<Module>& gate)
    : network_(GatedMlp::dense(mlp.shard().layout.data > 1 ? mlp.unsplit() : mlp, config.hidden,
                               config.experts.shared_width)) {
  if (gate) gate_ = gate->filters({1, config.hidden}, {Share::all(1)})[0];
}

Tensor SharedExpert::forward(const Step& step, const Hidden& hidden) const {
  const Matrix& weight = network_.input_weight();
  const Matrix spare = step.fp8_buffer(step.tokens(), hidden.values.size(1));
  const bool is_ready = hidden.quantized && step.prefers_fp8_input(weight, step.tokens());
  const Tensor out = step.buffer(step.tokens(), hidden.values.size(1));
  network_.forward(step, {.input = is_ready ? hidden.quantized
                                            : step.input_for(weight, step.tokens(), hidden.values, spare),
                          .out = out});
  if (gate_) step.ops.gate_rows({.rows = out, .gates = hidden.values, .weight = gate_});
  return out;
}

InputForm Moe::input_form(const Step& step) const {
  if (fuses(step)) return InputForm::kBeforeNorm;
  const int64_t top_k = router_.config().top_k;
  const Layout& layout = step.shard.layout;
  const Format format =
      layout.data > 1
          ? travel_format(step.ops, expert_weight(), step.dp_metadata, top_k, layout)
          : step.ops.input_format(expert_weight(), expected_rows(step.dp_metadata, top_k, layout));
  return format == Format::kBlockFp8 ? InputForm::kAlsoFp8 : InputForm::kPlain;
}

bool Moe::fuses(const Step& step) const {
  const GatedWeights experts = experts_.weights();
  if (step.shard.layout.data > 1 || !router_.fuses(step) || !step.ops.fuses(experts.gate, step.tokens(), 1) ||
      !step.ops.fuses(experts.down, step.tokens(), choices())) {
    return false;
  }
  if (!shared_expert_) return true;
  const GatedWeights shared = shared_expert_->weights();
  return shared.gate.format() == experts.gate.format() && shared.down.format() == experts.down.format() &&
         shared.down.columns() == experts.down.columns();
}

Contribution Moe::forward(const Step& step, const Hidden& hidden) const {
  if (step.shard.layout.data > 1) return send_to_experts(step, hidden);
  return fuses(step) ? run_fused(step, hidden) : run_where_tokens_are(step, hidden);
}

Route Moe::score_for_own_experts(const Step& step, const Hidden& hidden) const {
  const Share mine = step.shard.experts(router_.config().count);
  Route routes = router_.score(step, hidden);
  routes.first_expert = static_cast<int>(mine.first);
  routes.local_experts = static_cast<int>(mine.count);
  routes.load = step.layer_load();
  return routes;
}

Contribution Moe::run_fused(const Step& step, const Hidden& hidden) const {
  const GatedWeights experts = experts_.weights();
  return step.contribute([&](const GemvOutput& out) {
    step.ops.fused_moe({.input = hidden.few_rows(),
                        .route = score_for_own_experts(step, hidden),
                        .experts = experts,
                        .shared = shared_expert_ ? shared_expert_->weights() : GatedWeights{},
                        .shared_gate = shared_expert_ ? shared_expert_->gate() : Tensor(),
                        .inner = step.buffer(step.tokens() * choices(), experts.down.columns()),
                        .out = out});
  });
}

// Every rank has all the tokens, so nothing is dispatched. Its experts read each token where it lies and
// write their results in (token, choice) order. The next norm sums them, over the ranks too.
Contribution Moe::run_where_tokens_are(const Step& step, const Hidden& hidden) const {
  const ExpertsConfig& config = router_.config();
  const int64_t pairs = step.tokens() * config.top_k;
  Route routes = score_for_own_experts(step, hidden);
  routes.groups = step.scratch->take_records<ExpertGroup>(std::min<int64_t>(routes.local_experts, pairs));
  routes.row_tokens = step.scratch->take(DType::kI32, {pairs});
  routes.row_pairs = step.scratch->take(DType::kI32, {pairs});
  step.ops.route(routes);

  const Tensor results = step.buffer(pairs, hidden.values.size(1));
  experts_.forward(
      step, {.input = hidden.preferred(),
             .grouping = {.groups = routes.groups,
                          .input_rows = routes.row_tokens,
                          .output_rows = routes.row_pairs,
                          .expected_rows = expected_rows(step.dp_metadata, config.top_k, step.shard.layout)},
             .out = results});
  return {.update = {.rows = results, .weights = routes.weights, .shared = run_shared_expert(step, hidden)},
          .partial = step.is_split()};
}

Contribution Moe::send_to_experts(const Step& step, const Hidden& hidden) const {
  Tensor shared = step.overlaps_shared_expert ? Tensor() : run_shared_expert(step, hidden);
  const Route routes = router_.score(step, hidden);
  step.ops.route(routes);
  const Format format =
      travel_format(step.ops, expert_weight(), step.dp_metadata, router_.config().top_k, step.shard.layout);
  step.collectives->dispatch_send(step.dp_metadata,
                                  {hidden.preferred(), format, routes.experts, routes.weights});
  if (step.overlaps_shared_expert)
    shared = run_shared_expert(step, hidden);  // While the tokens are on the wire.

  const auto receive_results = [&step, shared, out = step.buffer(step.tokens(), hidden.values.size(1))] {
    step.collectives->combine_receive(step.dp_metadata, shared, out);
    return Contribution{.update = {.rows = out}};
  };
  return {.rest = [this, &step, format, receive_results] {
    serve_experts(step, format);
    return Contribution{.rest = receive_results};
  }};
}

void Moe::serve_experts(const Step& step, Format sent) const {
  const ExpertsConfig& config = router_.config();
  const int64_t local = step.shard.experts(config.count).count;
  const int64_t capacity = step.dp_metadata.tokens * std::min(config.top_k, local);
  const ExpertInput input{.rows = step.buffer_in(sent, capacity, expert_weight().columns()),
                          .counts = step.scratch->take(DType::kI32, {local}),
                          .starts = step.scratch->take(DType::kI32, {local})};
  const Tensor groups = step.scratch->take_records<ExpertGroup>(local);
  const Tensor results = step.collectives->dispatch_receive(step.dp_metadata, input);
  step.ops.list_groups(
      {.counts = input.counts, .starts = input.starts, .groups = groups, .load = step.layer_load()});
  experts_.forward(
      step, {.input = input.rows,
             .grouping = {.groups = groups,
                          .expected_rows = expected_rows(step.dp_metadata, config.top_k, step.shard.layout)},
             .out = results});
  step.collectives->combine_send(step.dp_metadata);
}

Format travel_format(const Ops& ops, const Matrix& weight, const DpMetadata& dp_metadata, int64_t top_k,
                     const Layout& layout) {
  // All bulk steps go one way, because each way has buffers of its own.
  const int64_t rows = dp_metadata.prefill_mode ? INT_MAX : expected_rows(dp_metadata, top_k, layout);
  const Format format = ops.input_format(weight, rows);
  return is_microscaled(format) && weight.columns() % kNarrowRowWidth != 0 ? Format::kPlain : format;
}

Shape experts_shape(const DecoderConfig& config) {
  return {config.experts.count, config.experts.width, config.hidden};
}

GatedMlp read_experts(const Module& experts, const DecoderConfig& config) {
  if (!experts["gate_up_proj"].is_stored()) return GatedMlp::separate_experts(experts, experts_shape(config));
  return GatedMlp::fused_experts(experts["gate_up_proj"], experts["down_proj"], experts_shape(config));
}

}  // namespace shunter
