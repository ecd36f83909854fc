#pragma once

#include "ops/batch.h"
#include "ops/matrix.h"

// The ops of grouped-query attention (GQA), in the notation of ops.h.
namespace shunter {

/// out[t] = scale * (the cosines, then the sines, of positions[t] * frequencies)
struct RotaryTable {
  Tensor positions;    // I32 [T]
  Tensor frequencies;  // F32 [R / 2]
  float scale = 1;
  Tensor out;  // F32 [T, R]
};

/// Applies the per-head RMS norms, rotates a head's first R channels (i with i + R / 2), leaves the queries
/// in place and writes keys and values to the cache. Padding writes nothing to the cache. Attention
/// reads FP8's NaN as a number, so a key or value that is not finite may also make its token's query NaN.
struct RopeAndCache {
  Tensor queries;     // ACT [T, heads * head_dim], strided
  Tensor keys;        // ACT [T, kv_heads * head_dim], strided
  Tensor values;      // ACT [T, kv_heads * head_dim], strided
  Tensor query_norm;  // F32 [head_dim], optional
  Tensor key_norm;    // F32 [head_dim], optional
  float epsilon = 0;
  Tensor rotary;      // from RotaryTable, R wide
  Tensor cache_rows;  // from LocateTokens
  KvCache cache;
  // These multiply what goes into the cache, and are 1 unless that is FP8.
  float key_factor = 1;
  float value_factor = 1;
};

/// Causal grouped-query attention over the cache, which already holds this step's tokens. Padding gives 0.
/// The cache may hold anything, NaN included, past a sequence's length. A decoding span's earlier tokens were
/// there before the last `LocateTokens`.
struct Gqa {
  Batch batch;
  Tensor queries;  // ACT [T, heads * head_dim], strided
  KvCache cache;
  float scale = 1;
  Tensor out;        // ACT [T, heads * head_dim]
  Matrix quantized;  // out, optional: the result in FP8. `out` is then only workspace.
};

}  // namespace shunter
