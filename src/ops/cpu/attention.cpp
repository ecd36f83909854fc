#include <vector>

#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/simd/multiply.h"

// Each query's scores are all computed before its softmax, and its values are summed in order of position.
// Its result therefore does not depend on which other queries share its task.
namespace shunter::cpu {
namespace {

/// The (token, head) pairs that share one reading of a KV head.
constexpr int64_t kTaskQueries = 48;

/// Cuts spans into shorter ones, each as if it were a chunk of its own. The costliest come first.
std::vector<Span> chunks_of(const Batch& batch, int32_t most_tokens) {
  std::vector<Span> chunks;
  for (Span span : records<const Span>(batch.spans)) {
    span.first_token -= batch.skipped_tokens;
    while (span.token_count > 0) {
      Span last = span;
      last.token_count = std::min(most_tokens, span.token_count);
      last.first_token += span.token_count - last.token_count;
      chunks.push_back(last);
      span.token_count -= last.token_count;
      span.length = std::max(span.length - last.token_count, 0);  // Padding stays at 0.
    }
  }
  std::ranges::sort(chunks, std::greater{}, &Span::length);
  return chunks;
}

/// MLA's rope channels, which count in the scores beside those of `Gqa`. They have one KV head.
struct RopeChannels {
  Tensor queries;
  Tensor keys;
};

void attend_chunk(const Gqa& op, const RopeChannels& rope, const Span& span, int64_t kv_head, int64_t group,
                  Scratch& scratch) {
  const int64_t head_dim = op.cache.keys.size(3);
  const int64_t rope_dim = rope.keys ? rope.keys.size(3) : 0;
  const int64_t count = span.token_count * group;
  const int64_t stride = round_up(span.length, kPageTokens) + Scratch::kLineFloats;
  const auto [queries, rope_queries, rope_scores, sums, totals, scores] = scratch.floats(
      count * head_dim, count * rope_dim, count * kPageTokens, count * head_dim, count, count * stride);
  const auto run_of = [&](int64_t query, int64_t width) {
    return Run{span.first_token + query / group, (kv_head * group + query % group) * width, width};
  };
  const auto page_at = [&](const Tensor& cache, int64_t position) {
    const int32_t* page = op.batch.pages.data<int32_t>() + span.first_page + position / kPageTokens;
    const int32_t next_page = page[position + kPageTokens < span.length ? 1 : 0];
    return Panel{.data = address(cache, *page, kv_head * cache.stride(1)),
                 .dtype = cache.dtype(),
                 .rows = std::min<int64_t>(kPageTokens, span.length - position),
                 .width = cache.size(3),
                 .lookahead = address(cache, next_page) - address(cache, *page)};
  };
  const auto load_queries = [&](const Tensor& from, const Tensor& keys, const FloatRows& to) {
    for (int64_t query = 0; query < count; ++query) {
      load(from, run_of(query, to.stride), to[query]);
      for (int64_t i = 0; i < to.stride; ++i) to[query][i] *= op.scale;
      reorder_for(keys.dtype(), to[query], to.stride);
    }
  };

  load_queries(op.queries, op.cache.keys, {queries, head_dim});
  if (rope.keys) load_queries(rope.queries, rope.keys, {rope_queries, rope_dim});
  for (int64_t position = 0; position < span.length; position += kPageTokens) {
    multiply({queries, head_dim}, count, page_at(op.cache.keys, position), {scores + position, stride});
    if (!rope.keys) continue;
    const Panel page = page_at(rope.keys, position);
    multiply({rope_queries, rope_dim}, count, page, {rope_scores, kPageTokens});
    for (int64_t query = 0; query < count; ++query) {
      for (int64_t i = 0; i < page.rows; ++i)
        scores[query * stride + position + i] += rope_scores[query * kPageTokens + i];
    }
  }

  for (int64_t query = 0; query < count; ++query) {
    float* row = scores + query * stride;
    const int64_t visible = std::max<int64_t>(span.length - span.token_count + query / group + 1, 0);
    totals[query] = exponentiate(row, visible, {.peak = largest(row, visible)}, row);
    std::fill(row + visible, row + span.length, 0.0F);
  }

  std::fill_n(sums, count * head_dim, 0.0F);
  for (int64_t position = 0; position < span.length; position += kPageTokens) {
    add_weighted({scores + position, stride}, count, page_at(op.cache.values, position), {sums, head_dim});
  }
  for (int64_t query = 0; query < count; ++query) {
    float* row = sums + query * head_dim;
    const float factor = span.length > 0 ? 1 / totals[query] : 0;
    for (int64_t i = 0; i < head_dim; ++i) row[i] *= factor;
    store(row, op.out, run_of(query, head_dim));
  }
}

void attend_chunks(Workers& workers, const Gqa& op, const RopeChannels& rope) {
  const int64_t kv_heads = op.cache.keys.size(1);
  const int64_t group = op.queries.size(1) / op.cache.keys.size(3) / kv_heads;
  const std::vector<Span> chunks = chunks_of(op.batch, static_cast<int32_t>(ceil_div(kTaskQueries, group)));
  const int64_t count = std::ssize(chunks);
  workers.for_each(kv_heads * count, [&](int64_t task, Scratch& scratch) {
    attend_chunk(op, rope, chunks[task % count], task / count, group, scratch);
  });
}

}  // namespace

void gqa(Workers& workers, const Gqa& op) {
  attend_chunks(workers, op, {});
  if (op.quantized) quantize(workers, {op.out, op.quantized});
}

void mla(Workers& workers, const Mla& op) {
  attend_chunks(workers, {op.batch, op.queries, {op.cache.latents, op.cache.latents}, op.scale, op.out},
                {op.rope_queries, op.cache.rope_keys});
}

}  // namespace shunter::cpu
