#pragma once

#include "ops/cuda/gdn/gdn.cuh"

// How prefill cuts spans into chunks, and what its kernels hand each other. Chunks end where pages do, so
// snapshots fall on their ends. A span's first and last may be short.
namespace shunter::cuda::delta {

inline constexpr int kChunk = kPageTokens;

/// Positions [begin, begin + count) of a span.
struct Chunk {
  int begin;
  int count;  // Not above 0 past the span's end, or in padding.

  __device__ static Chunk of(const Span& span, int index) {
    const int start = max(start_of(span), 0);
    const int page_begin = (start / kChunk + index) * kChunk;
    const int begin = max(page_begin, start);
    return {begin, min(page_begin + kChunk, span.length) - begin};
  }
};

/// The host knows no lengths, so grids give each span room for two chunks more than its tokens could fill.
/// This is the room for the first `spans`, which have `tokens` between them.
__host__ __device__ inline int chunk_room(int spans, int tokens) { return tokens / kChunk + 2 * spans; }

struct ChunkOfSpan {
  Span span;
  int index;
};

/// What lies at a place in that room.
__device__ inline ChunkOfSpan find_chunk(const Arguments& a, int place) {
  const auto first_place = [&](int span) {
    return chunk_room(span, a.spans[span].first_token - a.spans[0].first_token);
  };
  int low = 0;
  for (int high = a.span_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_place(middle) <= place ? low : high) = middle;
  }
  return {a.spans[low], place - first_place(low)};
}

/// A row for each token. With i for the token, j for each token of its chunk, and g for the sum of the log
/// decays from the chunk's first token on:
///   A[i, j] = strength[i] * k[i].k[j] * exp(g[i] - g[j]) for j < i
///   W       = (I + A)^-1 diag(strength), which turns what the chunk's first S gets wrong into corrections
///   P[i, j] = q[i].k[j] * exp(g[i] - g[j]) for j <= i, which turns corrections into outputs
struct Workspace {
  Strided<float> rows;
  int bands;
  int value_heads;

  /// A band of queries, keys or values.
  __device__ Bf16* convolved(int token, int band) const {
    return reinterpret_cast<Bf16*>(rows[token]) + band * kDim;
  }
  /// The token's row of W, and then that of P: as wide as a band.
  __device__ Bf16* mixing(int token, int head) const { return convolved(token, bands + head); }
  /// g, to the base 2.
  __device__ float& log2_decay(int token, int head) const {
    return rows[token][(bands + value_heads) * kDim / 2 + head];
  }
};
static_assert(2 * kChunk == kDim);

/// From the convolved bands, fills in the rest of the workspace.
void solve_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace, int room);

/// Takes the matrices through the chunks, and leaves S q in `out`.
void scan_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace);

}  // namespace shunter::cuda::delta
