#include "model/moe/moe_layer.h"

#include "ops/cuda_limits.h"

namespace shunter {
namespace {

Moe read_router(const Module& gate, const DecoderConfig& config, bool is_hashed) {
  const ExpertsConfig& experts = config.experts;
  const Matrix weight = gate.matrix(experts.count, config.hidden, Role::kClassifier);
  ScoreRule rule{.scoring = experts.scoring,
                 .groups = static_cast<int>(experts.groups),
                 .kept_groups = static_cast<int>(experts.kept_groups)};
  if (is_hashed) {
    rule.table = gate["tid2eid"].indices(config.vocabulary, experts.top_k, experts.count);
  } else if (experts.scoring != Scoring::kSoftmax) {
    rule.bias = gate[config.names.router_bias].bias(Share::all(experts.count));
  }
  return {.router = {weight, experts.top_k, experts.renormalize, rule, experts.scale},
          .first_expert = static_cast<int>(gate.shard().experts(experts.count).first)};
}

Shape up_shape(const DecoderConfig& c) { return {c.experts.count, c.experts.width, c.hidden}; }
Shape down_shape(const DecoderConfig& c) { return {c.experts.count, c.hidden, c.experts.width}; }

/// 1 if the shared expert can be one more group of the experts' GEMMs, and otherwise 0. Between DP ranks it
/// runs apart, while tokens are on the wire.
int spare_experts(const Shard& shard, const ExpertsConfig& experts) {
  return experts.shared_width > 0 && shard.layout.data == 1 && experts.top_k < cuda::kMaxTopK &&
                 shard.channels(experts.shared_width).count == experts.width &&
                 shard.experts(experts.count).count < cuda::kMaxExperts
             ? 1
             : 0;
}

GatedWeights view_of_each(const GatedWeights& weights, const auto& view) {
  return {view_of(weights.gate, view), view_of(weights.up, view), view_of(weights.down, view),
          weights.swiglu_limit};
}

Moe with_experts(Moe op, const GatedWeights& all, int spare) {
  op.experts = view_of_each(all, [&](const Tensor& tensor) { return tensor.first(tensor.size(0) - spare); });
  if (spare > 0) op.stacked = all;
  return op;
}

Moe with_fused_experts(const Moe& op, const Module& gate_up, const Module& down,
                       const DecoderConfig& config) {
  const int spare = spare_experts(down.shard(), config.experts);
  const GatedWeights all{gate_up.split_experts(up_shape(config), 0, 2, spare),
                         gate_up.split_experts(up_shape(config), 1, 2, spare),
                         down.split_experts(down_shape(config), 0, 1, spare), config.experts.swiglu_limit};
  return with_experts(op, checked_mlp(gate_up, all), spare);
}

}  // namespace

Moe read_moe(const Module& gate, const Module& experts, const DecoderConfig& config, bool is_hashed) {
  const Moe op = read_router(gate, config, is_hashed);
  if (experts["gate_up_proj"].is_stored())
    return with_fused_experts(op, experts["gate_up_proj"], experts["down_proj"], config);
  const int spare = spare_experts(gate.shard(), config.experts);
  const GatedWeights all{experts.gather_experts(config.names.gate, up_shape(config), spare),
                         experts.gather_experts(config.names.up, up_shape(config), spare),
                         experts.gather_experts(config.names.down, down_shape(config), spare),
                         config.experts.swiglu_limit};
  return with_experts(op, checked_mlp(experts, all), spare);
}

Moe read_moe(const Module& gate, const Module& gate_up, const Module& down, const DecoderConfig& config) {
  return with_fused_experts(read_router(gate, config, /*is_hashed=*/false), gate_up, down, config);
}

// With several DP ranks no all-reduce follows that could sum its parts, so there every rank holds it whole.
void add_shared_expert(Moe& op, const Module& mlp, const DecoderConfig& config,
                       const std::optional<Module>& gate) {
  const Module source = mlp.shard().layout.data > 1 ? mlp.unsplit() : mlp;
  const GatedWeights room = view_of_each(op.stacked, [](const Tensor& all) { return all[all.size(0) - 1]; });
  op.shared = {read_mlp(source, config, config.experts.shared_width, room),
               gate ? gate->filters({1, config.hidden}, {Share::all(1)})[0] : Tensor()};
  // A checkpoint may hold the shared expert in another format than the others.
  const auto lies_in_room = [&](Matrix GatedWeights::*part) {
    return (op.shared.weights.*part).values.data() == (room.*part).values.data();
  };
  if (!lies_in_room(&GatedWeights::gate) || !lies_in_room(&GatedWeights::up) ||
      !lies_in_room(&GatedWeights::down))
    op.stacked = {};
}

}  // namespace shunter
