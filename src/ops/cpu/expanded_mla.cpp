#include <numeric>

#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/rope.h"

// The CPU never chooses MLA's expanded form, so these are plain loops. They let tests without a GPU cover the
// code that cuts contexts into chunks.
namespace shunter::cpu {
namespace {

/// Calls visit(span, first_key, end_key, first_row) for each span's part of the chunk, with its padding.
void for_each_part(const ContextChunk& chunk, const auto& visit) {
  int row = 0;
  int first_key = chunk.first_key;
  for (const Span& span : records<const Span>(chunk.batch.spans)) {
    const int end_key = std::min(round_up(span.length, kContextAlignment), first_key + chunk.rows - row);
    visit(span, first_key, end_key, row);
    row += end_key - first_key;
    first_key = 0;
  }
}

uint32_t& mask_word(const Tensor& masks, int64_t token, const MaskBit& place) {
  return masks[place.tile][token].data<uint32_t>()[place.word];
}

void write_masks(const GatherLatents& op, const Span& span, int first_key, int end_key) {
  const int32_t* pages = op.chunk.batch.pages.data<int32_t>() + span.first_page;
  for (int index = 0; index < span.token_count; ++index) {
    const int64_t token = span.first_token - op.chunk.batch.skipped_tokens + index;
    const std::span list(op.chosen_rows[token].data<int32_t>(), op.chosen_counts.data<int32_t>()[token]);
    for (int key = first_key; key < end_key; ++key) {
      const bool is_chosen =
          key < span.length &&
          std::ranges::count(list, pages[key / kPageTokens] * kPageTokens + key % kPageTokens) > 0;
      const MaskBit place = MaskBit::of(key - first_key);
      uint32_t& word = mask_word(op.masks, token, place);
      word = (word & ~(1U << place.bit)) | (is_chosen ? 1U << place.bit : 0);
    }
  }
}

/// Adds `key_count` of the chunk's rows to one head of one token.
void attend_to_rows(const ExpandedMla& op, int64_t token, int64_t head, int64_t first_row, int64_t key_count,
                    bool is_first, Scratch& scratch) {
  const int64_t heads = op.partial_softmax.size(1) / 2;
  const int64_t nope_dim = op.keys.size(1) / heads;
  const int64_t width = nope_dim + op.rope_keys.size(1);
  const int64_t value_dim = op.values.size(1) / heads;
  const auto [query, key, value] = scratch.floats(width, width, value_dim);
  load(op.queries, {token, head * width, width}, query);
  rotate<true>(query + nope_dim, op.rotary, token);

  float* sums = op.partial_sums[token].data<float>() + head * value_dim;
  float& peak = op.partial_softmax[token].data<float>()[2 * head];
  float& total = op.partial_softmax[token].data<float>()[2 * head + 1];
  if (is_first) {
    std::fill_n(sums, value_dim, 0.0F);
    peak = -INFINITY;
    total = 0;
  }
  for (int64_t row = first_row; row < first_row + key_count; ++row) {
    const MaskBit place = MaskBit::of(static_cast<int>(row - first_row));
    if (op.masks && (mask_word(op.masks, token, place) >> place.bit & 1U) == 0) continue;
    load(op.keys, {row, head * nope_dim, nope_dim}, key);
    load(op.rope_keys, {row, 0, width - nope_dim}, key + nope_dim);
    load(op.values, {row, head * value_dim, value_dim}, value);
    const float score = op.scale * std::inner_product(query, query + width, key, 0.0F);
    const float correction = std::exp(peak - std::max(peak, score));
    peak = std::max(peak, score);
    const float weight = std::exp(score - peak);
    for (int64_t i = 0; i < value_dim; ++i) sums[i] = sums[i] * correction + weight * value[i];
    total = total * correction + weight;
  }
  for (int64_t i = 0; i < value_dim; ++i) value[i] = sums[i] / total;
  store(value, Matrix{op.out, op.out_scales}, {token, head * value_dim, value_dim});
}

}  // namespace

void gather_latents(Workers& workers, const GatherLatents& op) {
  for_each_part(op.chunk, [&](const Span& span, int first_key, int end_key, int first_row) {
    if (op.masks) write_masks(op, span, first_key, end_key);
    workers.for_rows(end_key - first_key, op.latents.size(1), [&](int64_t index, Scratch& scratch) {
      const int64_t key = first_key + index;
      for (const auto& [cache, out] :
           {std::pair{op.cache.latents, op.latents}, {op.cache.rope_keys, op.rope_keys}}) {
        const int64_t width = out.size(1);
        const auto [values] = scratch.floats(width);
        std::fill_n(values, width, 0.0F);
        if (key < span.length) {
          const int32_t page = op.chunk.batch.pages.data<int32_t>()[span.first_page + key / kPageTokens];
          load(cache, {page, key % kPageTokens * width, width}, values);
        }
        store(values, out, {first_row + index, 0, width});
      }
    });
  });
}

void expanded_mla(Workers& workers, const ExpandedMla& op) {
  const int64_t heads = op.partial_softmax.size(1) / 2;
  for_each_part(op.chunk, [&](const Span& span, int first_key, int end_key, int first_row) {
    workers.for_each(span.token_count * heads, [&](int64_t task, Scratch& scratch) {
      const int64_t index = task / heads;
      const int64_t visible = std::min<int64_t>(span.length - span.token_count + index + 1, end_key);
      attend_to_rows(op, span.first_token - op.chunk.batch.skipped_tokens + index, task % heads, first_row,
                     visible - first_key, first_key == 0, scratch);
    });
  });
}

}  // namespace shunter::cpu
