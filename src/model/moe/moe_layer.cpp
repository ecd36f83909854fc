#include "model/moe/moe_layer.h"

namespace shunter {
namespace {

Moe read_router(const Module& gate, const DecoderConfig& config) {
  const ExpertsConfig& experts = config.experts;
  const Matrix weight = gate.matrix(experts.count, config.hidden, Role::kClassifier);
  const Tensor bias =
      experts.sigmoid ? gate["e_score_correction_bias"].bias(Share::all(experts.count)) : Tensor();
  return {
      .router = {.weight = weight,
                 .top_k = experts.top_k,
                 .renormalize = experts.renormalize,
                 .sigmoid = {bias, static_cast<int>(experts.groups), static_cast<int>(experts.kept_groups)},
                 .scale = experts.scale},
      .first_expert = static_cast<int>(gate.shard().experts(experts.count).first)};
}

Shape up_shape(const DecoderConfig& c) { return {c.experts.count, c.experts.width, c.hidden}; }
Shape down_shape(const DecoderConfig& c) { return {c.experts.count, c.hidden, c.experts.width}; }

}  // namespace

Moe read_moe(const Module& gate, const Module& experts, const DecoderConfig& config) {
  if (experts["gate_up_proj"].is_stored())
    return read_moe(gate, experts["gate_up_proj"], experts["down_proj"], config);
  Moe op = read_router(gate, config);
  op.experts = checked_mlp(experts, {experts.gather_experts("gate_proj", up_shape(config)),
                                     experts.gather_experts("up_proj", up_shape(config)),
                                     experts.gather_experts("down_proj", down_shape(config))});
  return op;
}

Moe read_moe(const Module& gate, const Module& gate_up, const Module& down, const DecoderConfig& config) {
  Moe op = read_router(gate, config);
  op.experts = checked_mlp(
      gate_up, {gate_up.split_experts(up_shape(config), 0, 2), gate_up.split_experts(up_shape(config), 1, 2),
                down.split_experts(down_shape(config), 0, 1)});
  return op;
}

// With several DP ranks no all-reduce follows that could sum its parts, so there every rank holds it whole.
SharedExpert read_shared_expert(const Module& mlp, const DecoderConfig& config,
                                const std::optional<Module>& gate) {
  const Module source = mlp.shard().layout.data > 1 ? mlp.unsplit() : mlp;
  return {read_mlp(source, config.hidden, config.experts.shared_width),
          gate ? gate->filters({1, config.hidden}, {Share::all(1)})[0] : Tensor()};
}

}  // namespace shunter
