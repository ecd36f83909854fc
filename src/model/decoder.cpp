#include "model/decoder.h"

#include <utility>

namespace shunter {

Decoder::Decoder(const Module& root, DecoderConfig config, const LayerBuilder& build_layer)
    : config_(std::move(config)),
      shard_(root.shard()),
      frequencies_(root.constant(config_.rope.frequencies)) {
  const Module model = root["model"];
  embed_tokens_ = model["embed_tokens"].matrix(config_.vocabulary, config_.hidden, Role::kEmbedding);
  for (int64_t index = 0; index < config_.layers; ++index) {
    const Module layer = model["layers"][index];
    auto [attention, feed_forward] = build_layer(layer, index);
    blocks_.push_back({layer["input_layernorm"].norm(config_.hidden), std::move(attention)});
    blocks_.push_back({layer["post_attention_layernorm"].norm(config_.hidden), std::move(feed_forward)});
  }
  // The head is linear, so scaling its input scales the logits, at no cost.
  norm_ = model["norm"].norm(config_.hidden, config_.logit_scale);
  // Some tied checkpoints store the head all the same. As in transformers, it then has the last word.
  const bool tied = config_.tied_embeddings && !root["lm_head.weight"].is_stored();
  lm_head_ =
      tied ? embed_tokens_ : root["lm_head"].matrix(config_.vocabulary, config_.hidden, Role::kClassifier);
}

std::vector<Matrix> Decoder::expert_weights() const {
  std::vector<Matrix> weights;
  for (const auto& [norm, block] : blocks_) {
    if (const Matrix weight = block->expert_weight()) weights.push_back(weight);
  }
  return weights;
}

void Decoder::place_cache(Arena& arena, const CacheSize& size) {
  for (const auto& [norm, block] : blocks_) block->place_cache(arena, size);
}

Tensor Decoder::forward(Step step, const Tensor& history) const {
  step.shard = shard_;
  const Tensor token_ids = step.scratch.take(DType::kI32, {step.tokens()});
  const Tensor last_tokens = step.scratch.take(DType::kI32, {step.batch.spans.size(0)});
  step.positions = step.scratch.take(DType::kI32, {step.tokens()});
  step.cache_rows = step.scratch.take(DType::kI32, {step.tokens()});
  step.ops.locate_tokens({.batch = step.batch,
                          .history = history,
                          .token_ids = token_ids,
                          .positions = step.positions,
                          .cache_rows = step.cache_rows,
                          .last_tokens = last_tokens});

  const Tensor residual = step.buffer(step.tokens(), config_.hidden);
  step.ops.gather_rows({.table = embed_tokens_.values,
                        .indices = token_ids,
                        .scale = config_.embedding_scale,
                        .out = residual});

  step.rotary = step.scratch.take(DType::kF32, {step.tokens(), 2 * frequencies_.size(0)});
  step.ops.rotary_table({.positions = step.positions,
                         .frequencies = frequencies_,
                         .scale = config_.rope.scale,
                         .out = step.rotary});

  return score(step, run_layers(step, residual), last_tokens);
}

Tensor Decoder::run_layers(Step step, const Tensor& residual) const {
  const Tensor normed = step.buffer(step.tokens(), config_.hidden);
  const Matrix quantized = step.fp8_buffer(step.tokens(), config_.hidden);
  const int64_t mark = step.scratch.used();
  Contribution last;
  const auto add_and_norm = [&](const Tensor& weight, bool also_fp8) {
    const Hidden hidden{normed, also_fp8 ? quantized : Matrix{}};
    const AddRmsNorm op{.residual = residual,
                        .update = last.update,
                        .weight = weight,
                        .epsilon = config_.norm_epsilon,
                        .out = hidden.values,
                        .quantized = hidden.quantized};
    last.partial ? step.peers->sum_add_norm(op) : step.ops.add_rms_norm(op);
    step.scratch.rewind(mark);  // The update was the last of its block's buffers to be read.
    return hidden;
  };

  for (int64_t index = 0; index < std::ssize(blocks_); ++index) {
    const auto& [norm, block] = blocks_[index];
    step.layer = index / 2;
    last = block->forward(step, add_and_norm(norm, block->prefers_fp8_input(step)));
    last.update.scale *= config_.residual_scale;
  }
  return add_and_norm(norm_, false).values;
}

Tensor Decoder::score(const Step& step, const Tensor& hidden, const Tensor& last_tokens) const {
  const int64_t spans = last_tokens.size(0);
  const Tensor gathered = step.buffer(spans, config_.hidden);
  const bool all_are_last = spans == step.tokens();
  if (!all_are_last) step.ops.gather_rows({.table = hidden, .indices = last_tokens, .out = gathered});

  const Tensor logits = step.scratch.take(DType::kF32, {spans, config_.vocabulary});
  step.ops.project({.input = {all_are_last ? hidden : gathered}, .weight = lm_head_, .out = {logits}});
  return logits;
}

}  // namespace shunter
