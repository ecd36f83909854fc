#pragma once

#include "ops/cuda/gdn/gdn_chunks.cuh"

// The shared memory of the scan, and the warps that move chunks into and out of it. A block has one consumer
// for each half of a head that it takes.
namespace shunter::cuda::gdn {

inline constexpr int kScanStages = 3;
inline constexpr int kOutputStages = 2;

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
  Tile outputs[kOutputStages][kConsumers];
  ScanDecays decays[kScanStages];
  Pipeline<kScanStages> pipe;
  Pipeline<kOutputStages> output_pipe;

  __device__ void init() {
    // Each of the producer's lanes arrives twice: for its tile, and for its decays.
    pipe.init(2 * kWarp, kConsumers * kWarpgroup / kWarp);
    output_pipe.init(kConsumers * kWarpgroup, 1);
  }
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

/// A warp writes out the chunks that pass through one stage of the outputs, and tells the norm of each. That
/// takes a fence, which lasts about as long as the consumers take for a chunk.
template <int kConsumers>
__device__ void store_chunks(const Arguments& a, const Workspace& workspace, const Span& span, int head,
                             int first_half, int stage, ScanShared<kConsumers>& shared,
                             volatile int* abort_flag) {
  constexpr int kVectorsAtOnce = 4;
  const int lane = threadIdx.x % kWarp;
  for (int index = stage;; index += kOutputStages) {
    const Chunk chunk = Chunk::of(span, index);
    if (chunk.count <= 0) return;
    const int token = a.token(span, chunk.begin);
    shared.output_pipe.consumer_wait(index, abort_flag);
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const auto* const from = reinterpret_cast<const uint4*>(&shared.outputs[stage][consumer]);
      uint4* const to = workspace.readout(token, head, first_half + consumer);
#pragma unroll 1
      for (int first = lane; first < kChunk * kRowVectors; first += kVectorsAtOnce * kWarp) {
        uint4 vectors[kVectorsAtOnce];
#pragma unroll
        for (int i = 0; i < kVectorsAtOnce; ++i) vectors[i] = from[first + i * kWarp];
#pragma unroll
        for (int i = 0; i < kVectorsAtOnce; ++i) {
          if (first + i * kWarp < chunk.count * kRowVectors) to[first + i * kWarp] = vectors[i];
        }
      }
    }
    shared.output_pipe.consumer_release(index);
    __syncwarp();
    if (lane == 0) {
      asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(workspace.written_halves(token, head)),
                   "n"(kConsumers)
                   : "memory");
    }
  }
}

}  // namespace shunter::cuda::gdn
