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
  for (Tensor* rows : {&step.token_ids, &step.positions, &step.cache_rows, &step.rotary})
    *rows = rows->slice(0, batch.skipped_tokens, batch.token_count);
  for (Tensor* rows : {&step.routed_positions, &step.chosen_rows, &step.chosen_counts}) {
    if (*rows) *rows = rows->slice(0, batch.skipped_tokens, batch.token_count);
  }
  step.dp_metadata = {.tokens = step.dp_metadata.micro_batch_tokens, .micro_batch = half};
  if (half == 1) step.scratch = step.second_scratch;
  return step;
}

/// transformers saves the head's tensors under another prefix than the publisher's.
const char* hyper_head_name(const Module& owner) {
  return owner["hc_head.hc_fn"].is_stored() ? "hc_head.hc" : "hc_head";
}

}  // namespace

/// The progress of one batch or micro-batch through the blocks.
class Stack::Pass {
 public:
  /// The tensors have rows for the whole step.
  Pass(const Stack& stack, const Step& step, const ResidualStream::Options& whole)
      : stack_(stack), step_(step), start_(step.scratch->used()), residual_(step_, own_rows(whole)) {}

  /// Queues work until tokens are on the wire. Returns false once it has reached the end instead.
  bool advance() {
    if (residual_.continuation) std::exchange(residual_.continuation, nullptr)();
    for (; !residual_.continuation && next_ < std::ssize(stack_.blocks_); ++next_) {
      const auto& [norm, hyper, block] = stack_.blocks_[next_];
      const bool is_attention = next_ % 2 == 0;
      const TraceRange range(is_attention ? "attention" : "feed-forward");
      step_.layer = stack_.first_layer_ + next_ / 2;
      residual_.start_block(norm, &hyper);
      block->forward(step_, residual_);
      if (step_.on_cached && is_attention) step_.on_cached(step_.layer);
    }
    if (residual_.continuation) return true;
    residual_.start_block(stack_.last_norm_, &stack_.last_hyper_);
    residual_.normalize();
    step_.scratch->rewind(start_);
    return false;
  }

 private:
  [[nodiscard]] ResidualStream::Options own_rows(ResidualStream::Options options) const {
    for (Tensor* rows : {&options.rows, &options.addend, &options.normed}) {
      if (*rows) *rows = rows->slice(0, step_.batch.skipped_tokens, step_.tokens());
    }
    return options;
  }

  const Stack& stack_;
  Step step_;
  int64_t start_;
  ResidualStream residual_;
  int64_t next_ = 0;
};

// The head is linear, so scaling its input scales the logits, at no cost.
Stack::Stack(const Module& owner, const Module& last_norm, const DecoderConfig& config, int64_t first_layer)
    : hidden_(config.hidden),
      first_layer_(first_layer),
      norm_epsilon_(config.norm_epsilon),
      norm_offset_(config.norm_offset),
      residual_scale_(config.residual_scale),
      hyper_(config.hyper),
      names_(config.names),
      last_norm_(last_norm.norm(hidden_, norm_offset_, config.logit_scale)),
      last_hyper_(read_hyper(owner, hyper_head_name(owner), /*is_head=*/true)) {}

HyperWeights Stack::read_hyper(const Module& owner, const std::string& name, bool is_head) const {
  const int64_t streams = hyper_.streams;
  if (streams == 1) return {};
  const int64_t logits = is_head ? streams : streams * (streams + 2);
  return {.projection = owner[name + "_fn"].parameter({logits, streams * hidden_}),
          .bias = owner[name + "_base"].bias(Share::all(logits)),
          .scales = owner[name + "_scale"].bias(Share::all(is_head ? 1 : 3)),
          .iterations = static_cast<int>(hyper_.iterations),
          .epsilon = hyper_.epsilon};
}

void Stack::append(const Module& layer, LayerBlocks blocks) {
  blocks_.push_back({layer[names_.attention_norm].norm(hidden_, norm_offset_),
                     read_hyper(layer, "hc_attn", /*is_head=*/false), std::move(blocks.attention)});
  blocks_.push_back({layer[names_.feed_forward_norm].norm(hidden_, norm_offset_),
                     read_hyper(layer, "hc_ffn", /*is_head=*/false), std::move(blocks.feed_forward)});
}

void Stack::list_expert_weights(std::vector<Matrix>& weights) const {
  for (const auto& [norm, hyper, block] : blocks_) {
    if (const Matrix weight = block->expert_weight()) weights.push_back(weight);
  }
}

void Stack::place_cache(Arena& arena, const CacheSize& size) {
  for (const auto& [norm, hyper, block] : blocks_) block->place_cache(arena, size);
}

void Stack::list_cache_parts(std::vector<CachePart>& parts) const {
  for (int64_t index = 0; index < std::ssize(blocks_); ++index) {
    for (CachePart& part : blocks_[index].block->cache_parts()) {
      part.layer = first_layer_ + index / 2;
      parts.push_back(part);
    }
  }
}

Stack::Result Stack::run(const Step& step, const Tensor& residual, const Tensor& addend) const {
  const bool has_streams = hyper_.streams > 1;
  ResidualStream::Options options{.rows = residual,
                                  .addend = addend,
                                  .normed = step.buffer(step.tokens(), hidden_),
                                  .epsilon = norm_epsilon_,
                                  .scale = residual_scale_,
                                  .is_empty = !residual};
  if (!residual) {
    options.rows = has_streams ? step.buffer(step.tokens(), hyper_.streams * hidden_)
                               : std::exchange(options.addend, {});
  }
  const Result out{options.normed, has_streams ? options.rows : options.normed};
  if (step.dp_metadata.micro_batch_tokens == 0) {
    Pass whole(*this, step, options);
    while (whole.advance()) {
    }
    return out;
  }
  // Each computes while the other's tokens travel. They stop at the same places, so they end together.
  Pass first(*this, micro_batch(step, 0), options);
  Pass second(*this, micro_batch(step, 1), options);
  do {
    first.advance();
  } while (second.advance());
  return out;
}

}  // namespace shunter
