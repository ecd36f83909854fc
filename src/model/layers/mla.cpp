#include "model/layers/mla.h"

#include <algorithm>
#include <iterator>

#include "model/layers/cache_scales.h"
#include "ops/mla_attention.h"

namespace shunter {
namespace {

/// transformers gives these two norms their default, whatever config.json says.
constexpr float kNormEpsilon = 1e-6F;

}  // namespace

MlaAttention::MlaAttention(const Module& self_attn, const DecoderConfig& config, bool has_indexer)
    : config_(config.mla), scale_(config.attention.scale), top_k_(config.indexer.top_k) {
  const Share heads = self_attn.shard().heads(config.attention.heads);
  heads_ = heads.count;
  const Share queries = heads * (config_.nope + config_.rope);
  const bool compressed = config_.query_rank > 0;
  down_proj_ = self_attn.fuse(
      {{compressed ? "q_a_proj" : "q_proj", compressed ? Share::all(config_.query_rank) : queries},
       {"kv_a_proj_with_mqa", Share::all(config_.rank + config_.rope)}},
      config.hidden);
  if (compressed) {
    q_a_layernorm_ = self_attn["q_a_layernorm"].norm(config_.query_rank);
    q_b_proj_ = self_attn["q_b_proj"].part_of_matrix(queries, Share::all(config_.query_rank));
  }
  kv_a_layernorm_ = self_attn["kv_a_layernorm"].norm(config_.rank);
  cache_scale_ = latent_cache_scale(self_attn, norm_bound(self_attn["kv_a_layernorm"], config_.rank));
  const Module kv_b_proj = self_attn["kv_b_proj"];
  const int64_t head_rows = config_.nope + config_.value;
  const Share key_rows{0, config_.nope, head_rows};
  key_absorption_ = kv_b_proj.split_heads(heads, key_rows, config_.rank, /*transposed=*/true);
  // The expanded kernels take the heads' keys with no padding after them.
  if (config_.nope % (kScaleBlock / 2) == 0 && heads_ * config_.nope % kScaleBlock == 0 &&
      config_.value % kScaleBlock == 0)
    key_expansion_ = self_attn.again().fuse({{"kv_b_proj", heads, key_rows}}, config_.rank).weight;
  value_proj_ = kv_b_proj.split_heads(heads, {config_.nope, config_.value, head_rows}, config_.rank, false);
  o_proj_ = self_attn["o_proj"].part_of_matrix(Share::all(config.hidden), heads * config_.value);
  if (has_indexer) indexer_.emplace(self_attn["indexer"], config);
  // A checkpoint may hold an indexer for a layer that its config lets share a choice.
  if (!has_indexer && top_k_ > 0) self_attn["indexer"].pass_over();
}

void MlaAttention::place_cache(Arena& arena, const CacheSize& size) {
  cache_ = {.latents = arena.take(size.keys_and_values, {size.pages, 1, kPageTokens, config_.rank}),
            .rope_keys = arena.take(size.activations, {size.pages, 1, kPageTokens, config_.rope})};
  if (indexer_) indexer_->place_cache(arena, size);
}

std::vector<CachePart> MlaAttention::cache_parts() const {
  std::vector<CachePart> parts{{CachePart::Kind::kPages, cache_.latents, Share::all(1)},
                               {CachePart::Kind::kPages, cache_.rope_keys, Share::all(1)}};
  if (indexer_) std::ranges::copy(indexer_->cache_parts(), std::back_inserter(parts));
  return parts;
}

std::vector<ContextRead> MlaAttention::context_reads() const {
  std::vector<ContextRead> reads{
      {.entry_bytes =
           config_.rank * size_of(cache_.latents.dtype()) + config_.rope * size_of(cache_.rope_keys.dtype()),
       .macs_per_pair = heads_ * (2 * config_.rank + config_.rope),
       .expanded_macs_per_pair = heads_ * (config_.nope + config_.rope + config_.value),
       .most_entries = top_k_}};
  if (indexer_) reads.push_back(indexer_->context_read());
  return reads;
}

Tensor MlaAttention::compress(const Step& step, const LinearInput& hidden) const {
  const Tensor down = linear(step, {.input = hidden, .weight = down_proj_.weight});
  const Tensor normed = step.buffer(step.tokens(), config_.query_rank);
  step.ops.mla_rope_and_cache({.keys = down_proj_.part(down, 1),
                               .key_norm = kv_a_layernorm_,
                               .queries = q_b_proj_ ? down_proj_.part(down, 0) : Tensor(),
                               .query_norm = q_a_layernorm_,
                               .epsilon = kNormEpsilon,
                               .rotary = step.rotary,
                               .cache_rows = step.cache_rows,
                               .cache = cache_,
                               .normed_queries = normed,
                               .cache_factor = 1 / cache_scale_});
  if (!q_b_proj_) return down_proj_.part(down, 0);
  const Tensor queries = linear(step, {.input = {normed}, .weight = q_b_proj_});
  if (indexer_ && !step.reuses_choice) indexer_->choose(step, hidden, {normed}, queries);
  return queries;
}

void MlaAttention::forward(const Step& step, ResidualStream& residual) const {
  const MlaAttend op{.queries = compress(step, residual.normed()),
                     .cache = cache_,
                     .key_absorption = key_absorption_,
                     .key_expansion = key_expansion_,
                     .value_proj = value_proj_,
                     .scale = scale_ * cache_scale_,
                     .out = input_buffer(step, o_proj_),
                     .chosen = {step.chosen_rows, step.chosen_counts}};
  mla_attend(step, op, plan_mla(step, op));
  residual.scale_result(cache_scale_);
  linear(step, {.input = op.out, .weight = o_proj_, .residual = &residual});
}

}  // namespace shunter
