// The delta rule for spans of any length: the convolution before the chunks' products, and the norm and the
// rings after them.

#include "ops/cuda/gdn/gdn_chunks.cuh"

namespace shunter::cuda {
namespace delta {
namespace {

constexpr int kWarpTokens = 8;
constexpr int kThreads = kChunk / kWarpTokens * kWarp;

/// This warp's tokens of a chunk.
__device__ Chunk share_of_warp(Chunk chunk) {
  const int skipped = threadIdx.x / kWarp * kWarpTokens;
  return {chunk.begin + skipped, min(chunk.count - skipped, kWarpTokens)};
}

// Blocks: x over bands, y over the room for chunks.
__global__ void __launch_bounds__(kThreads) convolve_kernel(Arguments a, Workspace workspace) {
  const auto [span, index] = find_chunk(a, blockIdx.y);
  const Chunk own = share_of_warp(Chunk::of(span, index));
  const int first_token = a.token(span, own.begin);
  const int band = blockIdx.x;
  const Convolution convolve(a, band);
  pdl_wait();
  if (own.count <= 0) return;

  uint2 inputs[kPastTaps + kWarpTokens] = {};
#pragma unroll
  for (int i = 0; i < kPastTaps; ++i) {
    const int position = own.begin - kPastTaps + i;
    if (position >= 0) inputs[i] = load_lane(a.input(span, position, band));
  }
  const Bf16* const first_row = a.in_step(first_token, band);
  const int64_t stride = a.in_step(first_token + 1, band) - first_row;
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    if (i < own.count) inputs[kPastTaps + i] = load_lane(first_row + i * stride);
  }
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    const float4 convolved = convolve(inputs + i);
    if (i < own.count) store_lane(workspace.convolved(first_token + i, band), convolved);
  }
}

/// Gives `row` one vector of each input that the token at position `length` will need.
__device__ void keep_inputs(const Arguments& a, const Span& span, int row, int length, int vector) {
  const int band = vector / kBandVectors;
  const int channel = vector % kBandVectors * Float8::kSize;
  const int first_missing = row == source_row(span) ? start_of(span) : 0;
  for (int position = max(length - kPastTaps, first_missing); position < length; ++position)
    store_16_bytes(a.in_ring(row, position, band) + channel,
                   load_16_bytes(a.input(span, position, band) + channel));
}

// Blocks: x over value heads, y over the room for chunks. Those of a span's first chunk also write its rings.
__global__ void __launch_bounds__(kThreads) finish_kernel(Arguments a) {
  static_assert(kThreads >= kParts * kBandVectors);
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
  if (index == 0 && vector < a.bands() * kBandVectors) {
    // The snapshot goes first, because it may need what the slot's ring holds now.
    if (span.snapshots.to_row != 0)
      keep_inputs(a, span, span.snapshots.to_row, span.snapshots.to_length, vector);
    keep_inputs(a, span, span.slot, span.length, vector);
  }
  if (own.count <= 0) return;

  uint2 recalled[kWarpTokens] = {};
  uint2 gates[kWarpTokens] = {};
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    if (i >= own.count) continue;
    recalled[i] = load_lane(a.out[first_token + i] + column);
    gates[i] = load_lane(a.gates[first_token + i] + column);
  }
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    const float4 out = gated_norm(widen(recalled[i]), gates[i], norm, a.epsilon);
    if (i < own.count) store_lane(a.out[first_token + i] + column, out);
  }
}

}  // namespace
}  // namespace delta

void gdn_prefill(const Queue& queue, const GatedDeltaRule& op) {
  const Batch& batch = op.batch;
  const auto a = delta::Arguments::of(op, batch.decode_count, extent(batch.spans, 0) - batch.decode_count);
  const delta::Workspace workspace{delta::Strided<float>::of(op.workspace), a.bands(), a.value_heads};
  const int room =
      delta::chunk_room(a.span_count, batch.token_count - batch.decode_count * batch.decode_width);
  launch(queue, delta::convolve_kernel, {.blocks = dim3(a.bands(), room), .threads = delta::kThreads}, a,
         workspace);
  delta::solve_chunks(queue, a, workspace, room);
  delta::scan_chunks(queue, a, workspace);
  launch(queue, delta::finish_kernel, {.blocks = dim3(a.value_heads, room), .threads = delta::kThreads}, a);
}

}  // namespace shunter::cuda
