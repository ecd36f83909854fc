// Copies a chunk of cached context from its pages to consecutive rows, ready to be expanded, and turns
// lists of cache rows into masks of the chunk's keys.

#include "ops/cuda/attention/attention.cuh"
#include "ops/mla.h"

namespace shunter::cuda {
namespace {

constexpr int kGatherWarps = 8;

struct GatherArguments {
  const Span* spans;
  const int* pages;
  int first_key;
  const void* cached_latents;
  const Bf16* cached_rope_keys;
  Bf16* latents;
  Bf16* rope_keys;
};

// A warp takes a row, and a lane 16 channels of its latent.
template <bool kFp8>
__global__ void mla_gather_kernel(GatherArguments a) {
  static_assert(kMlaLatentDim == 16 * kWarp);
  pdl_wait();
  const int lane = threadIdx.x % kWarp;
  const int64_t row = blockIdx.x * kGatherWarps + threadIdx.x / kWarp;
  const Span* span = a.spans;
  int position = a.first_key + row;
  for (; position >= round_up(span->length, kContextAlignment); ++span)
    position -= round_up(span->length, kContextAlignment);

  const bool has_rope = lane < kMlaRopeDim / Float8::kSize;
  uint4 latent[2] = {};
  uint4 rope_key = {};
  if (position < span->length) {
    const int64_t from =
        int64_t{a.pages[span->first_page + position / kPageTokens]} * kPageTokens + position % kPageTokens;
    if (has_rope) rope_key = load_16_bytes(a.cached_rope_keys + from * kMlaRopeDim + lane * Float8::kSize);
    const uint4* cached =
        static_cast<const uint4*>(a.cached_latents) + (from * kWarp + lane) * (kFp8 ? 1 : 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) latent[half] = kFp8 ? bf16_half_of(*cached, half) : cached[half];
  }
  if (has_rope) store_16_bytes(a.rope_keys + row * kMlaRopeDim + lane * Float8::kSize, rope_key);
#pragma unroll
  for (int half = 0; half < 2; ++half)
    store_16_bytes(a.latents + row * kMlaLatentDim + lane * 16 + half * Float8::kSize, latent[half]);
}

constexpr int kMaskThreads = kMostChunkRows / kPageTokens;

struct MaskArguments {
  const Span* spans;
  int span_count;
  int skipped_tokens;
  const int* pages;
  int first_key;
  int chunk_rows;
  const int* rows;
  int64_t stride;
  const int* counts;
  uint4* masks;
};

/// A hash table in shared memory, from the number of a page to its place in the chunk.
class PagePlaces {
 public:
  __device__ void clear() {
    for (int slot = threadIdx.x; slot < kSlots; slot += kMaskThreads) pages_[slot] = -1;
  }

  __device__ void insert(int page, int place) {
    uint32_t slot = hash(page);
    while (atomicCAS(&pages_[slot], -1, page) != -1) slot = (slot + 1) % kSlots;
    places_[slot] = place;
  }

  /// -1 if the page is not there.
  __device__ int find(int page) const {
    for (uint32_t slot = hash(page); pages_[slot] != -1; slot = (slot + 1) % kSlots) {
      if (pages_[slot] == page) return places_[slot];
    }
    return -1;
  }

 private:
  static constexpr int kSlots = 4 * kMaskThreads;

  __device__ static uint32_t hash(uint32_t page) { return __umulhi(page * 0x9E3779B1U, kSlots); }

  int pages_[kSlots];
  int places_[kSlots];
};

// A block takes a token.
__global__ void __launch_bounds__(kMaskThreads) mla_masks_kernel(MaskArguments a) {
  __shared__ PagePlaces places;
  __shared__ uint4 tiles[kMostChunkRows / kContextAlignment];
  const int token = blockIdx.x;
  int index = 0;
  for (int end = a.span_count; end - index > 1;) {
    const int middle = (index + end) / 2;
    (a.spans[middle].first_token - a.skipped_tokens <= token ? index : end) = middle;
  }
  const Span& span = a.spans[index];
  const int first_key = index == 0 ? a.first_key : 0;
  const int keys = min(span.length - first_key, a.chunk_rows);
  const bool has_tile = static_cast<int>(threadIdx.x) * kContextAlignment < keys;
  places.clear();
  if (has_tile) tiles[threadIdx.x] = {};
  __syncthreads();
  if (static_cast<int>(threadIdx.x) * kPageTokens < keys)
    places.insert(a.pages[span.first_page + first_key / kPageTokens + threadIdx.x], threadIdx.x);
  __syncthreads();
  pdl_wait();

  const int count = a.counts[token];
#pragma unroll 4
  for (int item = threadIdx.x; item < count; item += kMaskThreads) {
    const uint32_t row = a.rows[token * a.stride + item];
    const int page_place = places.find(row / kPageTokens);
    if (page_place < 0) continue;
    const MaskBit place = MaskBit::of(page_place * kPageTokens + row % kPageTokens);
    atomicOr(&tiles[place.tile].x + place.word, 1U << place.bit);
  }
  __syncthreads();
  if (has_tile) a.masks[threadIdx.x * gridDim.x + token] = tiles[threadIdx.x];
}

void write_masks(const Queue& queue, const GatherLatents& op) {
  require(op.chunk.rows <= kMostChunkRows, "a chunk of ", op.chunk.rows, " rows is too long for masks");
  const Batch& batch = op.chunk.batch;
  launch(queue, mla_masks_kernel, {.blocks = dim3(extent(op.masks, 1)), .threads = kMaskThreads},
         MaskArguments{.spans = batch.spans.data<Span>(),
                       .span_count = batch.span_count(),
                       .skipped_tokens = batch.skipped_tokens,
                       .pages = batch.pages.data<int>(),
                       .first_key = op.chunk.first_key,
                       .chunk_rows = op.chunk.rows,
                       .rows = op.chosen_rows.data<int>(),
                       .stride = op.chosen_rows.stride(0),
                       .counts = op.chosen_counts.data<int>(),
                       .masks = op.masks.data<uint4>()});
}

}  // namespace

void gather_latents(const Queue& queue, const GatherLatents& op) {
  if (op.masks) write_masks(queue, op);
  launch(queue, op.cache.latents.dtype() == DType::kFP8 ? mla_gather_kernel<true> : mla_gather_kernel<false>,
         {.blocks = dim3(op.chunk.rows / kGatherWarps), .threads = kGatherWarps * kWarp},
         GatherArguments{.spans = op.chunk.batch.spans.data<Span>(),
                         .pages = op.chunk.batch.pages.data<int>(),
                         .first_key = op.chunk.first_key,
                         .cached_latents = op.cache.latents.data(),
                         .cached_rope_keys = op.cache.rope_keys.data<Bf16>(),
                         .latents = op.latents.data<Bf16>(),
                         .rope_keys = op.rope_keys.data<Bf16>()});
}

}  // namespace shunter::cuda
