// The part of Gated DeltaNet's prefill that needs no recurrent state: the convolution, and each chunk's W, P
// and decays, in the notation of `Workspace`.

#include <cuda_fp16.h>

#include "ops/cuda/gdn/gdn_chunks.cuh"

namespace shunter::cuda::gdn {
namespace {

constexpr int kWarps = kTokenBlocks;  // Each takes 16 rows of A, W and P.
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlockHeads = 2;  // A query and a key head, or two value heads.
constexpr int kTokensAtOnce = 2;
constexpr int kThreadTokens = kChunk * kHeadVectors / kThreads;

/// One value head's g and beta. Past the chunk's end g stays as it is, and beta is 0.
struct Scalars {
  alignas(8) float log2_decays[kChunk];
  alignas(8) float betas[kChunk];
};

struct Shared {
  struct Solving {
    Tile lower;    // In F16: the blocks of A below the diagonal, and on it the inverses of those of I + A.
    Tile staging;  // W or P, on its way to the workspace.
    alignas(16) float diagonal[kWarps][kBlock][kBlock + 8];  // A's blocks, padded to avoid bank conflicts.
  };
  union {
    Tile heads[kBlockHeads][kHeadTiles];  // The convolution's inputs, and in their place its results.
    Solving solving;
  };
  uint4 past_inputs[kBlockHeads][kPastTaps][kHeadVectors];  // The rows before the chunk's first.
  Scalars scalars[kWarps];
};

/// A chunk, and where its tokens lie.
struct Place {
  Span span;
  Chunk chunk;
  int first_token;
};

/// One of the heads that a block convolves.
struct Head {
  int part;
  int index;  // Among the heads of that part.
};

// In the convolution, a thread has eight channels of kThreadTokens tokens.
__device__ int own_vector() { return threadIdx.x % kHeadVectors; }
__device__ int first_own_row() { return threadIdx.x / kHeadVectors * kThreadTokens; }

/// Starts to copy a head's inputs, with zeros before the sequence's start and past the chunk's end. Those
/// before the chunk may come from an earlier step.
__device__ void fetch_inputs(const Arguments& a, const Place& place, Head head, Tile* tiles,
                             uint4 (*past)[kHeadVectors]) {
  const Strided<const Bf16> inputs = a.inputs[head.part];
  const auto* const first =
      reinterpret_cast<const uint4*>(inputs[place.first_token] + head.index * kDim) + own_vector();
  const int stride = inputs.stride / Float8::kSize;
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    const int row = first_own_row() + i;
    cp_async(shared_address(&tiles[own_vector() / kRowVectors].vector(row, own_vector() % kRowVectors)),
             first, min(row, place.chunk.count - 1) * stride, row < place.chunk.count);
  }
  const int tap = threadIdx.x / kHeadVectors;
  if (tap >= kPastTaps) return;
  const int position = place.chunk.begin - kPastTaps + tap;
  const uint4* from = first;
  if (position >= start_of(place.span)) {
    from -= (kPastTaps - tap) * stride;
  } else if (position >= 0) {
    from = reinterpret_cast<const uint4*>(
               a.in_ring(source_row(place.span), position % a.ring_size, a.qkv_head(head.part, head.index))) +
           own_vector();
  }
  cp_async(shared_address(&past[tap][own_vector()]), from, 0, position >= 0);
}

/// A thread's causal convolution, one token after another.
class Convolution {
 public:
  __device__ explicit Convolution(const float4* taps) {
#pragma unroll
    for (int c = 0; c < Float8::kSize; ++c) taps_[c] = taps[c];
  }

  /// Takes a token's input, and returns its sum.
  __device__ Float8 push(uint4 packed) {
    const Float8 in = unpack(packed);
    Float8 sum;
#pragma unroll
    for (int c = 0; c < Float8::kSize; ++c) {
      float(&later)[kPastTaps] = later_[c];
      sum.at[c] = fmaf(taps_[c].w, in.at[c], later[0]);
      later[0] = fmaf(taps_[c].z, in.at[c], later[1]);
      later[1] = fmaf(taps_[c].y, in.at[c], later[2]);
      later[2] = taps_[c].x * in.at[c];
    }
    return sum;
  }

 private:
  float4 taps_[Float8::kSize];
  float later_[Float8::kSize][kPastTaps] = {};  // What the inputs so far add to the next tokens' sums.
};

/// Writes a head's queries, keys or values to the workspace. Queries and keys also replace their inputs in
/// `tiles`. The loops stay rolled, or the kernel outgrows the instruction cache.
__device__ void convolve(const Arguments& a, const Workspace& workspace, const Place& place, Head head,
                         Tile* tiles, const uint4 (*past)[kHeadVectors]) {
  const int qkv_head = a.qkv_head(head.part, head.index);
  Convolution convolution(a.conv_weight + qkv_head * kDim + own_vector() * Float8::kSize);
  cp_async_wait_all();
  __syncthreads();
  const int half = own_vector() / kRowVectors;
#pragma unroll
  for (int i = 0; i < kPastTaps; ++i) {
    const int row = first_own_row() - kPastTaps + i;
    convolution.push(
        *(row < 0 ? &past[i][own_vector()] : &tiles[half].vector(row, own_vector() % kRowVectors)));
  }
  if (head.part != kValue) __syncthreads();

  uint4* const staged = reinterpret_cast<uint4*>(tiles + half) + first_own_row() * kRowVectors;
  uint4* const rows = workspace.convolved(place.first_token + first_own_row(), qkv_head, half);
  const int count = place.chunk.count - first_own_row();
  static_assert(kThreadTokens == 8, "a thread's rows are one period of the swizzle");
  const auto index_of = [](int i) { return i * kRowVectors + (own_vector() % kRowVectors ^ i); };
#pragma unroll 1
  for (int first = 0; first < kThreadTokens; first += kTokensAtOnce) {
    Float8 out[kTokensAtOnce];
#pragma unroll
    for (int i = 0; i < kTokensAtOnce; ++i) {
      out[i] = convolution.push(staged[index_of(first + i)]);
      for (float& value : out[i].at) value = silu(value);
    }
    if (head.part != kValue) {
#pragma unroll
      for (int i = 0; i < kTokensAtOnce; ++i) {
        float squares = 0;
        for (const float value : out[i].at) squares = fmaf(value, value, squares);
        const float factor = l2_factor(lanes_sum<kHeadVectors>(squares), head.part);
        for (float& value : out[i].at) value *= factor;
      }
    }
#pragma unroll
    for (int i = 0; i < kTokensAtOnce; ++i) {
      if (first + i >= count) continue;
      const uint4 packed = pack(out[i]);
      if (head.part != kValue) staged[index_of(first + i)] = packed;
      rows[index_of(first + i)] = packed;
    }
  }
}

/// One warp finds a head's scalars, for two tokens in each lane, and gives the workspace its decays and its
/// counter.
__device__ void find_scalars(const Arguments& a, const Workspace& workspace, const Place& place, int head,
                             Scalars& scalars) {
  const int lane = threadIdx.x % kWarp;
  const Gating gating = a.gating(head);
  if (lane == 0) *workspace.written_halves(place.first_token, head) = 0;
  DecayBeta own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = place.first_token + min(2 * lane + i, place.chunk.count - 1);
    own[i] = gating(a.proj_a[token][head], a.proj_b[token][head]);
    if (2 * lane + i >= place.chunk.count) own[i] = {};
  }
  float sum = own[0].log2_decay + own[1].log2_decay;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float below = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += below;
  }
  const float last = __shfl_sync(kAllLanes, sum, (place.chunk.count - 1) / 2);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = 2 * lane + i;
    const float g = i == 0 ? sum - own[1].log2_decay : sum;
    scalars.log2_decays[row] = g;
    scalars.betas[row] = own[i].beta;
    if (row < place.chunk.count)
      *workspace.decays(place.first_token + row, head) = {fast_exp2(g), fast_exp2(last - g)};
  }
}

// A and its inverse have no entry above 1, so they are multiplied in F16, which has three more bits than W
// gets.
__device__ uint4 f16_operand(const Fragment& fragment) {
  const auto pair = [&](int half, int i) {
    const __half2 both = __floats2half2_rn(fragment.at[half][i], fragment.at[half][i + 1]);
    return reinterpret_cast<const uint32_t&>(both);
  };
  return {pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2)};
}

/// sums += left right^T, where both are operands in F16.
__device__ void add_f16_product(Fragment& sums, uint4 left, uint4 right) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float(&sum)[4] = sums.at[half];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(word_of(right, half)),
          "r"(word_of(right, half + 2)));
  }
}

/// This lane's address for moving a block of a tile as a left operand, whose words must be in register order.
__device__ uint32_t operand_address(Tile& tile, int row, int column) {
  const int lane = threadIdx.x % kWarp;
  return shared_address(&tile.vector(row * kBlock + lane % kBlock, 2 * column + lane / kBlock));
}

__device__ void store_operand(Tile& tile, int row, int column, uint4 operand) {
  const uint32_t address = operand_address(tile, row, column);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(operand.x), "r"(operand.y), "r"(operand.z), "r"(operand.w)
               : "memory");
}

/// A warp's 16 rows of a chunk's matrices. They are lower triangles, so it has blocks 0 to `warp_` of each.
/// Which warp has the most differs from block to block, which evens out an SM's four schedulers.
class Solver {
 public:
  /// Finds K K^T and Q K^T, which the value heads of a group share.
  __device__ Solver(Shared& shared, int count)
      : memory_(shared.solving),
        warp_(uniform((threadIdx.x / kWarp + blockIdx.x + blockIdx.y) % kWarps)),
        count_(count) {
#pragma unroll 1
    for (int c = 0; c < kChannelBlocks; ++c) {
      Tile& queries = shared.heads[kQuery][c / kTokenBlocks];
      Tile& keys = shared.heads[kKey][c / kTokenBlocks];
      const uint4 own_keys = ldmatrix(operand_address(keys, warp_, c % kTokenBlocks));
      const uint4 own_queries = ldmatrix(operand_address(queries, warp_, c % kTokenBlocks));
#pragma unroll
      for (int block = 0; block < kTokenBlocks; ++block) {
        if (block > warp_) continue;
        const uint4 others = keys.operand(block, c % kTokenBlocks);
        kkt_[block].add_product(own_keys, others);
        scores_[block].add_product(own_queries, others);
      }
    }
  }

  /// Writes P, and leaves this warp's rows of `Solving::lower`.
  __device__ void apply_decays(const Scalars& scalars, uint4* p) {
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      Fragment p_block;
      if (block <= warp_) {
        Fragment a_block;
        p_block.for_each([&](float& score, int half, int element) {
          const int i = warp_ * kBlock + Fragment::row(element);
          const int j = block * kBlock + Fragment::column(half, element);
          const float decay = fast_exp2(j <= i ? scalars.log2_decays[i] - scalars.log2_decays[j] : -INFINITY);
          score = decay * scores_[block].at[half][element];
          a_block.at[half][element] = scalars.betas[i] * decay * kkt_[block].at[half][element];
        });
        if (block < warp_) {
          store_operand(memory_.lower, warp_, block, f16_operand(a_block));
        } else {
          a_block.for_each([&](float& value, int half, int element) {
            memory_.diagonal[warp_][Fragment::row(element)][Fragment::column(half, element)] = value;
          });
        }
      }
      store_operand(memory_.staging, warp_, block, p_block.operand());
    }
    flush(p);
    invert_diagonal();
  }

  /// With T for the inverse, T (I + A) = I gives each block of a row from those to its right:
  ///   T[i, j] = -(the sum over m > j of T[i, m] A[m, j]) T[j, j]
  __device__ void write_w(const Scalars& scalars, uint4* w) {
    uint4 inverse[kTokenBlocks] = {};
#pragma unroll
    for (int j = kTokenBlocks - 1; j >= 0; --j) {
      Fragment block;
      if (j <= warp_) {
        Fragment sums;
#pragma unroll
        for (int m = kTokenBlocks - 1; m > j; --m) {
          if (m <= warp_) add_f16_product(sums, inverse[m], memory_.lower.transposed_operand(m, j));
        }
        sums.for_each([&](float& sum, int half, int i) {
          sum = j == warp_ && Fragment::row(i) == Fragment::column(half, i) ? 1 : -sum;
        });
        add_f16_product(block, f16_operand(sums), memory_.lower.transposed_operand(j, j));
        inverse[j] = f16_operand(block);
        block.for_each([&](float& value, int half, int i) {
          value *= scalars.betas[j * kBlock + Fragment::column(half, i)];
        });
      }
      store_operand(memory_.staging, warp_, j, block.operand());
    }
    flush(w);
  }

 private:
  /// Lane j finds column j by forward substitution, which reads only what lies below A's diagonal.
  __device__ void invert_diagonal() {
    const int j = threadIdx.x % kWarp;
    if (j >= kBlock) return;
    float column[kBlock];
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      column[i] = i == j ? 1 : 0;
#pragma unroll
      for (int m = 0; m < i; ++m) column[i] = fmaf(-memory_.diagonal[warp_][i][m], column[m], column[i]);
    }
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      uint4& eight = memory_.lower.vector(warp_ * kBlock + i, 2 * warp_ + j / 8);
      reinterpret_cast<__half*>(&eight)[j % 8] = __float2half(column[i]);
    }
  }

  /// Copies this warp's rows of the staging tile as they lie, swizzle and all.
  __device__ void flush(uint4* rows) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBlock * kRowVectors; i += kWarp) {
      const int index = warp_ * kBlock * kRowVectors + i + threadIdx.x % kWarp;
      if (index < count_ * kRowVectors) rows[index] = reinterpret_cast<const uint4*>(&memory_.staging)[index];
    }
  }

  Shared::Solving& memory_;
  int warp_;
  int count_;
  Fragment kkt_[kTokenBlocks];
  Fragment scores_[kTokenBlocks];
};

/// Each warp finds the scalars of one of the next value heads of a key head, after the first `done`.
__device__ void find_next_scalars(const Arguments& a, const Workspace& workspace, const Place& place,
                                  int key_head, int done, Shared& shared) {
  const int warp = uniform(threadIdx.x / kWarp);
  if (done + warp < a.group)
    find_scalars(a, workspace, place, key_head * a.group + done + warp, shared.scalars[warp]);
}

/// Finds W and P for each value head of a key head. The first heads' scalars must be there.
__device__ void solve(const Arguments& a, const Workspace& workspace, const Place& place, int key_head,
                      Shared& shared) {
  __syncthreads();
  Solver solver(shared, place.chunk.count);
#pragma unroll 1
  for (int i = 0; i < a.group; ++i) {
    __syncthreads();
    if (i > 0 && i % kWarps == 0) {
      find_next_scalars(a, workspace, place, key_head, i, shared);
      __syncthreads();
    }
    const int head = key_head * a.group + i;
    solver.apply_decays(shared.scalars[i % kWarps], workspace.p(place.first_token, head));
    __syncthreads();
    solver.write_w(shared.scalars[i % kWarps], workspace.w(place.first_token, head));
  }
}

// Blocks: x over key heads and then pairs of value heads, y over the room for chunks. They start from its
// end, which the projection has left in L2, and so leave its start there for the scan.
__global__ void __launch_bounds__(kThreads, 4)
    gdn_prepare_kernel(const __grid_constant__ Arguments a, Workspace workspace) {
  const auto [span, index] = find_chunk(a, gridDim.y - 1 - blockIdx.y);
  const Chunk chunk = Chunk::of(span, index);
  const Place place{span, chunk, a.token(span, chunk.begin)};
  pdl_wait();
  if (chunk.count <= 0) return;

  __shared__ Shared shared;
  const int key_head = blockIdx.x;
  const bool solves = key_head < a.key_heads;
  const int first_value_head = (key_head - a.key_heads) * kBlockHeads;
  const int count = solves ? kBlockHeads : min(kBlockHeads, a.value_heads - first_value_head);
  const auto head = [&](int i) { return solves ? Head{i, key_head} : Head{kValue, first_value_head + i}; };
#pragma unroll 1
  for (int i = 0; i < count; ++i) fetch_inputs(a, place, head(i), shared.heads[i], shared.past_inputs[i]);
  if (solves) find_next_scalars(a, workspace, place, key_head, 0, shared);
#pragma unroll 1
  for (int i = 0; i < count; ++i)
    convolve(a, workspace, place, head(i), shared.heads[i], shared.past_inputs[i]);
  if (solves) solve(a, workspace, place, key_head, shared);
}

}  // namespace

void prepare_chunks(const Queue& queue, const Arguments& a, const Workspace& workspace, int room) {
  launch(queue, gdn_prepare_kernel,
         {.blocks = dim3(a.key_heads + ceil_div(a.value_heads, kBlockHeads), room), .threads = kThreads}, a,
         workspace);
}

}  // namespace shunter::cuda::gdn
