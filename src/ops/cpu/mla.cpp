#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"

namespace shunter::cpu {
namespace {

void rotate_pairs(float* values, const Tensor& rotary, int64_t token) {
  const int64_t pairs = rotary.size(1) / 2;
  const float* cosines = rotary.data<float>() + token * rotary.size(1);
  const float* sines = cosines + pairs;
  for (int64_t i = 0; i < pairs; ++i) {
    const float x = values[2 * i];
    const float y = values[2 * i + 1];
    values[2 * i] = x * cosines[i] - y * sines[i];
    values[2 * i + 1] = y * cosines[i] + x * sines[i];
  }
}

void store_in_cache(const float* values, const Tensor& cache, int32_t cache_row) {
  const int64_t width = cache.size(3);
  store(values, cache, {cache_row / kPageTokens, cache_row % kPageTokens * width, width});
}

}  // namespace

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
    float* const rotated = key + op.key_norm.size(0);
    load(op.keys, {token, 0, key_width}, key);
    rms_normalize(key, op.key_norm, op.epsilon);
    rotate_pairs(rotated, op.rotary, token);
    rotated[0] += nan_unless_all_finite(key, op.key_norm.size(0));
    store_in_cache(key, op.cache.latents, cache_row);
    store_in_cache(rotated, op.cache.rope_keys, cache_row);
  });
}

void split_queries(Workers& workers, const SplitQueries& op) {
  const auto tokens = static_cast<int32_t>(op.queries.size(0));
  const auto heads = static_cast<int32_t>(op.groups.size(0));
  const int64_t plain = op.nope.size(1);
  const int64_t width = plain + op.rope.size(1);
  for (int32_t head = 0; head < heads; ++head)
    op.groups.data<ExpertGroup>()[head] = {head, head * tokens, tokens};
  workers.for_rows(op.rows.size(0), width, [&](int64_t row, Scratch& scratch) {
    const auto [values] = scratch.floats(width);
    const int64_t token = row / heads;
    op.rows.data<int32_t>()[row % heads * tokens + token] = static_cast<int32_t>(row);
    load(op.queries, {token, row % heads * width, width}, values);
    rotate_pairs(values + plain, op.rotary, token);
    store(values, op.nope, {row, 0, plain});
    store(values + plain, op.rope, {row, 0, width - plain});
  });
}

}  // namespace shunter::cpu
