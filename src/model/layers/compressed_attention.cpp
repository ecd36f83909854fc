#include "model/layers/compressed_attention.h"

#include "model/layers/cache_scales.h"

namespace shunter {
namespace {

constexpr int kIndexWeightsPart = 4;

/// The same elements, cut into `count` rows.
Tensor with_rows(const Tensor& rows, int64_t count) {
  return rows ? rows.reshape({count, rows.shape().elements() / count}) : rows;
}

/// Where an op that can quantise is to write `input`.
Matrix destination_of(const LinearInput& input) {
  return input.quantized ? input.quantized : Matrix{input.values};
}

}  // namespace

CompressedAttention::CompressedAttention(const Module& attn, const DecoderConfig& config, int ratio,
                                         const Rope& window_rope)
    : config_(config.compressed),
      ratio_(ratio),
      heads_(attn.shard().heads(config.attention.heads)),
      groups_(attn.shard().heads(config_.output_groups)),
      head_dim_(config.attention.head_dim),
      top_k_(config.indexer.top_k),
      scale_(config.attention.scale),
      epsilon_(config.norm_epsilon),
      rope_scale_((ratio > 0 ? config.rope : window_rope).scale),
      frequencies_(attn.constant((ratio > 0 ? config.rope : window_rope).frequencies)) {
  down_proj_ =
      attn.fuse({{"wq_a", Share::all(config_.query_rank)}, {"wkv", Share::all(head_dim_)}}, config.hidden);
  q_norm_ = attn["q_norm"].norm(config_.query_rank);
  // transformers saves this one under the name of the compressors' norms.
  const Module kv_norm = attn[attn["norm.weight"].is_stored() ? "norm" : "kv_norm"];
  const double bound = std::max(norm_bound(kv_norm, head_dim_),
                                ratio > 0 ? norm_bound(attn["compressor.norm"], head_dim_) : 0);
  cache_scale_ = latent_cache_scale(attn, bound * std::max(rope_scale_, 1.0F));
  kv_norm_ = kv_norm.norm(head_dim_, 0, 1 / cache_scale_);
  std::vector<Rows> queries{{"wq_b", heads_ * head_dim_}};
  if (ratio == kSparseRatio) {
    indexer_.emplace(config, ratio);
    queries.emplace_back("indexer.wq_b", Share::all(config.indexer.heads * config.indexer.head_dim));
  }
  query_proj_ = attn.fuse(queries, config_.query_rank);
  sinks_ = attn["attn_sink"].bias(heads_);
  if (ratio > 0) read_compressors(attn, config);
  read_output(attn, config);
}

void CompressedAttention::read_compressors(const Module& attn, const DecoderConfig& config) {
  const int64_t runs = pooled_tokens(ratio_) / ratio_;
  const Share own = Share::all(runs * head_dim_);
  const Share of_indexer = Share::all(runs * config.indexer.head_dim);
  std::vector<Rows> parts{{"compressor.wkv", own}, {"compressor.wgate", own}};
  if (indexer_) {
    parts.insert(parts.end(), {{"indexer.compressor.wkv", of_indexer},
                               {"indexer.compressor.wgate", of_indexer},
                               {"indexer.weights_proj", Share::all(config.indexer.heads)}});
  }
  compressor_proj_ = attn.fuse(parts, config.hidden, Role::kClassifier);
  const auto column_of = [&](int part) { return static_cast<int>(compressor_proj_.parts[part].first); };
  const auto read = [&](const Module& compressor, int part, int64_t width, float multiplier) {
    return Compressor{.value_column = column_of(part),
                      .gate_column = column_of(part + 1),
                      .bias = compressor["ape"].parameter({ratio_, runs * width}),
                      .norm = compressor["norm"].norm(width, 0, multiplier)};
  };
  compressor_ = read(attn["compressor"], 0, head_dim_, 1 / cache_scale_);
  if (indexer_) index_compressor_ = read(attn["indexer.compressor"], 2, config.indexer.head_dim, 1);
  compressor_columns_ = indexer_ ? column_of(kIndexWeightsPart) : compressor_proj_.weight.values.size(0);
}

// Both projections are linear, so TP ranks that share a group each project their own heads' part of it.
void CompressedAttention::read_output(const Module& attn, const DecoderConfig& config) {
  const int64_t group_heads = heads_.total / groups_.total;
  const Share ranks = groups_ * config_.output_rank;
  wo_a_ =
      groups_.count > 1
          ? attn["wo_a"].split_heads(groups_, Share::all(config_.output_rank), group_heads * head_dim_, false)
          : attn["wo_a"].part_of_matrix(
                ranks, Share{heads_.first % group_heads, heads_.count, group_heads} * head_dim_);
  wo_b_ = attn["wo_b"].part_of_matrix(Share::all(config.hidden), ranks);
}

void CompressedAttention::place_cache(Arena& arena, const CacheSize& size) {
  cache_.window = arena.take(size.keys_and_values,
                             {size.states, 1, CompressedCache::window_ring(config_.window), head_dim_});
  if (ratio_ == 0) return;
  cache_.projected =
      arena.take(DType::kF32, {size.states, 1, CompressedCache::projected_ring(ratio_), compressor_columns_});
  cache_.entries =
      arena.take(size.keys_and_values, {size.pages, 1, CompressedCache::entries_in_page(ratio_), head_dim_});
  if (indexer_) indexer_->place_cache(arena, size);
}

std::vector<CachePart> CompressedAttention::cache_parts() const {
  std::vector<CachePart> parts = indexer_ ? indexer_->cache_parts() : std::vector<CachePart>{};
  parts.push_back({CachePart::Kind::kState, cache_.window, Share::all(1)});
  if (ratio_ == 0) return parts;
  parts.push_back({CachePart::Kind::kState, cache_.projected, Share::all(1)});
  parts.push_back({CachePart::Kind::kPages, cache_.entries, Share::all(1)});
  return parts;
}

std::vector<ContextRead> CompressedAttention::context_reads() const {
  const auto read = [&](int64_t tokens_per_entry, int64_t most_entries) {
    return ContextRead{.entry_bytes = head_dim_ * size_of(cache_.window.dtype()),
                       .macs_per_pair = 2 * heads_.count * head_dim_,
                       .tokens_per_entry = tokens_per_entry,
                       .most_entries = most_entries};
  };
  std::vector reads{read(1, config_.window)};
  if (ratio_ > 0) reads.push_back(read(ratio_, indexer_ ? top_k_ : 0));
  if (indexer_) reads.push_back(indexer_->context_read());
  return reads;
}

Tensor CompressedAttention::rotary(const Step& step) const {
  if (ratio_ > 0) return step.rotary;
  const Tensor table = step.scratch->take(DType::kF32, step.rotary.shape());
  step.ops.rotary_table(
      {.positions = step.positions, .frequencies = frequencies_, .scale = rope_scale_, .out = table});
  return table;
}

CompressAndCache CompressedAttention::compress(const Step& step, const LinearInput& hidden) const {
  const int64_t tokens = step.tokens();
  const auto words = [&](const Shape& shape) { return step.scratch->take(DType::kI32, shape); };
  const Tensor down = linear(step, {.input = hidden, .weight = down_proj_.weight});
  CompressAndCache op{
      .batch = step.batch,
      .queries = down_proj_.part(down, 0),
      .query_norm = q_norm_,
      .keys = down_proj_.part(down, 1),
      .key_norm = kv_norm_,
      .epsilon = epsilon_,
      .rotary = rotary(step),
      .cache = cache_,
      .ratio = ratio_,
      .entries = compressor_,
      .indexer = index_compressor_,
      .frequencies = frequencies_,
      .rope_scale = rope_scale_,
      .normed_queries = destination_of(input_buffer(step, query_proj_.weight)),
      .staged = step.scratch->take(cache_.window.dtype(),
                                   {tokens + step.batch.span_count() * cache_.window.size(2), head_dim_}),
      .window_rows = words({tokens, config_.window}),
      .window_counts = words({tokens})};
  if (ratio_ > 0) {
    const Matrix& weight = compressor_proj_.weight;
    const Tensor out = step.scratch->take(DType::kF32, {tokens, weight.values.size(0)});
    op.projected = linear(step, {.input = hidden, .weight = weight, .out = out});
  }
  if (indexer_) op.index_keys = step.buffer(tokens, index_compressor_.norm.size(0));
  if (ratio_ == kDenseRatio) {
    op.entry_starts = words({tokens});
    op.entry_counts = words({tokens});
  }
  if (groups_.count > 1) {
    op.groups = step.scratch->take_records<ExpertGroup>(groups_.count);
    op.group_rows = words({groups_.count * tokens});
  }
  step.ops.compress_and_cache(op);
  return op;
}

RowTable CompressedAttention::choose_entries(const Step& step, const CompressAndCache& compressed,
                                             const Tensor& queries) const {
  if (ratio_ == 0) return {};
  if (!indexer_) {
    return {.values = cache_.entries,
            .chosen = {step.batch.pages, compressed.entry_counts, compressed.entry_starts,
                       kDenseRatio / kPageTokens}};
  }
  indexer_->select(step, {.queries = query_proj_.part(queries, 1),
                          .weights = compressor_proj_.part(compressed.projected, kIndexWeightsPart),
                          .keys = compressed.index_keys,
                          .query_rotary = compressed.rotary,
                          .poisoned = query_proj_.part(queries, 0)});
  return {.values = cache_.entries, .chosen = {step.chosen_rows, step.chosen_counts}};
}

LinearInput CompressedAttention::result_buffer(const Step& step) const {
  Step by_group = step;
  by_group.batch.token_count *= static_cast<int>(groups_.count);
  // Attention can quantise only heads that are whole scale blocks.
  if (head_dim_ % kScaleBlock != 0) return {step.buffer(by_group.tokens(), wo_a_.columns())};
  return input_buffer(by_group, wo_a_);
}

void CompressedAttention::forward(const Step& step, ResidualStream& residual) const {
  const CompressAndCache compressed = compress(step, residual.normed());
  const Matrix& normed = compressed.normed_queries;
  const Tensor queries =
      linear(step, {.input = normed.scales ? LinearInput{.quantized = normed} : LinearInput{normed.values},
                    .weight = query_proj_.weight,
                    .out = step.buffer(step.tokens(), query_proj_.weight.values.size(0))});
  const RowTable window{.values = compressed.window_table(),
                        .chosen = {compressed.window_rows, compressed.window_counts}};
  const RowTable entries = choose_entries(step, compressed, queries);

  const LinearInput attended = result_buffer(step);
  const Matrix result = destination_of(attended);
  step.ops.sparse_attention(
      {.queries = query_proj_.part(queries, 0),
       .tables = {window, entries},
       .scale = scale_ * cache_scale_,
       .sinks = sinks_,
       .normalizes_queries = true,
       .epsilon = epsilon_,
       .rotary = compressed.rotary,
       .out = {with_rows(result.values, step.tokens()), with_rows(result.scales, step.tokens())}});

  // Kernels since `compress` have waited for the grouping, so the GEMM can load its weights early.
  const Grouping by_group{.groups = compressed.groups,
                          .input_rows = compressed.group_rows,
                          .output_rows = compressed.group_rows,
                          .is_settled = true};
  const Tensor low_rank = step.buffer(step.tokens() * groups_.count, config_.output_rank);
  linear(step, {.input = attended, .weight = wo_a_, .grouping = by_group, .out = low_rank});
  residual.scale_result(cache_scale_);
  linear(step, {.input = {with_rows(low_rank, step.tokens())}, .weight = wo_b_, .residual = &residual});
}

}  // namespace shunter
