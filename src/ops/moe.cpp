#include "ops/moe.h"

#include <algorithm>
#include <climits>

#include "base/quantized_rows.h"
#include "ops/linear.h"

namespace shunter {
namespace {

int64_t local_experts(const Moe& op) { return op.experts.gate.values.size(0); }

/// The experts that a token goes through, the shared one included.
int64_t experts_per_token(const Moe& op) { return op.router.top_k + (op.shared.weights.gate ? 1 : 0); }

/// The rows that one rank's experts get if routing is even.
int64_t expected_rows(const Step& step, const Moe& op) {
  return ceil_div(step.dp_metadata.tokens * op.router.top_k, step.tp_size * step.dp_size);
}

ExpertLoad layer_load(const Step& step) {
  return {step.load.touched, step.load.rows ? step.load.rows[step.layer] : Tensor()};
}

/// Queues the router's logits, and returns the op that picks from them.
Route score(const Step& step, const Moe& op, const LinearInput& input, const SharedChoice& shared = {}) {
  const Router& router = op.router;
  const int64_t choices = router.top_k + (shared.input ? 1 : 0);
  const Tensor logits = step.scratch->take(DType::kF32, {step.tokens(), router.weight.values.size(0)});
  const bool is_local = step.dp_size == 1;
  return {.logits = linear(step, {.input = input, .weight = router.weight, .out = logits}),
          .positions = step.routed_positions ? step.routed_positions : step.positions,
          .renormalize = router.renormalize,
          .experts = step.scratch->take(DType::kI32, {step.tokens(), choices}),
          .weights = step.scratch->take(DType::kF32, {step.tokens(), choices}),
          .first_expert = is_local ? op.first_expert : 0,
          .local_experts = is_local ? static_cast<int>(local_experts(op)) : 0,
          .load = is_local ? layer_load(step) : ExpertLoad{},
          .rule = router.rule,
          .scale = router.scale,
          .shared = shared,
          .token_ids = step.token_ids};
}

Tensor shared_expert(const Step& step, const SharedExpert& shared, const LinearInput& input) {
  if (!shared.weights.gate) return {};
  const Tensor out = gated_mlp(step, shared.weights, {.input = input});
  if (shared.gate) step.ops.gate_rows({.rows = out, .gates = input.values, .weight = shared.gate});
  return out;
}

bool fuses(const Step& step, const Moe& op) {
  const auto takes = [&](const Matrix& weight, int64_t inputs) {
    return step.ops.select_gemm({weight, step.tokens(), /*may_fuse=*/true, /*logits=*/false, inputs}).fused;
  };
  const GatedWeights& experts = op.experts;
  const GatedWeights& shared = op.shared.weights;
  if (!takes(op.router.weight, 1) || !takes(experts.gate, 1)) return false;
  if (!shared.gate) return takes(experts.down, op.router.top_k);
  const Format format = shared.gate.format();
  if (format == experts.gate.format()) {
    return shared.down.format() == experts.down.format() && shared.down.columns() == experts.down.columns() &&
           takes(experts.down, experts_per_token(op));
  }
  return (format == Format::kPlain || format == Format::kBlockFp8) && !op.shared.gate &&
         shared.down.columns() <= experts.down.columns() && takes(experts.down, op.router.top_k) &&
         takes(shared.gate, 1) && takes(shared.up, 1) && takes(shared.down, 1);
}

void run_fused(const Step& step, const Moe& op, ResidualStream& residual) {
  step.ops.fused_moe({.input = residual.gemv_input(),
                      .route = score(step, op, residual.normed()),
                      .experts = op.experts,
                      .shared = op.shared.weights,
                      .shared_gate = op.shared.gate,
                      .inner = step.buffer(step.tokens() * experts_per_token(op), op.experts.down.columns()),
                      .out = residual.gemv_output()});
}

/// Every rank has all the tokens, so nothing is dispatched. Its experts read each token where it lies, and
/// write their results in (token, choice) order. The next norm sums them, over the TP ranks too.
void run_grouped(const Step& step, const Moe& op, ResidualStream& residual) {
  const bool is_stacked = static_cast<bool>(op.stacked.gate);
  const GatedWeights& weights = is_stacked ? op.stacked : op.experts;
  const int64_t experts = weights.gate.values.size(0);
  const int64_t expected = expected_rows(step, op) + (is_stacked ? step.tokens() : 0);
  // With two rows an expert, even routing reaches 86% of them. With many, prefetching gains no more
  // than it delays the projection before the norm.
  const bool streams_all = expected >= 2 * experts && expected <= 8 * experts;
  const LinearInput input = residual.normalize(
      step.ops.select_gemm({weights.gate, expected}).input == Format::kBlockFp8,
      streams_all ? std::array{weights.gate.values, weights.up.values} : std::array<Tensor, 2>{});
  Route routes =
      score(step, op, input, is_stacked ? SharedChoice{input.values, op.shared.gate} : SharedChoice{});
  const int64_t pairs = routes.experts.shape().elements();
  routes.groups = step.scratch->take_records<ExpertGroup>(std::min(experts, pairs));
  routes.row_tokens = step.scratch->take(DType::kI32, {pairs});
  routes.row_pairs = step.scratch->take(DType::kI32, {pairs});
  routes.counts = step.scratch->take(DType::kI32, {ceil_div(pairs, kPairsPerCount), experts});
  step.ops.route(routes);
  const Tensor results =
      gated_mlp(step, weights,
                {.input = input,
                 .grouping = {routes.groups, routes.row_tokens, routes.row_pairs, expected},
                 .out = step.buffer(pairs, input.values.size(1))});
  const Tensor shared = is_stacked ? Tensor() : shared_expert(step, op.shared, input);
  residual.add({.rows = results, .weights = routes.weights, .shared = shared}, step.tp_size > 1);
}

/// It takes the same memory in every format, so a dry run need not know which.
Matrix receive_buffer(const Step& step, Format format, int64_t rows, int64_t columns) {
  const Tensor plain = step.buffer(rows, columns);
  if (format == Format::kPlain) return {plain};
  const Tensor values(plain.data(), is_fp4(format) ? DType::kFP4Pair : DType::kFP8,
                      {rows, row_value_bytes(format, columns)});
  void* const scales = plain.data<std::byte>() + values.bytes();
  const int64_t words = row_scale_words(format, columns);
  if (format == Format::kBlockFp8) return {values, {scales, DType::kF32, {rows, words}}};
  return {values, {scales, format == Format::kNvFp4 ? DType::kFP8 : DType::kE8M0, {rows, 4 * words}}};
}

/// Runs this rank's experts on the tokens that all ranks sent, and sends the results back.
void serve_experts(const Step& step, const Moe& op, Format format) {
  const int64_t local = local_experts(op);
  const int64_t capacity = step.dp_metadata.tokens * std::min(op.router.top_k, local);
  const ExpertInput input{.rows = receive_buffer(step, format, capacity, op.experts.gate.columns()),
                          .counts = step.scratch->take(DType::kI32, {local}),
                          .starts = step.scratch->take(DType::kI32, {local})};
  const Tensor groups = step.scratch->take_records<ExpertGroup>(local);
  const Tensor results = step.collectives->dispatch_receive(step.dp_metadata, input);
  step.ops.list_groups({input.counts, input.starts, groups, layer_load(step)});
  gated_mlp(
      step, op.experts,
      {.input = input.rows.scales ? LinearInput{.quantized = input.rows} : LinearInput{input.rows.values},
       .grouping = {.groups = groups, .expected_rows = expected_rows(step, op)},
       .out = results});
  step.collectives->combine_send(step.dp_metadata);
}

void run_all_to_all(const Step& step, const Moe& op, ResidualStream& residual) {
  const Format format = dispatch_format(step.ops, op.experts.gate);
  const LinearInput input = residual.normalize(format == Format::kBlockFp8);
  Tensor shared = step.overlaps_shared_expert ? Tensor() : shared_expert(step, op.shared, input);
  const Route routes = score(step, op, input);
  step.ops.route(routes);
  const Matrix tokens = input.quantized ? input.quantized : Matrix{input.values};
  step.collectives->dispatch_send(step.dp_metadata, {tokens, format, routes.experts, routes.weights});
  // The shared expert runs while the routed tokens are on the wire.
  if (step.overlaps_shared_expert) shared = shared_expert(step, op.shared, input);

  const Tensor out = step.buffer(step.tokens(), input.values.size(1));
  residual.continuation = [&step, &op, &residual, format, shared, out] {
    serve_experts(step, op, format);
    residual.continuation = [&step, &residual, shared, out] {
      step.collectives->combine_receive(step.dp_metadata, shared, out);
      residual.add({.rows = out}, /*needs_all_reduce=*/false);
    };
  };
}

}  // namespace

void moe(const Step& step, const Moe& op, ResidualStream& residual) {
  if (step.dp_size > 1) return run_all_to_all(step, op, residual);
  fuses(step, op) ? run_fused(step, op, residual) : run_grouped(step, op, residual);
}

Format dispatch_format(const Ops& ops, const Matrix& gate) {
  const Format format = ops.select_gemm({gate, INT_MAX}).input;
  return is_microscaled(format) && gate.columns() % kQuantizedRowWidth != 0 ? Format::kPlain : format;
}

}  // namespace shunter
