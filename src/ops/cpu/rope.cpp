#include <cmath>

#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"

namespace shunter::cpu {
namespace {

/// `rotary` is one row of the table: `half` cosines, then as many sines.
void rotate(float* head, const float* rotary, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float low = head[i];
    const float high = head[half + i];
    head[i] = low * rotary[i] - high * rotary[half + i];
    head[half + i] = high * rotary[i] + low * rotary[half + i];
  }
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
  const int64_t rotated = op.rotary.size(1);
  workers.for_rows(op.queries.size(0), op.queries.size(1), [&](int64_t token, Scratch& scratch) {
    float* const head = scratch.floats(head_dim)[0];
    const auto load_rotated = [&](const Tensor& from, const Run& run, const Tensor& norm) {
      load(from, run, head);
      if (norm) rms_normalize(head, norm, op.epsilon);
      rotate(head, op.rotary.data<float>() + token * rotated, rotated / 2);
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
      const Run to{cache_row / kPageTokens, (kv_head * kPageTokens + cache_row % kPageTokens) * head_dim,
                   head_dim};
      load_rotated(op.keys, from, op.key_norm);
      fault += nan_unless_all_finite(head, head_dim);
      store(head, op.cache.keys, to);
      load(op.values, from, head);
      fault += nan_unless_all_finite(head, head_dim);
      store(head, op.cache.values, to);
    }
    if (std::isnan(fault)) store(&fault, op.queries, {token, 0, 1});
  });
}

}  // namespace shunter::cpu
