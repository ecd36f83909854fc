#include "model/layers/indexer.h"

namespace shunter {
namespace {

/// No key of config.json sets it.
constexpr float kLayerNormEpsilon = 1e-6F;

}  // namespace

// Drafts can take a span a few tokens past the last position.
IndexerKeys::IndexerKeys(const DecoderConfig& config, int64_t ratio)
    : config_(config.indexer), ratio_(ratio), most_positions_(config.rope.max_positions + kPageTokens) {}

// The publishers train and serve with FP8 keys. Float32 is for comparing with a reference, so it rounds
// nothing.
void IndexerKeys::place_cache(Arena& arena, const CacheSize& size) {
  const DType dtype = size.activations == DType::kF32 ? DType::kF32 : DType::kFP8;
  cache_ = {.keys = arena.take(dtype, {size.pages, 1, kPageTokens / ratio_, config_.head_dim}),
            .scales = arena.take(DType::kF32, {size.pages, 1, kPageTokens / ratio_, 1})};
}

std::vector<CachePart> IndexerKeys::cache_parts() const {
  return {{CachePart::Kind::kPages, cache_.keys, Share::all(1)},
          {CachePart::Kind::kPages, cache_.scales, Share::all(1)}};
}

ContextRead IndexerKeys::context_read() const {
  return {.entry_bytes = config_.head_dim * size_of(cache_.keys.dtype()) + size_of(cache_.scales.dtype()),
          .macs_per_pair = config_.heads * config_.head_dim,
          .tokens_per_entry = ratio_,
          .skipped_up_to = config_.top_k,
          .multiplies_in_fp8 = cache_.keys.dtype() == DType::kFP8};
}

void IndexerKeys::select(const Step& step, SelectKeys op) const {
  op.cache = cache_;
  op.most_positions = most_positions_;
  select_keys(step, op);
}

// Checkpoints often leave the indexer in another format than MLA, so their projections are not fused.
Indexer::Indexer(const Module& indexer, const DecoderConfig& config)
    : IndexerKeys(config),
      interleaved_(config.indexer.interleaved),
      wq_b_(indexer["wq_b"].matrix(config.indexer.heads * config.indexer.head_dim, config.mla.query_rank)),
      wk_(indexer["wk"].matrix(config.indexer.head_dim, config.hidden)),
      weights_proj_(indexer["weights_proj"].matrix(config.indexer.heads, config.hidden, Role::kClassifier)),
      k_norm_(indexer["k_norm"].norm(config.indexer.head_dim)),
      k_norm_bias_(indexer["k_norm.bias"].bias(Share::all(config.indexer.head_dim))) {}

void Indexer::choose(const Step& step, const LinearInput& hidden, const LinearInput& low_rank_queries,
                     const Tensor& attention_queries) const {
  const int64_t mark = step.scratch->used();
  const Tensor weights = step.scratch->take(DType::kF32, {step.tokens(), weights_proj_.values.size(0)});
  const Tensor keys =
      linear(step, {.input = hidden, .weight = wk_, .side = weights_proj_, .side_out = weights});
  select(step, {.queries = linear(step, {.input = low_rank_queries, .weight = wq_b_}),
                .weights = weights,
                .keys = keys,
                .key_norm = k_norm_,
                .key_bias = k_norm_bias_,
                .epsilon = kLayerNormEpsilon,
                .rotary = step.rotary,
                .interleaved = interleaved_,
                .poisoned = attention_queries});
  step.scratch->rewind(mark);
}

}  // namespace shunter
