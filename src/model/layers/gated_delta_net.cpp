#include "model/layers/gated_delta_net.h"

namespace shunter {

GatedDeltaNet::GatedDeltaNet(const Module& linear_attn, const DecoderConfig& config)
    : config_(config.gdn),
      key_heads_(linear_attn.shard().heads(config_.key_heads)),
      heads_(linear_attn.shard().heads(config_.value_heads)),
      norm_epsilon_(config.norm_epsilon) {
  config_.key_heads = key_heads_.count;
  config_.value_heads = heads_.count;
  const Share keys = key_heads_ * config_.key_dim;
  const Share values = heads_ * config_.value_dim;

  // One tensor holds all queries, then all keys, then all values.
  const int64_t channels = 2 * keys.total + values.total;
  const Share q{keys.first, keys.count, channels};
  const Share k{keys.total + keys.first, keys.count, channels};
  const Share v{2 * keys.total + values.first, values.count, channels};
  in_proj_qkvz_ = linear_attn.fuse(
      {{"in_proj_qkv", q}, {"in_proj_qkv", k}, {"in_proj_qkv", v}, {"in_proj_z", values}}, config.hidden);
  in_proj_ba_ =
      linear_attn.fuse({{"in_proj_b", heads_}, {"in_proj_a", heads_}}, config.hidden, Role::kClassifier);
  conv1d_ = linear_attn["conv1d"].filters({channels, 1, kConvWidth}, {q, k, v});
  a_log_ = linear_attn["A_log"].bias(heads_);
  dt_bias_ = linear_attn["dt_bias"].bias(heads_);
  norm_ = linear_attn["norm"].norm(config_.value_dim);  // Unlike the model's others, it has no offset.
  out_proj_ = linear_attn["out_proj"].part_of_matrix(Share::all(config.hidden), values);
}

void GatedDeltaNet::place_cache(Arena& arena, const CacheSize& size) {
  const auto [key_heads, heads, key_dim, value_dim] = config_;
  state_ = {
      .recurrent = arena.take(DType::kF32, {size.states, heads, value_dim, key_dim}),
      .conv = arena.take(size.activations, {size.states, GdnState::ring(size.decode_width), conv1d_.size(0)}),
      .pending = arena.take(DType::kI32, {size.states, heads, GdnState::pending_words(key_dim, value_dim)})};
}

std::vector<CachePart> GatedDeltaNet::cache_parts() const {
  const int64_t keys = config_.key_heads * config_.key_dim;
  const int64_t values = config_.value_heads * config_.value_dim;
  return {{CachePart::Kind::kState, state_.recurrent, heads_},
          {CachePart::Kind::kState, state_.pending, heads_},
          {CachePart::Kind::kRing, state_.conv.slice(2, 0, keys), key_heads_},
          {CachePart::Kind::kRing, state_.conv.slice(2, keys, keys), key_heads_},
          {CachePart::Kind::kRing, state_.conv.slice(2, 2 * keys, values), heads_}};
}

void GatedDeltaNet::forward(const Step& step, ResidualStream& residual) const {
  const Tensor ba = step.scratch->take(DType::kF32, {step.tokens(), in_proj_ba_.weight.values.size(0)});
  const Tensor qkvz = linear(step, {.input = residual.normed(),
                                    .weight = in_proj_qkvz_.weight,
                                    .side = in_proj_ba_.weight,
                                    .side_out = ba});

  const int64_t workspace = GatedDeltaRule::workspace_floats(conv1d_.size(0), config_.value_heads);
  // The op can quantise only heads that have one scale each.
  const LinearInput attended = config_.value_dim == kScaleBlock
                                   ? input_buffer(step, out_proj_)
                                   : LinearInput{step.buffer(step.tokens(), out_proj_.columns())};
  step.ops.gated_delta_rule({.batch = step.batch,
                             .queries = in_proj_qkvz_.part(qkvz, 0),
                             .keys = in_proj_qkvz_.part(qkvz, 1),
                             .values = in_proj_qkvz_.part(qkvz, 2),
                             .gates = in_proj_qkvz_.part(qkvz, 3),
                             .b = in_proj_ba_.part(ba, 0),
                             .a = in_proj_ba_.part(ba, 1),
                             .conv_weight = conv1d_,
                             .a_log = a_log_,
                             .dt_bias = dt_bias_,
                             .norm = norm_,
                             .epsilon = norm_epsilon_,
                             .state = state_,
                             .workspace = step.scratch->take(DType::kF32, {step.tokens(), workspace}),
                             .out = attended.quantized ? attended.quantized.values : attended.values,
                             .out_scales = attended.quantized.scales});
  linear(step, {.input = attended, .weight = out_proj_, .residual = &residual});
}

}  // namespace shunter
