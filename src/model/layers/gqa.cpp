#include "model/layers/gqa.h"

namespace shunter {

GqaAttention::GqaAttention(const Module& self_attn, const DecoderConfig& config)
    : config_(config.attention),
      kv_heads_(self_attn.shard().heads(config_.kv_heads)),
      norm_epsilon_(config.norm_epsilon) {
  const Share heads = self_attn.shard().heads(config_.heads);
  config_.heads = heads.count;
  config_.kv_heads = kv_heads_.count;
  const Share queries = heads * config_.head_dim;
  const Share keys = kv_heads_ * config_.head_dim;
  std::vector<Rows> parts{{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}};
  if (const int64_t size = config_.head_dim; config_.gated) {
    parts[0] = {"q_proj", heads, {0, size, 2 * size}};
    parts.emplace_back("q_proj", heads, Share{size, size, 2 * size});
  }
  qkv_proj_ = self_attn.fuse(parts, config.hidden);
  o_proj_ = self_attn["o_proj"].part_of_matrix(Share::all(config.hidden), queries);
  if (config_.head_norms) {
    q_norm_ = self_attn["q_norm"].norm(config_.head_dim, config.norm_offset);
    k_norm_ = self_attn["k_norm"].norm(config_.head_dim, config.norm_offset);
  }
  cache_scales_ = gqa_cache_scales(self_attn, config);
}

void GqaAttention::place_cache(Arena& arena, const CacheSize& size) {
  const Shape shape{size.pages, config_.kv_heads, kPageTokens, config_.head_dim};
  cache_ = {.keys = arena.take(size.keys_and_values, shape),
            .values = arena.take(size.keys_and_values, shape)};
}

std::vector<CachePart> GqaAttention::cache_parts() const {
  return {{CachePart::Kind::kPages, cache_.keys, kv_heads_},
          {CachePart::Kind::kPages, cache_.values, kv_heads_}};
}

std::vector<ContextRead> GqaAttention::context_reads() const {
  return {{.entry_bytes = 2 * config_.kv_heads * config_.head_dim * size_of(cache_.keys.dtype()),
           .macs_per_pair = 2 * config_.heads * config_.head_dim}};
}

void GqaAttention::forward(const Step& step, ResidualStream& residual) const {
  const Tensor qkv = linear(step, {.input = residual.normed(), .weight = qkv_proj_.weight});

  const Tensor queries = qkv_proj_.part(qkv, 0);
  step.ops.rope_and_cache({.queries = queries,
                           .keys = qkv_proj_.part(qkv, 1),
                           .values = qkv_proj_.part(qkv, 2),
                           .query_norm = q_norm_,
                           .key_norm = k_norm_,
                           .epsilon = norm_epsilon_,
                           .rotary = step.rotary,
                           .cache_rows = step.cache_rows,
                           .cache = cache_,
                           .key_factor = 1 / cache_scales_.keys,
                           .value_factor = 1 / cache_scales_.values});
  // Attention and the output projection are linear in the values, so their scale can wait until the end.
  residual.scale_result(cache_scales_.values);

  // The last op quantises: the gate if there is one, and otherwise attention.
  const LinearInput out = input_buffer(step, o_proj_);
  const Tensor attended = out.values ? out.values : step.buffer(step.tokens(), queries.size(1));
  step.ops.gqa({.batch = step.batch,
                .queries = queries,
                .cache = cache_,
                .scale = config_.scale * cache_scales_.keys,
                .out = attended,
                .quantized = config_.gated ? Matrix{} : out.quantized});
  if (config_.gated)
    step.ops.gate_rows({.rows = attended, .gates = qkv_proj_.part(qkv, 3), .quantized = out.quantized});

  linear(step,
         {.input = out.quantized ? out : LinearInput{attended}, .weight = o_proj_, .residual = &residual});
}

}  // namespace shunter
