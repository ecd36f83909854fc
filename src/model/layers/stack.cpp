#include "model/layers/stack.h"

#include <utility>

#include "device/trace_range.h"

namespace shunter {
namespace {

/// One of the two micro-batches of a decode step. The first gets the odd span.
Step micro_batch(Step step, int half) {
  Batch& batch = step.batch;
  const int first_spans = ceil_div(batch.span_count(), 2);
  batch.decode_count = half == 0 ? first_spans : batch.span_count() - first_spans;
  batch.spans = batch.spans.slice(0, int64_t{half} * first_spans, batch.decode_count);
  batch.host_spans = {};
  batch.skipped_tokens = half * first_spans * batch.decode_width;
  batch.token_count = batch.decode_count * batch.decode_width;
  for (Tensor* rows : {&step.positions, &step.cache_rows, &step.rotary})
    *rows = rows->slice(0, batch.skipped_tokens, batch.token_count);
  for (Tensor* lists : {&step.chosen_rows, &step.chosen_counts}) {
    if (*lists) *lists = lists->slice(0, batch.skipped_tokens, batch.token_count);
  }
  step.dp_metadata = {.tokens = step.dp_metadata.micro_batch_tokens, .micro_batch = half};
  if (half == 1) step.scratch = step.second_scratch;
  return step;
}

}  // namespace

/// The progress of one batch or micro-batch through the blocks.
class Stack::Pass {
 public:
  /// The tensors have rows for the whole step.
  Pass(const Stack& stack, const Step& step, const Tensor& residual, const Tensor& addend, const Tensor& out)
      : stack_(stack),
        step_(step),
        start_(step.scratch->used()),
        residual_(step_, {own_rows(residual), own_rows(addend), own_rows(out), stack.norm_epsilon_,
                          stack.residual_scale_}) {}

  /// Queues work until tokens are on the wire. Returns false once it has reached the end instead.
  bool advance() {
    if (residual_.continuation) std::exchange(residual_.continuation, nullptr)();
    for (; !residual_.continuation && next_ < std::ssize(stack_.blocks_); ++next_) {
      const auto& [norm, block] = stack_.blocks_[next_];
      const bool is_attention = next_ % 2 == 0;
      const TraceRange range(is_attention ? "attention" : "feed-forward");
      step_.layer = stack_.first_layer_ + next_ / 2;
      residual_.start_block(norm);
      block->forward(step_, residual_);
      if (step_.on_cached && is_attention) step_.on_cached(step_.layer);
    }
    if (residual_.continuation) return true;
    residual_.start_block(stack_.last_norm_);
    residual_.normalize();
    step_.scratch->rewind(start_);
    return false;
  }

 private:
  [[nodiscard]] Tensor own_rows(const Tensor& all) const {
    return all ? all.slice(0, step_.batch.skipped_tokens, step_.tokens()) : all;
  }

  const Stack& stack_;
  Step step_;
  int64_t start_;
  ResidualStream residual_;
  int64_t next_ = 0;
};

// The head is linear, so scaling its input scales the logits, at no cost.
Stack::Stack(const Module& last_norm, const DecoderConfig& config, int64_t first_layer)
    : hidden_(config.hidden),
      first_layer_(first_layer),
      norm_epsilon_(config.norm_epsilon),
      norm_offset_(config.norm_offset),
      residual_scale_(config.residual_scale),
      last_norm_(last_norm.norm(hidden_, norm_offset_, config.logit_scale)) {}

void Stack::append(const Module& layer, LayerBlocks blocks) {
  blocks_.push_back({layer["input_layernorm"].norm(hidden_, norm_offset_), std::move(blocks.attention)});
  blocks_.push_back(
      {layer["post_attention_layernorm"].norm(hidden_, norm_offset_), std::move(blocks.feed_forward)});
}

void Stack::list_expert_weights(std::vector<Matrix>& weights) const {
  for (const auto& [norm, block] : blocks_) {
    if (const Matrix weight = block->expert_weight()) weights.push_back(weight);
  }
}

void Stack::place_cache(Arena& arena, const CacheSize& size) {
  for (const auto& [norm, block] : blocks_) block->place_cache(arena, size);
}

void Stack::list_cache_parts(std::vector<CachePart>& parts) const {
  for (int64_t index = 0; index < std::ssize(blocks_); ++index) {
    for (CachePart& part : blocks_[index].block->cache_parts()) {
      part.layer = first_layer_ + index / 2;
      parts.push_back(part);
    }
  }
}

Tensor Stack::run(const Step& step, const Tensor& residual, const Tensor& addend) const {
  const Tensor out = step.buffer(step.tokens(), hidden_);
  if (step.dp_metadata.micro_batch_tokens == 0) {
    Pass whole(*this, step, residual, addend, out);
    while (whole.advance()) {
    }
    return out;
  }
  // Each computes while the other's tokens travel. They stop at the same places, so they end together.
  Pass first(*this, micro_batch(step, 0), residual, addend, out);
  Pass second(*this, micro_batch(step, 1), residual, addend, out);
  do {
    first.advance();
  } while (second.advance());
  return out;
}

}  // namespace shunter
