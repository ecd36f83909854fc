#pragma once

#include "ops/cuda/gdn/gdn.cuh"

// How prefill cuts spans into chunks, and what its kernels hand each other. Chunks end where pages do, so
// snapshots fall on their ends. A span's first and last may be short.
namespace shunter::cuda::gdn {

inline constexpr int kChunk = kPageTokens;

/// Positions [begin, begin + count) of a span.
struct Chunk {
  int begin;
  int count;  // It is at most 0 past the span's end, and in padding.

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

/// Finds the chunk at an index in that room.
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

/// The workspace has a row for each token. With i for the token, j for each token of its chunk, and g for the
/// sum of the log decays from the chunk's first token on:
///   A[i, j] = beta[i] * k[i].k[j] * exp(g[i] - g[j]) for j < i
///   W       = (I + A)^-1 diag(beta), which turns what the chunk's first S gets wrong into deltas
///   P[i, j] = q[i].k[j] * exp(g[i] - g[j]) for j <= i, which turns deltas into outputs
struct Workspace {
  Strided<float> rows;
  int qkv_heads;
  int value_heads;

  /// One head of queries, keys or values.
  __device__ Bf16* convolved(int token, int qkv_head) const {
    return reinterpret_cast<Bf16*>(rows[token]) + qkv_head * kDim;
  }
  /// The token's row of W and then that of P, which together are as wide as a head.
  __device__ Bf16* w_and_p(int token, int head) const { return convolved(token, qkv_heads + head); }
  /// g, to the base 2.
  __device__ float& log2_decay(int token, int head) const {
    return rows[token][(qkv_heads + value_heads) * kDim / 2 + head];
  }
};
static_assert(2 * kChunk == kDim);

/// Fills in the rest of the workspace from the convolved heads.
void solve_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace, int room);

/// Takes the recurrent state through the chunks, and leaves S q in `out`.
void scan_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace);

}  // namespace shunter::cuda::gdn
