#pragma once

#include "ops/cuda/gdn/gdn_chunks.cuh"

// The scan of Gated DeltaNet's prefill, in the notation of `Workspace`. A producer warp loads a span's
// chunks, and a consumer warpgroup takes 64 rows of one head's S through them. Those rows stay in registers
// and are the left side of every product, so tokens run along the columns:
//   errors  = V^T - S K^T exp(g)
//   deltas  = errors W^T
//   outputs = S Q^T exp(g) + deltas P^T
//   S       = S exp(last g) + deltas exp(last g - g) K
//
// `Products` multiplies for one kind of GPU. Its sums are laid out as WGMMA's are, and its left sides are
// operands of 16 columns each. A product may run on after its call:
//   times_transposed<kAdds>(sums, left, tiles)  sums (+)= left tiles^T
//   add_times(sums, left, tiles)                sums += left tiles
//   wait<kLater>(sums)                          waits for the product that kLater others have followed
//   finish_reads()                              keeps a stage's release behind the loads of products waited
//   for
namespace shunter::cuda::gdn {

inline constexpr int kScanStages = 3;
inline constexpr int kChunkSums = kChunk / 2;  // A thread's share of 64 rows with a column for each token.
inline constexpr int kMatrixSums = kDim / 2;

/// Rows past the chunk's end are zero.
template <int kConsumers>
struct ScanTiles {
  Tile keys[kHeadTiles];
  Tile queries[kHeadTiles];
  Tile w[1];
  Tile p[1];
  Tile values[kConsumers];
};

/// As in `Workspace::decays`. Entries past the chunk's end repeat the last token's.
struct ScanDecays {
  alignas(8) float from_start[kChunk];
  alignas(8) float to_end[kChunk];
};

template <int kConsumers>
struct ScanShared {
  ScanTiles<kConsumers> tiles[kScanStages];
  Tile staging[kConsumers];
  ScanDecays decays[kScanStages];
  Pipeline<kScanStages> pipe;
};

/// The producer warp's loop. Each of its first lanes copies one tile.
template <int kConsumers>
__device__ void load_chunks(const Arguments& a, const Workspace& workspace, const Span& span, int head,
                            int first_half, ScanShared<kConsumers>& shared, volatile int* abort_flag) {
  constexpr int kTiles = sizeof(ScanTiles<kConsumers>) / sizeof(Tile);
  const int lane = threadIdx.x % kWarp;
  const uint4* const plane = lane < 2   ? workspace.convolved(0, a.qkv_head(kKey, head / a.group), lane)
                             : lane < 4 ? workspace.convolved(0, a.qkv_head(kQuery, head / a.group), lane - 2)
                             : lane < 5 ? workspace.w(0, head)
                             : lane < 6
                                 ? workspace.p(0, head)
                                 : workspace.convolved(0, a.qkv_head(kValue, head), first_half + lane - 6);
  for (int index = 0;; ++index) {
    const Chunk chunk = Chunk::of(span, index);
    if (chunk.count <= 0) return;
    const int token = a.token(span, chunk.begin);
    Mbarrier& full = shared.pipe.producer_acquire(index, abort_flag);
    Tile* const tiles = shared.tiles[shared.pipe.stage(index)].keys;
    if (chunk.count < kChunk) {
      for (int i = chunk.count * kRowVectors + lane; i < kChunk * kRowVectors; i += kWarp) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) reinterpret_cast<uint4*>(tiles + tile)[i] = {};
      }
      fence_proxy_async();
    }
    const int bytes = lane < kTiles ? chunk.count * kTileRowBytes : 0;
    full.arrive_expect_tx(bytes);
    if (lane < kTiles) tma_load_1d(tiles + lane, plane + token * kRowVectors, bytes, full);
    ScanDecays& decays = shared.decays[shared.pipe.stage(index)];
#pragma unroll
    for (int row = lane; row < kChunk; row += kWarp) {
      const float2* const from = workspace.decays(token + min(row, chunk.count - 1), head);
      cp_async(shared_address(&decays.from_start[row]), &from->x);
      cp_async(shared_address(&decays.to_end[row]), &from->y);
    }
    full.arrive_after_copies();
  }
}

/// The column of a thread's sum `i`.
__device__ inline int column_of_sum(int i) { return i / 4 * 8 + Fragment::column(0, i); }

/// Rounds sums to BF16, as the left side of a product.
template <int kCount>
__device__ void to_operands(const float (&sums)[kCount], uint4 (&operands)[kCount / 8]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    operands[i / 8] = {pack_bf16(sums[i], sums[i + 1]), pack_bf16(sums[i + 2], sums[i + 3]),
                       pack_bf16(sums[i + 4], sums[i + 5]), pack_bf16(sums[i + 6], sums[i + 7])};
  }
}

/// A warp's 16 rows of S.
struct MatrixRows {
  int first_row;
  float sums[kMatrixSums] = {};

  __device__ void load(const float* matrix) {
#pragma unroll
    for (int i = 0; i < kMatrixSums; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(matrix + row(i) * kDim + column_of_sum(i));
      sums[i] = pair.x;
      sums[i + 1] = pair.y;
    }
  }

  __device__ void store(float* matrix) const {
#pragma unroll
    for (int i = 0; i < kMatrixSums; i += 2)
      *reinterpret_cast<float2*>(matrix + row(i) * kDim + column_of_sum(i)) = {sums[i], sums[i + 1]};
  }

  __device__ void replay(const Pending& pending) {
#pragma unroll 1
    for (int index = 0; index < pending.count; ++index) {
      const Update& update = pending.updates[index];
      const auto* const key = reinterpret_cast<const float*>(update.key);
      const auto* const delta = reinterpret_cast<const float*>(update.delta);
#pragma unroll
      for (int i = 0; i < kMatrixSums; ++i)
        sums[i] = fmaf(delta[row(i)], key[column_of_sum(i)], update.decay * sums[i]);
    }
  }

  __device__ int row(int i) const { return first_row + Fragment::row(i % 4); }
};

/// A warp's 16 channels of a chunk's S q.
struct Readout {
  uint4 blocks[kTokenBlocks] = {};
  uint4* rows = nullptr;  // In the workspace.
  int count = 0;

  // They are transposed through the warp's own columns of `staging`, in three parts that are called in order.
  __device__ void stage(Tile& staging, int warp) const {
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) staging.store_transposed(block, warp, blocks[block]);
    __syncwarp();
  }

  __device__ void reload(Tile& staging, int warp) {
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block)
      blocks[block] = staging.vector(row(block), vector(warp));
  }

  __device__ void store(int warp) const {
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      if (row(block) < count) rows[row(block) * kRowVectors + vector(warp)] = blocks[block];
    }
  }

  __device__ static int row(int block) { return block * kBlock + threadIdx.x % kBlock; }
  __device__ static int vector(int warp) { return 2 * warp + threadIdx.x % kWarp / kBlock; }
};

/// A consumer warpgroup. The products for errors, deltas and S each wait for the one before, chunk after
/// chunk. So that chain goes first, and the outputs are worked on while it runs.
template <typename Products, int kConsumers>
class Consumer {
 public:
  __device__ Consumer(const Arguments& a, const Workspace& workspace, const Span& span, int head, int half,
                      ScanShared<kConsumers>& shared, volatile int* abort_flag)
      : a_(a),
        workspace_(workspace),
        span_(span),
        shared_(shared),
        abort_flag_(abort_flag),
        head_(head),
        half_(half),
        warp_(uniform(threadIdx.x / kWarp % kTokenBlocks)),
        matrix_{half * kChunk + warp_ * kBlock} {}

  __device__ void run() {
    if (start_of(span_) > 0) matrix_.load(a_.matrix(source_row(span_), head_));
    if (continues_slot(span_)) matrix_.replay(a_.pending(span_.slot, head_));
    find_deltas<true>(0);
    int index = 0;
    for (; Chunk::of(span_, index + 1).count > 0; ++index) {
      add_deltas(index);
      find_deltas<false>(index + 1);
    }
    add_deltas(index);
    Products::template wait<0>(matrix_.sums);
    Readout readout = take_outputs<0>(index);
    readout.stage(staging(), warp_);
    readout.reload(staging(), warp_);
    readout.store(warp_);
    save_snapshot(index);
    matrix_.store(a_.matrix(span_.slot, head_));
  }

 private:
  /// Finds a chunk's deltas and starts its outputs, while it finishes the chunk before. No product runs on.
  template <bool kIsFirst>
  __device__ void find_deltas(int index) {
    ScanTiles<kConsumers>& tiles = shared_.tiles[shared_.pipe.stage(index)];
    const ScanDecays& decays = shared_.decays[shared_.pipe.stage(index)];
    shared_.pipe.consumer_wait(index, abort_flag_);
    const float whole_decay = decays.from_start[kChunk - 1];
    uint4 operands[kTokenBlocks];
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block)
      operands[block] = tiles.values[half_ % kConsumers].transposed_operand(block, warp_);
    float from_start[kChunkSums];
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) from_start[i] = decays.from_start[column_of_sum(i)];

    if constexpr (!kIsFirst) Products::template wait<1>(matrix_.sums);
    uint4 state[kChannelBlocks];
    to_operands(matrix_.sums, state);
    float errors[kChunkSums];
    Products::template times_transposed<false>(errors, state, tiles.keys);
    Readout readout;
    if constexpr (!kIsFirst) {
      readout = take_outputs<1>(index - 1);
      readout.stage(staging(), warp_);
      save_snapshot(index - 1);
    }
    for (float& sum : matrix_.sums) sum *= whole_decay;
    Products::template times_transposed<false>(outputs_, state, tiles.queries);

    Products::template wait<1>(errors);
    float corrected[kChunkSums];
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) {
      const float2 values = to_f32(word_of(operands[i / 8], i % 8 / 2));
      corrected[i] = (i % 2 == 0 ? values.x : values.y) - from_start[i] * errors[i];
    }
    to_operands(corrected, operands);
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) to_end_[i] = decays.to_end[column_of_sum(i)];
    if constexpr (!kIsFirst) readout.reload(staging(), warp_);
    Products::template times_transposed<false>(deltas_, operands, tiles.w);

    Products::template wait<1>(outputs_);
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) outputs_[i] *= from_start[i];
    if constexpr (!kIsFirst) readout.store(warp_);
    Products::template wait<0>(deltas_);
  }

  /// Starts to add the deltas to S, and then to the outputs.
  __device__ void add_deltas(int index) {
    ScanTiles<kConsumers>& tiles = shared_.tiles[shared_.pipe.stage(index)];
    float decayed[kChunkSums];
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) decayed[i] = deltas_[i] * to_end_[i];
    uint4 lasting[kTokenBlocks];
    to_operands(decayed, lasting);
    Products::add_times(matrix_.sums, lasting, tiles.keys);
    uint4 operands[kTokenBlocks];
    to_operands(deltas_, operands);
    Products::template times_transposed<true>(outputs_, operands, tiles.p);
  }

  /// Waits for a chunk's last product, which kLater others have followed, and gives up its stage.
  template <int kLater>
  __device__ Readout take_outputs(int index) {
    Products::template wait<kLater>(outputs_);
    const Chunk chunk = Chunk::of(span_, index);
    Readout readout{.rows = workspace_.readout(a_.token(span_, chunk.begin), head_, half_),
                    .count = chunk.count};
    to_operands(outputs_, readout.blocks);
    Products::finish_reads();
    shared_.pipe.consumer_release(index);
    return readout;
  }

  __device__ void save_snapshot(int index) const {
    const Chunk chunk = Chunk::of(span_, index);
    if (span_.snapshots.to_row != 0 && chunk.begin + chunk.count == span_.snapshots.to_length)
      matrix_.store(a_.matrix(span_.snapshots.to_row, head_));
  }

  __device__ Tile& staging() const { return shared_.staging[half_ % kConsumers]; }

  const Arguments& a_;
  const Workspace& workspace_;
  const Span& span_;
  ScanShared<kConsumers>& shared_;
  volatile int* abort_flag_;
  int head_;
  int half_;
  int warp_;
  MatrixRows matrix_;
  float deltas_[kChunkSums];
  float outputs_[kChunkSums];
  float to_end_[kChunkSums];
};

// Blocks: x over value heads, or over their halves if a block has one consumer; y over spans.
template <typename Products, int kConsumers>
__global__ void __launch_bounds__((kConsumers + 1) * kWarpgroup, 1)
    gdn_scan_kernel(const __grid_constant__ Arguments a, Workspace workspace, volatile int* abort_flag) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<ScanShared<kConsumers>*>(memory);
  const Span span = a.spans[blockIdx.y];
  const int head = blockIdx.x * kConsumers / kHeadTiles;
  const int first_half = blockIdx.x * kConsumers % kHeadTiles;
  // Each of the producer's lanes arrives twice: for its tile, and for its decays.
  if (threadIdx.x == 0) shared.pipe.init(2 * kWarp, kConsumers * kTokenBlocks);
  __syncthreads();
  pdl_wait();
  if (span.length == 0) return;

  if (const int warpgroup = warpgroup_index(); warpgroup == kConsumers) {
    if constexpr (kConsumers > 1) shrink_registers<40>();
    if (threadIdx.x % kWarpgroup < kWarp)
      load_chunks(a, workspace, span, head, first_half, shared, abort_flag);
  } else {
    if constexpr (kConsumers > 1) grow_registers<232>();
    Consumer<Products, kConsumers>(a, workspace, span, head, first_half + warpgroup, shared, abort_flag)
        .run();
  }
}

/// Half a head is faster than a whole one, but loads nearly as much. So it is for when SMs would be idle.
template <typename Products>
void launch_scan(const Queue& queue, const Arguments& a, const Workspace& workspace) {
  const auto run = [&]<int kConsumers>() {
    launch(queue, gdn_scan_kernel<Products, kConsumers>,
           {.blocks = dim3(a.value_heads * kHeadTiles / kConsumers, a.span_count),
            .threads = (kConsumers + 1) * kWarpgroup,
            .shared_bytes = sizeof(ScanShared<kConsumers>)},
           a, workspace, queue.abort_flag);
  };
  if (a.value_heads * kHeadTiles * a.span_count <= queue.sm_count) {
    run.template operator()<1>();
  } else {
    run.template operator()<kHeadTiles>();
  }
}

}  // namespace shunter::cuda::gdn
