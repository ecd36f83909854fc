// The chunked gated delta rule on the tensor cores, in the notation of `Workspace`. W and P do not depend on
// the state, so all chunks get them at once. Only the scan goes in order.

#include "ops/cuda/gdn/gdn_chunks.cuh"
#include "ops/cuda/ptx/mma_tiles.cuh"

namespace shunter::cuda::gdn {
namespace {

constexpr int kTokenBlocks = kChunk / kBlock;
constexpr int kChannelBlocks = kDim / kBlock;
constexpr int kWarps = kTokenBlocks;
constexpr int kThreads = kWarps * kWarp;
constexpr int kScanRows = kWarps * kBlock;  // The rows of S that one block of the scan takes.
constexpr int kScanParts = kDim / kScanRows;

using HeadTile = SharedTile<kChunk, kDim>;

template <int kColumns>
__device__ void fetch(SharedTile<kChunk, kColumns>& tile, const Workspace& workspace, const Bf16* first_row,
                      int count) {
  tile.template fetch<kThreads>(first_row, static_cast<int>(workspace.rows.stride * sizeof(float)), count);
}

struct SolveShared {
  struct Heads {
    HeadTile queries;
    HeadTile keys;
  };
  union {
    Heads heads;
    alignas(16) float kkt[kChunk][kChunk + 8];  // A, padded to avoid bank conflicts.
  };
  DecayBeta scalars[kChunk];
  float log2_decays[kChunk];  // g
};

/// Thread j finds column j of W by forward substitution.
__device__ void substitute(const SolveShared& shared, Bf16* first_row, int stride, int count) {
  const int j = threadIdx.x;
  const float beta = shared.scalars[j].beta;
  float column[kChunk] = {};
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    float sums[2] = {};
#pragma unroll
    for (int m = 0; m < i; m += 4) {
      sums[m / 4 % 2] = dot(*reinterpret_cast<const float4*>(&shared.kkt[i][m]),
                            {column[m], column[m + 1], column[m + 2], column[m + 3]}, sums[m / 4 % 2]);
    }
    column[i] = i == j ? beta : -(sums[0] + sums[1]);
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) first_row[i * stride + j] = __float2bfloat16(column[i]);
  }
}

// Blocks: x over value heads, y over the room for chunks. A warp takes 16 rows of A and P.
__global__ void __launch_bounds__(kThreads, 4) gdn_solve_kernel(Arguments a, Workspace workspace) {
  __shared__ SolveShared shared;
  const auto [span, index] = find_chunk(a, blockIdx.y);
  const Chunk chunk = Chunk::of(span, index);
  const int first_token = a.token(span, chunk.begin);
  const int head = blockIdx.x;
  const int thread = threadIdx.x;
  const int warp = thread / kWarp;
  const Gating gating = a.gating(head);
  pdl_wait();
  if (chunk.count <= 0) return;

  fetch(shared.heads.queries, workspace, workspace.convolved(first_token, a.qkv_head(kQuery, head)),
        chunk.count);
  fetch(shared.heads.keys, workspace, workspace.convolved(first_token, a.qkv_head(kKey, head)), chunk.count);
  if (thread < kChunk) {
    const int token = first_token + thread;
    shared.scalars[thread] =
        thread < chunk.count ? gating(a.proj_a[token][head], a.proj_b[token][head]) : DecayBeta{};
  }
  cp_async_wait_all();
  __syncthreads();

  if (thread < kChunk) {
    float sum = 0;  // All threads add in the same order, so g never rises.
#pragma unroll
    for (int j = 0; j < kChunk; ++j) sum += j <= thread ? shared.scalars[j].log2_decay : 0;
    shared.log2_decays[thread] = sum;
    if (thread < chunk.count) workspace.log2_decay(first_token + thread, head) = sum;
  }
  Fragment kkt[kTokenBlocks];
  Fragment scores[kTokenBlocks];
#pragma unroll
  for (int c = 0; c < kChannelBlocks; ++c) {
    const uint4 own_keys = shared.heads.keys.operand(warp, c);
    const uint4 own_queries = shared.heads.queries.operand(warp, c);
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      const uint4 keys = shared.heads.keys.operand(block, c);
      kkt[block].add_product(own_keys, keys);
      scores[block].add_product(own_queries, keys);
    }
  }
  __syncthreads();

#pragma unroll
  for (int block = 0; block < kTokenBlocks; ++block) {
    scores[block].for_each([&](float& score, int half, int element) {
      const int i = warp * kBlock + Fragment::row(element);
      const int j = block * kBlock + Fragment::column(half, element);
      const float decay = fast_exp2(j <= i ? shared.log2_decays[i] - shared.log2_decays[j] : -INFINITY);
      score *= decay;
      shared.kkt[i][j] = j < i ? shared.scalars[i].beta * decay * kkt[block].at[half][element] : 0;
    });
    const uint4 pairs = scores[block].operand();
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int i = warp * kBlock + Fragment::row(word % 2 * 2);
      if (i >= chunk.count) continue;
      Bf16* const to = workspace.w_and_p(first_token + i, head) + kChunk + block * kBlock;
      *reinterpret_cast<uint32_t*>(to + Fragment::column(word / 2, 0)) = word_of(pairs, word);
    }
  }
  __syncthreads();
  if (thread < kChunk)
    substitute(shared, workspace.w_and_p(first_token, head), 2 * static_cast<int>(workspace.rows.stride),
               chunk.count);
}

/// One chunk's inputs. Two blocks with two of these each just fit in an SM.
struct Stage {
  HeadTile queries;
  HeadTile keys;
  HeadTile w_and_p;
  SharedTile<kChunk, kScanRows> values;  // A warp then puts its outputs in the place of its values.
  float log2_decays[kChunk];             // Entries past the chunk's end repeat the last token's.
};

/// A warp's 16 rows of S. They are the left side of every product, so tokens run along the columns.
class MatrixRows {
 public:
  __device__ void load(const float* rows) {
    for_pairs([&](float* pair, int offset) {
      const float2 loaded = *reinterpret_cast<const float2*>(rows + offset);
      pair[0] = loaded.x;
      pair[1] = loaded.y;
    });
  }

  __device__ void store(float* rows) {
    for_pairs([&](float* pair, int offset) {
      *reinterpret_cast<float2*>(rows + offset) = {pair[0], pair[1]};
    });
  }

  __device__ void absorb(Stage& stage) {
    const int warp = threadIdx.x / kWarp;
    const auto log2_decay = [&](int block, int half, int i) {
      return stage.log2_decays[block * kBlock + Fragment::column(half, i)];
    };

    Fragment errors[kTokenBlocks];
    Fragment outputs[kTokenBlocks];
#pragma unroll
    for (int c = 0; c < kChannelBlocks; ++c) {
      const uint4 state = blocks_[c].operand();
#pragma unroll
      for (int block = 0; block < kTokenBlocks; ++block) {
        errors[block].add_product(state, stage.keys.operand(block, c));
        outputs[block].add_product(state, stage.queries.operand(block, c));
      }
    }

    // errors = V^T - S K^T exp(g); deltas = errors W^T
    Fragment deltas[kTokenBlocks];
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      const uint4 values = stage.values.transposed_operand(block, warp);
      errors[block].for_each([&](float& error, int half, int i) {
        const float decay = fast_exp2(log2_decay(block, half, i));
        const float2 pair = to_f32(word_of(values, 2 * half + i / 2));
        error = (i % 2 == 0 ? pair.x : pair.y) - decay * error;
        outputs[block].at[half][i] *= decay;
      });
      add_to_later(deltas, errors[block].operand(), stage.w_and_p, block, 0);
    }

    // outputs = S Q^T exp(g) + deltas P^T; S = S exp(last g) + (deltas exp(last g - g)) K
    const float last = stage.log2_decays[kChunk - 1];
    const float whole_decay = fast_exp2(last);
#pragma unroll
    for (Fragment& block : blocks_) block.for_each([&](float& element, int, int) { element *= whole_decay; });
    uint4 lasting[kTokenBlocks];
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      add_to_later(outputs, deltas[block].operand(), stage.w_and_p, block, kTokenBlocks);
      deltas[block].for_each(
          [&](float& delta, int half, int i) { delta *= fast_exp2(last - log2_decay(block, half, i)); });
      lasting[block] = deltas[block].operand();
    }
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
#pragma unroll
      for (int c = 0; c < kChannelBlocks; ++c)
        blocks_[c].add_product(lasting[block], stage.keys.transposed_operand(block, c));
    }
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block)
      stage.values.store_transposed(block, warp, outputs[block].operand());
  }

 private:
  /// Adds one block of tokens' share of a product with the lower triangle that starts at `first_column`.
  __device__ static void add_to_later(Fragment (&sums)[kTokenBlocks], uint4 left, HeadTile& triangles,
                                      int block, int first_column) {
#pragma unroll
    for (int later = 0; later < kTokenBlocks; ++later) {
      if (later >= block) sums[later].add_product(left, triangles.operand(later, first_column + block));
    }
  }

  __device__ void for_pairs(const auto& visit) {
#pragma unroll
    for (int c = 0; c < kChannelBlocks; ++c) {
      blocks_[c].for_each([&](float& element, int half, int i) {
        if (i % 2 == 0) visit(&element, Fragment::row(i) * kDim + c * kBlock + Fragment::column(half, i));
      });
    }
  }

  Fragment blocks_[kChannelBlocks];
};

// Blocks: x over the parts of the value heads' matrices, y over spans.
__global__ void __launch_bounds__(kThreads, 2) gdn_scan_kernel(Arguments a, Workspace workspace) {
  extern __shared__ Stage stages[];
  const Span span = a.spans[blockIdx.y];
  const int head = blockIdx.x / kScanParts;
  const int first_row = blockIdx.x % kScanParts * kScanRows;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int query_head = a.qkv_head(kQuery, head);
  const int key_head = a.qkv_head(kKey, head);
  const auto own_rows = [&](int row) { return a.matrix(row, head) + (first_row + warp * kBlock) * kDim; };
  const auto fetch_chunk = [&](Stage& stage, Chunk chunk) {
    const int token = a.token(span, chunk.begin);
    fetch(stage.keys, workspace, workspace.convolved(token, key_head), chunk.count);
    fetch(stage.queries, workspace, workspace.convolved(token, query_head), chunk.count);
    fetch(stage.values, workspace, workspace.convolved(token, a.qkv_head(kValue, head)) + first_row,
          chunk.count);
    fetch(stage.w_and_p, workspace, workspace.w_and_p(token, head), chunk.count);
    if (threadIdx.x >= kChunk) return;
    cp_async(shared_address(&stage.log2_decays[threadIdx.x]),
             &workspace.log2_decay(token + min(static_cast<int>(threadIdx.x), chunk.count - 1), head));
  };
  pdl_wait();
  if (span.length == 0) return;

  Chunk chunk = Chunk::of(span, 0);
  fetch_chunk(stages[0], chunk);
  MatrixRows matrix;
  if (start_of(span) > 0) matrix.load(own_rows(source_row(span)));
  for (int index = 0; chunk.count > 0; ++index) {
    cp_async_wait_all();
    __syncthreads();  // This stage is whole, and every warp has left the other.
    const Chunk next = Chunk::of(span, index + 1);
    if (next.count > 0) fetch_chunk(stages[(index + 1) % 2], next);

    Stage& stage = stages[index % 2];
    matrix.absorb(stage);
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      const int i = block * kBlock + lane / 2;
      const int vector = 2 * warp + lane % 2;
      if (i >= chunk.count) continue;
      store_16_bytes(a.out[a.token(span, chunk.begin + i)] + head * kDim + first_row + vector * Float8::kSize,
                     stage.values.vector(i, vector));
    }
    if (span.snapshots.to_row != 0 && chunk.begin + chunk.count == span.snapshots.to_length)
      matrix.store(own_rows(span.snapshots.to_row));
    chunk = next;
  }
  matrix.store(own_rows(span.slot));
}

}  // namespace

void solve_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace, int room) {
  launch(queue, gdn_solve_kernel, {.blocks = dim3(a.value_heads, room), .threads = kThreads}, a, workspace);
}

void scan_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace) {
  launch(queue, gdn_scan_kernel,
         {.blocks = dim3(a.value_heads * kScanParts, a.span_count),
          .threads = kThreads,
          .shared_bytes = 2 * sizeof(Stage)},
         a, workspace);
}

}  // namespace shunter::cuda::gdn
