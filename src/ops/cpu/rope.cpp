#include "ops/cpu/rope.h"

#include <cmath>

#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"

namespace shunter::cpu {
namespace {

void store_in_cache(const float* values, const Tensor& cache, int32_t cache_row, int64_t kv_head = 0) {
  const int64_t width = cache.size(3);
  store(values, cache,
        {cache_row / kPageTokens, (kv_head * kPageTokens + cache_row % kPageTokens) * width, width});
}

void scale_by(float factor, float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

}  // namespace

void rotary_table(Workers& workers, const RotaryTable& op) {
  const int64_t half = op.frequencies.size(0);
  workers.for_rows(op.out.size(0), 2 * half, [&](int64_t token, Scratch& /*scratch*/) {
    const auto position = static_cast<float>(op.positions.data<int32_t>()[token]);
    float* out = op.out.data<float>() + token * 2 * half;
    for (int64_t i = 0; i < half; ++i) {
      const float angle = position * op.frequencies.data<float>()[i];
      out[i] = op.scale * std::cos(angle);
      out[half + i] = op.scale * std::sin(angle);
    }
  });
}

void rope_and_cache(Workers& workers, const RopeAndCache& op) {
  const int64_t head_dim = op.cache.keys.size(3);
  workers.for_rows(op.queries.size(0), op.queries.size(1), [&](int64_t token, Scratch& scratch) {
    float* const head = scratch.floats(head_dim)[0];
    const auto load_rotated = [&](const Tensor& from, const Run& run, const Tensor& norm) {
      load(from, run, head);
      if (norm) rms_normalize(head, norm, op.epsilon);
      rotate<false>(head, op.rotary, token);
    };

    for (Run run{token, 0, head_dim}; run.column < op.queries.size(1); run.column += head_dim) {
      load_rotated(op.queries, run, op.query_norm);
      store(head, op.queries, run);
    }

    const int32_t cache_row = op.cache_rows.data<int32_t>()[token];
    if (cache_row < 0) return;
    float fault = 0;
    for (int64_t kv_head = 0; kv_head < op.cache.keys.size(1); ++kv_head) {
      const Run from{token, kv_head * head_dim, head_dim};
      load_rotated(op.keys, from, op.key_norm);
      fault += nan_unless_all_finite(head, head_dim);
      scale_by(op.key_factor, head, head_dim);
      store_in_cache(head, op.cache.keys, cache_row, kv_head);
      load(op.values, from, head);
      fault += nan_unless_all_finite(head, head_dim);
      scale_by(op.value_factor, head, head_dim);
      store_in_cache(head, op.cache.values, cache_row, kv_head);
    }
    if (std::isnan(fault)) store(&fault, op.queries, {token, 0, 1});
  });
}

void mla_rope_and_cache(Workers& workers, const MlaRopeAndCache& op) {
  const int64_t query_width = op.queries ? op.queries.size(1) : 0;
  const int64_t key_width = op.keys.size(1);
  workers.for_rows(op.keys.size(0), query_width + key_width, [&](int64_t token, Scratch& scratch) {
    const auto [query, key] = scratch.floats(query_width, key_width);
    if (op.queries) {
      load(op.queries, {token, 0, query_width}, query);
      rms_normalize(query, op.query_norm, op.epsilon);
      store(query, op.normed_queries, {token, 0, query_width});
    }
    const int32_t cache_row = op.cache_rows.data<int32_t>()[token];
    if (cache_row < 0) return;
    float* const rope_key = key + op.key_norm.size(0);
    load(op.keys, {token, 0, key_width}, key);
    rms_normalize(key, op.key_norm, op.epsilon);
    rotate<true>(rope_key, op.rotary, token);
    rope_key[0] += nan_unless_all_finite(key, op.key_norm.size(0));
    scale_by(op.cache_factor, key, key_width);
    store_in_cache(key, op.cache.latents, cache_row);
    store_in_cache(rope_key, op.cache.rope_keys, cache_row);
  });
}

void split_queries(Workers& workers, const SplitQueries& op) {
  const auto tokens = static_cast<int32_t>(op.queries.size(0));
  const auto heads = static_cast<int32_t>(op.groups.size(0));
  const int64_t nope_dim = op.nope.size(1);
  const int64_t width = nope_dim + op.rope.size(1);
  for (int32_t head = 0; head < heads; ++head)
    op.groups.data<ExpertGroup>()[head] = {head, head * tokens, tokens};
  workers.for_rows(op.rows.size(0), width, [&](int64_t row, Scratch& scratch) {
    const auto [values] = scratch.floats(width);
    const int64_t token = row / heads;
    op.rows.data<int32_t>()[row % heads * tokens + token] = static_cast<int32_t>(row);
    load(op.queries, {token, row % heads * width, width}, values);
    rotate<true>(values + nope_dim, op.rotary, token);
    store(values, op.nope, {row, 0, nope_dim});
    store(values + nope_dim, op.rope, {row, 0, width - nope_dim});
  });
}

}  // namespace shunter::cpu
