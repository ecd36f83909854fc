#pragma once

#include "ops/cuda/gdn/gdn.cuh"
#include "ops/cuda/ptx/mma_tiles.cuh"

// How prefill cuts spans into chunks, and what its kernels hand each other. Chunks end where pages do, so
// snapshots fall on their ends. A span's first and last may be short.
namespace shunter::cuda::gdn {

inline constexpr int kChunk = kPageTokens;
inline constexpr int kTokenBlocks = kChunk / kBlock;
inline constexpr int kChannelBlocks = kDim / kBlock;

/// A chunk's rows of half a head, of W or of P, swizzled as `ldmatrix` and WGMMA want them.
using Tile = SharedTile<kChunk, kChunk>;
inline constexpr int kHeadTiles = kDim / kChunk;
inline constexpr int kRowVectors = kTileRowBytes / sizeof(uint4);
static_assert(sizeof(Tile) == kChunk * kTileRowBytes);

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

/// With i and j for tokens of one chunk, and g for the sum of the log decays from its first token on:
///   A[i, j] = beta[i] * k[i].k[j] * exp(g[i] - g[j]) for j < i
///   W       = (I + A)^-1 diag(beta), which turns what the chunk's first S gets wrong into deltas
///   P[i, j] = q[i].k[j] * exp(g[i] - g[j]) for j <= i, which turns deltas into outputs
///
/// The workspace is a stack of planes, each with one row of a `Tile` for every token. A chunk's rows are
/// swizzled already, so one bulk copy loads a tile.
struct Workspace {
  uint4* planes;
  int tokens;
  int qkv_heads;
  int value_heads;

  __device__ uint4* row(int plane, int token) const {
    return planes + (int64_t{plane} * tokens + token) * kRowVectors;
  }
  /// Half a head of queries, keys or values.
  __device__ uint4* convolved(int token, int qkv_head, int half) const {
    return row(qkv_head * kHeadTiles + half, token);
  }
  /// Half a head of S q. The scan leaves it in place of the values.
  __device__ uint4* readout(int token, int head, int half) const {
    return convolved(token, qkv_heads - value_heads + head, half);
  }
  __device__ uint4* w(int token, int head) const { return convolved(token, qkv_heads + head, 0); }
  __device__ uint4* p(int token, int head) const { return convolved(token, qkv_heads + head, 1); }
  /// exp(g[i]), the decay from the chunk's start to the token, and exp(last g - g[i]), that from there to its
  /// end.
  __device__ float2* decays(int token, int head) const {
    return reinterpret_cast<float2*>(w(0, value_heads)) + head * tokens + token;
  }
  /// For the chunk that starts at `token`, how many halves of the head's S q the scan has written.
  __device__ int* written_halves(int token, int head) const {
    return reinterpret_cast<int*>(decays(0, value_heads)) + head * tokens + token;
  }
};

/// Fills in the workspace. None of it depends on the recurrent state, so all chunks get theirs at once.
void prepare_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace, int room);

/// Each takes the recurrent state through the chunks, and leaves S q in the workspace. The first needs
/// Hopper.
void scan_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace);
void scan_chunks_portable(const Queue& queue, const Arguments& a, const Workspace& workspace);

}  // namespace shunter::cuda::gdn
