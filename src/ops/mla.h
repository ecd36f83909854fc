#pragma once

#include "ops/batch.h"

// The ops of multi-head latent attention (MLA), in the notation of ops.h. A token's keys and values for all H
// heads come from one latent of C channels, and all heads share a rope key of R more. RoPE is interleaved.
namespace shunter {

/// One layer's cache.
struct MlaCache {
  Tensor latents;    // ACT or FP8 [pages, 1, kPageTokens, C]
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
  Tensor normed_queries;   // out, ACT
  float cache_factor = 1;  // Multiplies the latent and the rope key. It is 1 unless the latents are FP8.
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

/// The absorbed form: as `Gqa`, with a token's latent and rope key as every head's key, and its latent as the
/// value.
struct Mla {
  Batch batch;
  Tensor queries;       // ACT [T, H * C]
  Tensor rope_queries;  // ACT [T, H * R]
  MlaCache cache;
  float scale = 1;
  Tensor out;  // ACT [T, H * C]
};

inline constexpr int kContextAlignment = 128;

/// The part of some prefill spans' contexts that is expanded at one time. The contexts lie end to end, each
/// padded to a multiple of kContextAlignment rows, as are the two counts here.
struct ContextChunk {
  Batch batch;        // The spans that have rows in it.
  int first_key = 0;  // The rows of the first span that were in earlier chunks.
  int rows = 0;
};

/// A token's mask has one bit for each key of its span in a chunk, and four words for each kContextAlignment
/// keys. A word has the keys whose scores one lane gets from the tensor cores.
struct MaskBit {
  int tile;
  int word;
  int bit;

  static constexpr int kTileWords = kContextAlignment / 32;
  /// `key` counts from the span's first in the chunk.
  SHUNTER_HOST_DEVICE static MaskBit of(int key) {
    return {key / kContextAlignment, key % 8 / 2, key % kContextAlignment / 8 * 2 + key % 2};
  }
};

/// A chunk with more rows would save under 1%, which is what carrying the partial results costs.
inline constexpr int kMostChunkRows = 16384;

/// Copies a chunk out of the cache. Its padding becomes 0. It can also turn its tokens' lists into masks.
struct GatherLatents {
  ContextChunk chunk;
  MlaCache cache;
  Tensor latents;        // out, ACT [rows, C]
  Tensor rope_keys;      // out, ACT [rows, R]
  Tensor chosen_rows;    // I32 [T, k], strided, optional: the cache rows that each token attends to
  Tensor chosen_counts;  // I32 [T]
  Tensor masks;          // out, with those two: I32 [rows / kContextAlignment, T, MaskBit::kTileWords]
};

/// The expanded form: causal attention to one chunk, in which each head has keys of P nope channels and
/// values of V. It applies RoPE to the queries. A token has its result once all of its span's chunks have run
/// in order.
struct ExpandedMla {
  ContextChunk chunk;
  Tensor queries;  // ACT [T, H * (P + R)], strided
  Tensor rotary;
  Tensor keys;       // ACT [rows, H * P]
  Tensor rope_keys;  // ACT [rows, R]
  Tensor values;     // ACT [rows, H * V]
  float scale = 1;
  Tensor partial_sums;     // Workspace that lasts from chunk to chunk, F32 [T, H * V]
  Tensor partial_softmax;  // The same, F32 [T, H * 2]
  Tensor out;              // ACT or FP8 [T, H * V]
  Tensor out_scales;       // For FP8, F32 [T, H * V / kScaleBlock].
  Tensor masks;            // From GatherLatents, optional. A token sees only the keys whose bits are set.
};

/// What a back end is told when it chooses the form of a prefill span.
struct MlaQuery {
  Span span;
  int64_t heads;
  int64_t nope_dim;
  int64_t value_dim;
  bool follows_expanded;  // The form of the span before. Spans of one form share their launches.
  int64_t top_k = 0;      // If not 0, a token attends to at most this many rows, which are listed.
};

}  // namespace shunter
