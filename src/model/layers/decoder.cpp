#include "model/layers/decoder.h"

#include <utility>

#include "ops/indexer.h"

namespace shunter {

DraftModules DraftModules::of_mtp(const Module& root) {
  const Module mtp = root["mtp"];
  return {mtp["pre_fc_norm_embedding"], mtp["pre_fc_norm_hidden"], mtp["fc"], mtp["layers.0"], mtp["norm"]};
}

Decoder::Decoder(const Tree& tree, DecoderConfig config, const LayerBuilder& build_layer)
    : config_(std::move(config)),
      layout_(tree.root.shard().layout),
      frequencies_(tree.root.constant(config_.rope.frequencies)),
      embed_tokens_(
          tree.model[config_.names.embeddings].matrix(config_.vocabulary, config_.hidden, Role::kEmbedding)),
      stack_(tree.model, tree.model["norm"], config_, 0) {
  require<InvalidInput>(
      !tree.lacks_draft(),
      "speculation needs a drafting (MTP) layer, but this checkpoint has none: name a draft "
      "checkpoint as the speculative config's \"model\", or do without");
  for (int64_t index = 0; index < config_.layers; ++index) {
    const Module layer = tree.model[tree.layers][index];
    stack_.append(layer, build_layer(layer, index));
  }
  // Some tied checkpoints store the head all the same. As in transformers, it then has the last word.
  const Module head = tree.root[config_.names.head];
  const bool tied = config_.tied_embeddings && !head["weight"].is_stored();
  lm_head_ = tied ? embed_tokens_ : head.matrix(config_.vocabulary, config_.hidden, Role::kClassifier);
  if (tree.draft) drafter_ = read_drafter(*tree.draft, build_layer);
}

Decoder::Drafter Decoder::read_drafter(const DraftModules& modules, const LayerBuilder& build_layer) const {
  const int64_t hidden = config_.hidden;
  const auto half = [&](int64_t index) {
    if (modules.hidden_projection)
      return (index == 0 ? modules.projection : *modules.hidden_projection).matrix(hidden, hidden);
    return modules.projection.part_of_matrix(Share::all(hidden), Share{index, 1, 2} * hidden,
                                             Role::kClassifier);
  };
  Drafter drafter{.embedding_norm = modules.embedding_norm.norm(hidden, config_.norm_offset),
                  .hidden_norm = modules.hidden_norm.norm(hidden, config_.norm_offset),
                  .from_embedding = half(0),
                  .from_hidden = half(1),
                  .stack = {modules.layer, modules.last_norm, config_, config_.layers}};
  drafter.stack.append(modules.layer, build_layer(modules.layer, config_.layers));
  return drafter;
}

std::vector<Matrix> Decoder::expert_weights() const {
  std::vector<Matrix> weights;
  stack_.list_expert_weights(weights);
  if (drafter_) drafter_->stack.list_expert_weights(weights);
  return weights;
}

void Decoder::place_cache(Arena& arena, const CacheSize& size) {
  stack_.place_cache(arena, size);
  if (drafter_) drafter_->stack.place_cache(arena, size);
}

std::vector<CachePart> Decoder::cache_parts() const {
  std::vector<CachePart> parts;
  stack_.list_cache_parts(parts);
  if (drafter_) drafter_->stack.list_cache_parts(parts);
  return parts;
}

std::vector<ContextRead> Decoder::context_reads(int64_t layer) const {
  return (drafter_ && layer >= config_.layers ? drafter_->stack : stack_).attention(layer).context_reads();
}

Decoder::Pass Decoder::forward(Step step, const Tensor& history) const {
  const Pass embedded = embed(step, history, 0);
  const auto [hidden, state] = stack_.run(step, {}, embedded.hidden);
  return {hidden, state, embedded.last_tokens};
}

Stack::Result Decoder::draft(Step step, const Tensor& history, const Tensor& state) const {
  const Drafter& drafter = drafter_.value();  // NOLINT(bugprone-unchecked-optional-access): it throws.
  const Tensor embeddings = embed(step, history, 1).hidden;
  // Each stream is normalised and projected by itself.
  const Tensor streams = state.reshape({step.tokens() * config_.hyper.streams, config_.hidden});
  const Tensor spare = step.buffer(streams.size(0), config_.hidden);
  const auto project = [&](const Tensor& rows, const Tensor& norm, const Matrix& weight) {
    const Tensor normed = spare.first(rows.size(0));
    step.ops.add_rms_norm({.residual = rows, .weight = norm, .epsilon = config_.norm_epsilon, .out = normed});
    return linear(step, {.input = {normed}, .weight = weight});
  };
  // The projection goes in two halves, which the layer's first norm adds up.
  const Tensor addend = project(embeddings, drafter.embedding_norm, drafter.from_embedding);
  const Tensor residual = project(streams, drafter.hidden_norm, drafter.from_hidden);
  return drafter.stack.run(step, residual.reshape(state.shape()), addend);
}

Tensor Decoder::logits(const Step& step, const Tensor& hidden) const {
  const Tensor logits = step.scratch->take(DType::kF32, {hidden.size(0), config_.vocabulary});
  return linear(step, {.input = {hidden}, .weight = lm_head_, .out = logits});
}

Decoder::Pass Decoder::embed(Step& step, const Tensor& history, int ahead) const {
  step.tp_size = layout_.tensor;
  step.dp_size = layout_.data;
  if (config_.indexer.top_k > 0 && !step.chosen_rows) take_lists(step, config_.indexer.top_k);
  step.token_ids = step.scratch->take(DType::kI32, {step.tokens()});
  const Tensor last_tokens = step.scratch->take(DType::kI32, {step.batch.scored_count()});
  step.positions = step.scratch->take(DType::kI32, {step.tokens()});
  step.routed_positions =
      step.batch.decode_width > 1 ? step.scratch->take(DType::kI32, {step.tokens()}) : Tensor();
  step.cache_rows = step.scratch->take(DType::kI32, {step.tokens()});
  step.ops.locate_tokens({.batch = step.batch,
                          .history = history,
                          .token_ids = step.token_ids,
                          .positions = step.positions,
                          .cache_rows = step.cache_rows,
                          .last_tokens = last_tokens,
                          .ahead = ahead,
                          .routed_positions = step.routed_positions});

  const Tensor embeddings = step.buffer(step.tokens(), config_.hidden);
  step.ops.gather_rows({.table = embed_tokens_.values,
                        .indices = step.token_ids,
                        .scale = config_.embedding_scale,
                        .out = embeddings});

  step.rotary = step.scratch->take(DType::kF32, {step.tokens(), 2 * frequencies_.size(0)});
  step.ops.rotary_table({.positions = step.positions,
                         .frequencies = frequencies_,
                         .scale = config_.rope.scale,
                         .out = step.rotary});
  return {.hidden = embeddings, .last_tokens = last_tokens};
}

}  // namespace shunter
