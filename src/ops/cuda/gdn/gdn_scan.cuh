#pragma once

#include "ops/cuda/gdn/gdn_scan_stages.cuh"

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
//   finish_reads()                              keeps a stage's release behind the products' loads
namespace shunter::cuda::gdn {

inline constexpr int kChunkSums = kChunk / 2;  // A thread's share of 64 rows with a column for each token.
inline constexpr int kMatrixSums = kDim / 2;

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

  __device__ void replay(const Pending& pending, int start) {
#pragma unroll 1
    for (int index = 0; index < start - pending.folded; ++index) {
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

/// A consumer warpgroup. The products for errors, deltas and S each wait for the one before, chunk after
/// chunk. So that chain goes first, and the outputs are worked on while it runs.
template <typename Products, int kConsumers>
class Consumer {
 public:
  __device__ Consumer(const Arguments& a, const Span& span, int head, int half,
                      ScanShared<kConsumers>& shared, volatile int* abort_flag)
      : a_(a),
        span_(span),
        snapshot_(a.spans[blockIdx.y].snapshots.to[threadIdx.x % kMostSnapshots]),
        shared_(shared),
        abort_flag_(abort_flag),
        head_(head),
        half_(half),
        warp_(uniform(threadIdx.x / kWarp % kTokenBlocks)),
        matrix_{half * kChunk + warp_ * kBlock} {}

  __device__ void run() {
    if (start_of(span_) > 0) {
      matrix_.load(a_.matrix(source_row(span_), head_));
      matrix_.replay(a_.pending(source_row(span_), head_), start_of(span_));
    }
    find_deltas<true>(0);
    int index = 0;
    for (; Chunk::of(span_, index + 1).count > 0; ++index) {
      add_deltas(index);
      find_deltas<false>(index + 1);
    }
    add_deltas(index);
    Products::template wait<0>(matrix_.sums);
    uint4 outputs[kTokenBlocks];
    take_outputs<0>(index, outputs);
    hand_over(index, outputs, shared_.output_pipe.producer_acquire(index, abort_flag_));
    save_snapshot(index);
    matrix_.store(a_.matrix(span_.slot, head_));
  }

 private:
  /// Finds a chunk's deltas and starts its outputs, while it finishes the chunk before. All products have
  /// finished when it returns.
  template <bool kIsFirst>
  __device__ void find_deltas(int index) {
    ScanTiles<kConsumers>& tiles = shared_.tiles[shared_.pipe.stage(index)];
    const ScanDecays& decays = shared_.decays[shared_.pipe.stage(index)];
    Mbarrier* const handed_over =
        kIsFirst ? nullptr : &shared_.output_pipe.producer_acquire(index - 1, abort_flag_);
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
    uint4 last_outputs[kTokenBlocks];
    if constexpr (!kIsFirst) {
      take_outputs<1>(index - 1, last_outputs);
      save_snapshot(index - 1);
    }
    for (float& sum : matrix_.sums) sum *= whole_decay;
    Products::template times_transposed<false>(outputs_, state, tiles.queries);
    if constexpr (!kIsFirst) hand_over(index - 1, last_outputs, *handed_over);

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
    Products::template times_transposed<false>(deltas_, operands, tiles.w);

    Products::template wait<1>(outputs_);
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) outputs_[i] *= from_start[i];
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
  __device__ void take_outputs(int index, uint4 (&outputs)[kTokenBlocks]) {
    Products::template wait<kLater>(outputs_);
    to_operands(outputs_, outputs);
    Products::finish_reads();
    shared_.pipe.consumer_release(index);
  }

  /// Transposes a chunk's outputs into their stage, which must have been acquired.
  __device__ void hand_over(int index, const uint4 (&outputs)[kTokenBlocks], Mbarrier& full) const {
    Tile& tile = shared_.outputs[shared_.output_pipe.stage(index)][half_ % kConsumers];
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) tile.store_transposed(block, warp_, outputs[block]);
    full.arrive();
  }

  __device__ void save_snapshot(int index) const {
    const Chunk chunk = Chunk::of(span_, index);
    const int row =
        __reduce_max_sync(kAllLanes, snapshot_.length == chunk.begin + chunk.count ? snapshot_.row : 0);
    if (row != 0) matrix_.store(a_.matrix(row, head_));
  }

  const Arguments& a_;
  const Span& span_;
  SnapshotTarget snapshot_;  // Each lane has one of the span's, which saves registers.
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
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  pdl_wait();
  if (span.length == 0) return;

  if (const int warpgroup = warpgroup_index(); warpgroup == kConsumers) {
    if constexpr (kConsumers > 1) shrink_registers<40>();
    const int warp = uniform(threadIdx.x % kWarpgroup / kWarp);
    if (warp < kOutputStages) {
      store_chunks(a, workspace, span, head, first_half, warp, shared, abort_flag);
    } else if (warp == kOutputStages) {
      load_chunks(a, workspace, span, head, first_half, shared, abort_flag);
    }
  } else {
    if constexpr (kConsumers > 1) grow_registers<232>();
    Consumer<Products, kConsumers>(a, span, head, first_half + warpgroup, shared, abort_flag).run();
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
