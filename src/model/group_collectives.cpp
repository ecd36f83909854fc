#include "model/group_collectives.h"

#include "ops/moe.h"

namespace shunter {
namespace {

/// Indexed by Format.
constexpr std::array kPayloads{comm::Payload::kPlain, comm::Payload::kFp8, comm::Payload::kMxFp8,
                               comm::Payload::kMxFp4, comm::Payload::kNvFp4};

comm::Partial partial_of(const Update& update, int64_t tokens) {
  return {.tokens = static_cast<int>(tokens),
          .rows = update.rows.data(),
          .weights = update.weights.data<float>(),
          .top_k = update.weights ? static_cast<int>(update.weights.size(1)) : 1,
          .add = update.shared.data()};
}

}  // namespace

GroupCollectives::GroupCollectives(const comm::Group& group, const ModelPlan& model, const Ops& ops,
                                   Stream& stream, const Options& options)
    : stream_(stream.native_handle()), activations_(model.shape().activations) {
  const ModelShape shape = model.shape();
  const Layout& layout = model.shard().layout;
  const auto hidden = static_cast<int>(shape.hidden);
  const bool float32 = activations_ == DType::kF32;
  // Ranks meet before their first step, so it needs no longer deadline.
  if (layout.tensor > 1) {
    all_reduce_.emplace(group, comm::AllReduceOptions{.hidden = hidden,
                                                      .max_tokens = options.prefill_tokens,
                                                      .size = layout.tensor,
                                                      .float32 = float32,
                                                      .multicast = options.multicast,
                                                      .timeout = options.timeout,
                                                      .startup_timeout = options.timeout,
                                                      .wait_counter = options.wait_counter});
  }
  if (layout.data == 1) return;

  const auto provide = [&](const Kind& kind) {
    const int decode_tokens = kind.micro_batch == 0 ? options.decode_tokens : options.micro_batch_tokens;
    exchanges_.try_emplace(
        kind, group,
        comm::ExchangeOptions{.mode = kind.prefill_mode ? comm::Mode::kPrefill : comm::Mode::kDecode,
                              .hidden = hidden,
                              .experts = static_cast<int>(shape.experts),
                              .top_k = static_cast<int>(shape.top_k),
                              .max_tokens = kind.prefill_mode ? options.prefill_tokens : decode_tokens,
                              .payload = kPayloads.at(static_cast<size_t>(kind.format)),
                              .float32 = float32,
                              .tensor_parallel_size = layout.tensor,
                              .timeout = options.timeout,
                              .startup_timeout = options.timeout,
                              .wait_counter = options.wait_counter});
  };
  for (const Matrix& weight : model.expert_weights()) {
    const Format format = dispatch_format(ops, weight);
    provide({false, format, 0});
    if (options.prefill_tokens > options.decode_tokens) provide({true, format, 0});
    if (options.micro_batch_tokens > 0) provide({false, format, 1});
  }
}

Tensor GroupCollectives::all_reduce_buffer(const Tensor& spare) const {
  return {all_reduce_->buffer(), spare.dtype(), spare.shape()};
}

void GroupCollectives::all_reduce_add_norm(const AddRmsNorm& op) {
  const Update& update = op.update;
  all_reduce_->sum_add_norm(partial_of(update, op.residual.size(0)),
                            {.residual = op.residual.data(),
                             .scale = update.scale,
                             .weight = op.weight.data<float>(),
                             .epsilon = op.epsilon,
                             .out = op.out.data(),
                             .codes = op.quantized.values.data(),
                             .scales = op.quantized.scales.data<float>()},
                            stream_);
}

void GroupCollectives::all_reduce(const Update& update, const Tensor& out) {
  all_reduce_->sum(partial_of(update, out.size(0)), out.data(), stream_);
}

void GroupCollectives::dispatch_send(const DpMetadata& dp, const DispatchBuffer& buffer) {
  comm::Exchange& exchange = exchanges_.at({dp.prefill_mode, buffer.format, dp.micro_batch});
  const Matrix& tokens = buffer.tokens;
  current_[dp.micro_batch] = &exchange;
  exchange.dispatch_send({.count = static_cast<int>(tokens.values.size(0)),
                          .values = tokens.values.data(),
                          .scales = tokens.scales.data<float>(),
                          .experts = buffer.experts.data(),
                          .weights = buffer.weights.data<float>()},
                         stream_);
}

Tensor GroupCollectives::dispatch_receive(const DpMetadata& dp, const ExpertInput& input) {
  comm::Exchange& exchange = *current_[dp.micro_batch];
  exchange.dispatch_receive({.values = input.rows.values.data(),
                             .capacity = input.rows.values.size(0),
                             .scales = input.rows.scales.data<float>(),
                             .counts = input.counts.data<int32_t>(),
                             .starts = input.starts.data<int32_t>()},
                            stream_);
  return {exchange.results(), activations_, {input.rows.values.size(0), input.rows.columns()}};
}

void GroupCollectives::combine_send(const DpMetadata& dp) {
  comm::Exchange& exchange = *current_[dp.micro_batch];
  exchange.combine_send({exchange.results()}, stream_);
}

void GroupCollectives::combine_receive(const DpMetadata& dp, const Tensor& shared, const Tensor& out) {
  current_[dp.micro_batch]->combine_receive({.out = out.data(), .add = shared.data()}, stream_);
}

void GroupCollectives::check() {
  if (all_reduce_) all_reduce_->check();
  for (auto& [kind, exchange] : exchanges_) exchange.check();
}

int64_t GroupCollectives::bytes() const {
  int64_t total = all_reduce_ ? all_reduce_->bytes() : 0;
  for (const auto& [kind, exchange] : exchanges_) {
    const comm::BufferSizes sizes = exchange.buffer_sizes();
    total += sizes.wire_bytes + sizes.node_bytes + sizes.results_bytes;
  }
  return total;
}

}  // namespace shunter
