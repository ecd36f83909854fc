// Gated DeltaNet's prefill: its three kernels in order, and the last of them, which is the gated norm.

#include "device/cuda/built_for.h"
#include "ops/cuda/gdn/gdn_chunks.cuh"

namespace shunter::cuda {
namespace {

using namespace gdn;

constexpr int kThreads = 256;
constexpr int kTokensAtOnce = kThreads / kHeadVectors;
constexpr int kRounds = kChunk / kTokensAtOnce;

/// Gives `row` one vector of each input that the token at position `length` will need.
__device__ void save_conv_state(const Arguments& a, const Span& span, int row, int length, int vector) {
  const int qkv_head = vector / kHeadVectors;
  const int channel = vector % kHeadVectors * Float8::kSize;
  const int first_missing = row == source_row(span) ? start_of(span) : 0;
  const int part = min(qkv_head / a.key_heads, int{kValue});
  for (int position = max(length - kPastTaps, first_missing); position < length; ++position) {
    const int entry = position % a.ring_size;
    const Bf16* const from = position < start_of(span) ? a.in_ring(source_row(span), entry, qkv_head)
                                                       : a.inputs[part][a.token(span, position)] +
                                                             (qkv_head - a.qkv_head(part, 0)) * kDim;
    store_16_bytes(a.in_ring(row, entry, qkv_head) + channel, load_16_bytes(from + channel));
  }
}

/// Half a warp has a head, with eight channels in each lane.
__device__ Float8 gated_norm(Float8 readout, const Float8& gates, const Float8& weights, float epsilon) {
  float squares = 0;
  for (const float value : readout.at) squares = fmaf(value, value, squares);
  const float factor = norm_factor(lanes_sum<kHeadVectors>(squares) / kDim + epsilon);
#pragma unroll
  for (int i = 0; i < Float8::kSize; ++i) readout.at[i] *= factor * weights.at[i] * silu(gates.at[i]);
  return readout;
}

/// Whole warps call it. Lanes without a token store nothing.
__device__ void store_output(const Arguments& a, bool has_token, int token, int column,
                             const Float8& values) {
  if (a.fp8_out.scales != nullptr) {
    a.fp8_out.store(token, has_token ? column : a.fp8_out.width, values);
  } else if (has_token) {
    store_rounded(a.out[token] + column, values);
  }
}

/// Waits until the scan has written a chunk's S q. It gives up as `Mbarrier::wait` does.
__device__ void wait_for_scan(const int* written_halves, volatile int* abort_flag) {
  // The flag is in host memory, which is too slow to read on an ordinary wait.
  constexpr int64_t kOrdinaryWaitNs = 2'000'000;
  constexpr int64_t kDeadlineNs = 20'000'000'000;
  const auto nanoseconds = [] {
    int64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  };
  const auto is_written = [&] {
    int halves;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(halves) : "l"(written_halves) : "memory");
    return halves == kHeadTiles;
  };
  if (is_written()) return;
  for (const int64_t start = nanoseconds(); !is_written(); __nanosleep(200)) {
    const int64_t waited = nanoseconds() - start;
    if (waited > kDeadlineNs) *abort_flag = 1;
    if (waited > kOrdinaryWaitNs && *abort_flag != 0) return;
  }
}

// Blocks: x over value heads, y over the room for chunks. A span's first chunk also writes its conv state,
// and drops the pending updates that the scan has applied.
//
// It follows the scan chunk by chunk, on the SMs that the scan leaves idle. It starts only when all the
// scan's blocks have passed their PDL wait, so it cannot keep one from running, and all earlier kernels have
// finished.
__global__ void __launch_bounds__(kThreads)
    gdn_norm_kernel(const __grid_constant__ Arguments a, Workspace workspace, volatile int* abort_flag) {
  static_assert(kThreads >= kParts * kHeadVectors);
  const auto [span, index] = find_chunk(a, blockIdx.y);
  const Chunk chunk = Chunk::of(span, index);
  const int first_token = a.token(span, chunk.begin);
  const int head = blockIdx.x;
  const int first_row = threadIdx.x / kHeadVectors;
  const int vector = threadIdx.x % kHeadVectors;
  const int column = head * kDim + vector * Float8::kSize;
  const Float8 weights = load8(reinterpret_cast<const float*>(a.norm) + vector * Float8::kSize);
  // One block waits for the whole scan, so that this kernel cannot end before the states are written.
  blockIdx.x == 0 && blockIdx.y == gridDim.y - 1 ? pdl_wait() : pdl_trigger();
  if (span.length == 0) {
    if (index == 0) store_output(a, first_row == 0, span.first_token, column, {});
    return;
  }
  if (chunk.count <= 0) return;

  if (const int input = head * kThreads + threadIdx.x; index == 0 && input < a.qkv_heads() * kHeadVectors) {
    // The snapshots go first, because they may need what the slot's ring holds now.
#pragma unroll
    for (const SnapshotTarget& to : span.snapshots.to) {
      if (to.row != 0) save_conv_state(a, span, to.row, to.length, input);
    }
    save_conv_state(a, span, span.slot, span.length, input);
  }

  const auto loaded_row = [&](int i) { return min(i * kTokensAtOnce + first_row, chunk.count - 1); };
  uint4 gates[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) gates[i] = stream_16_bytes(a.gates[first_token + loaded_row(i)] + column);
  if (threadIdx.x == 0) {
    wait_for_scan(workspace.written_halves(first_token, head), abort_flag);
    if (index == 0) {
      a.pending(span.slot, head).folded = span.length;
#pragma unroll
      for (const SnapshotTarget& to : span.snapshots.to) {
        if (to.row != 0) a.pending(to.row, head).folded = to.length;
      }
    }
  }
  __syncthreads();

  const uint4* const tile = workspace.readout(first_token, head, vector / kRowVectors);
  uint4 readout[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i)
    readout[i] = __ldcg(tile + swizzled(loaded_row(i), vector % kRowVectors) / sizeof(uint4));
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int row = i * kTokensAtOnce + first_row;
    store_output(a, row < chunk.count, first_token + row, column,
                 gated_norm(unpack(readout[i]), unpack(gates[i]), weights, a.epsilon));
  }
}

void scan(const Queue& queue, const Arguments& a, const Workspace& workspace, bool has_wgmma) {
  if constexpr (kBuiltForHopper) {
    if (has_wgmma) return scan_chunks(queue, a, workspace);
  }
  scan_chunks_portable(queue, a, workspace);
}

}  // namespace

void gdn_prefill(const Queue& queue, const GatedDeltaRule& op, bool has_wgmma) {
  const Batch& batch = op.batch;
  const auto a = Arguments::of(op, batch.decode_count, extent(batch.spans, 0) - batch.decode_count);
  const Workspace workspace{op.workspace.data<uint4>(), extent(op.workspace, 0), a.qkv_heads(),
                            a.value_heads};
  const int room = chunk_room(a.span_count, batch.token_count - batch.decode_count * batch.decode_width);
  prepare_chunks(queue, a, workspace, room);
  scan(queue, a, workspace, has_wgmma);
  launch(queue, gdn_norm_kernel, {.blocks = dim3(a.value_heads, room), .threads = kThreads}, a, workspace,
         queue.abort_flag);
}

}  // namespace shunter::cuda
