#pragma once

#include "ops/batch.h"

// The ops of multi-head latent attention (MLA), in the notation of ops.h. A token's keys and values for all H
// heads come from one latent of C channels, and all heads share a rope key of R more. RoPE is interleaved.
namespace shunter {

/// One layer's cache.
struct MlaCache {
  Tensor latents;    // ACT, or FP8 with no scale: [pages, 1, kPageTokens, C]
  Tensor rope_keys;  // ACT [pages, 1, kPageTokens, R]
};

/// Applies RMS norms to the latent and the low-rank query and RoPE to the rope key, and caches real tokens.
/// Attention reads FP8's NaN as a number, so a latent that is not finite also makes its rope key NaN.
struct MlaRopeAndCache {
  Tensor keys;        // ACT [T, C + R], strided
  Tensor key_norm;    // F32 [C]
  Tensor queries;     // ACT [T, any], strided; optional
  Tensor query_norm;  // F32
  float epsilon = 0;
  Tensor rotary;      // from RotaryTable, R wide
  Tensor cache_rows;  // from LocateTokens
  MlaCache cache;
  Tensor normed_queries;  // out, ACT
};

/// Splits each head's query into P nope channels and R rope channels, and applies RoPE to the latter. It also
/// gives the Grouping with which `Gemm` multiplies each row of (token, head) by that head's matrix.
struct SplitQueries {
  Tensor queries;  // ACT [T, H * (P + R)], strided
  Tensor rotary;
  Tensor nope;    // out, ACT [T * H, P]
  Tensor rope;    // out, ACT [T * H, R]
  Tensor groups;  // out, [H] of ExpertGroup
  Tensor rows;    // out, I32 [H * T]
};

/// As `Gqa`, with a token's latent and rope key as every head's key, and its latent as the value.
struct Mla {
  Batch batch;
  Tensor queries;       // ACT [T, H * C]
  Tensor rope_queries;  // ACT [T, H * R]
  MlaCache cache;
  float scale = 1;
  Tensor out;  // ACT [T, H * C]
};

}  // namespace shunter
