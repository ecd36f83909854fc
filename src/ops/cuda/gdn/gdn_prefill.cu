// Gated DeltaNet's prefill: the convolution before the chunked rule, and the norm and conv state after it.

#include "ops/cuda/gdn/gdn_chunks.cuh"

namespace shunter::cuda {
namespace {

using namespace gdn;

constexpr int kWarpTokens = 8;
constexpr int kThreads = kChunk / kWarpTokens * kWarp;

/// This warp's tokens of a chunk.
__device__ Chunk share_of_warp(Chunk chunk) {
  const int skipped = threadIdx.x / kWarp * kWarpTokens;
  return {chunk.begin + skipped, min(chunk.count - skipped, kWarpTokens)};
}

// Blocks: x over query, key and value heads, y over the room for chunks.
__global__ void __launch_bounds__(kThreads) gdn_conv_kernel(Arguments a, Workspace workspace) {
  const auto [span, index] = find_chunk(a, blockIdx.y);
  const Chunk own = share_of_warp(Chunk::of(span, index));
  const int first_token = a.token(span, own.begin);
  const int qkv_head = blockIdx.x;
  const Convolution convolve(a, qkv_head);
  pdl_wait();
  if (own.count <= 0) return;

  uint2 inputs[kPastTaps + kWarpTokens] = {};
#pragma unroll
  for (int i = 0; i < kPastTaps; ++i) {
    const int position = own.begin - kPastTaps + i;
    if (position >= 0) inputs[i] = load_lane(a.input(span, position, qkv_head));
  }
  const Bf16* const first_row = a.in_step(first_token, qkv_head);
  const int64_t stride = a.in_step(first_token + 1, qkv_head) - first_row;
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    if (i < own.count) inputs[kPastTaps + i] = load_lane(first_row + i * stride);
  }
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    const float4 convolved = convolve(inputs + i);
    if (i < own.count) store_lane(workspace.convolved(first_token + i, qkv_head), convolved);
  }
}

/// Gives `row` one vector of each input that the token at position `length` will need.
__device__ void save_conv_state(const Arguments& a, const Span& span, int row, int length, int vector) {
  const int qkv_head = vector / kHeadVectors;
  const int channel = vector % kHeadVectors * Float8::kSize;
  const int first_missing = row == source_row(span) ? start_of(span) : 0;
  for (int position = max(length - kPastTaps, first_missing); position < length; ++position)
    store_16_bytes(a.in_ring(row, position, qkv_head) + channel,
                   load_16_bytes(a.input(span, position, qkv_head) + channel));
}

// Blocks: x over value heads, y over the room for chunks. A span's first chunk also writes its conv state.
__global__ void __launch_bounds__(kThreads) gdn_norm_kernel(Arguments a) {
  static_assert(kThreads >= kParts * kHeadVectors);
  const auto [span, index] = find_chunk(a, blockIdx.y);
  const Chunk own = share_of_warp(Chunk::of(span, index));
  const int first_token = a.token(span, own.begin);
  const int column = blockIdx.x * kDim;
  const float4 norm = a.norm[threadIdx.x % kWarp];
  pdl_wait();
  if (span.length == 0) {
    if (index == 0 && threadIdx.x < kWarp) store_lane(a.out[span.first_token] + column, {});
    return;
  }

  const int vector = blockIdx.x * kThreads + threadIdx.x;
  if (index == 0 && vector < a.qkv_heads() * kHeadVectors) {
    // The snapshot goes first, because it may need what the slot's ring holds now.
    if (span.snapshots.to_row != 0)
      save_conv_state(a, span, span.snapshots.to_row, span.snapshots.to_length, vector);
    save_conv_state(a, span, span.slot, span.length, vector);
  }
  if (own.count <= 0) return;

  uint2 readout[kWarpTokens] = {};
  uint2 gates[kWarpTokens] = {};
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    if (i >= own.count) continue;
    readout[i] = load_lane(a.out[first_token + i] + column);
    gates[i] = load_lane(a.gates[first_token + i] + column);
  }
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    const float4 out = gated_norm(to_f32(readout[i]), gates[i], norm, a.epsilon);
    if (i < own.count) store_lane(a.out[first_token + i] + column, out);
  }
}

}  // namespace

void gdn_prefill(const Queue& queue, const GatedDeltaRule& op, bool /*has_wgmma*/) {
  const Batch& batch = op.batch;
  const auto a = Arguments::of(op, batch.decode_count, extent(batch.spans, 0) - batch.decode_count);
  const Workspace workspace{Strided<float>::of(op.workspace), a.qkv_heads(), a.value_heads};
  const int room = chunk_room(a.span_count, batch.token_count - batch.decode_count * batch.decode_width);
  launch(queue, gdn_conv_kernel, {.blocks = dim3(a.qkv_heads(), room), .threads = kThreads}, a, workspace);
  solve_chunks(queue, a, workspace, room);
  scan_chunks(queue, a, workspace);
  launch(queue, gdn_norm_kernel, {.blocks = dim3(a.value_heads, room), .threads = kThreads}, a);
}

}  // namespace shunter::cuda
