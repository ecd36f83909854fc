#pragma once

#include "ops/batch.h"

// The ops of latent attention, in the notation of ops.h. A token's keys and values for all H heads come from
// one latent of C channels, and all heads share R more channels of key that carry its position. RoPE here
// turns each pair of neighbours.
namespace shunter {

/// One layer's cache.
struct MlaCache {
  Tensor latents;  // ACT, or FP8 with no scale: [pages, 1, kPageTokens, C]
  Tensor rotated;  // ACT [pages, 1, kPageTokens, R]
};

/// Applies an RMS norm to each compressed row, rotates the shared key, and writes the cache, but for padding.
/// Attention reads FP8's NaN as a number, so a latent that is not finite also makes its rotated key NaN.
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

/// Parts each head's query into P plain channels and R rotated ones. It also gives the Grouping under which
/// `Gemm` takes rows of (token, head) through one matrix for each head.
struct SplitQueries {
  Tensor queries;  // ACT [T, H * (P + R)], strided
  Tensor rotary;
  Tensor plain;    // out, ACT [T * H, P]
  Tensor rotated;  // out, ACT [T * H, R]
  Tensor groups;   // out, [H] of ExpertGroup
  Tensor rows;     // out, I32 [H * T]
};

/// As `Gqa`, with a token's latent and rotated channels as every head's key, and its latent as the value.
struct Mla {
  Batch batch;
  Tensor queries;          // ACT [T, H * C]
  Tensor rotated_queries;  // ACT [T, H * R]
  MlaCache cache;
  float scale = 1;
  Tensor out;  // ACT [T, H * C]
};

}  // namespace shunter
