// Copies a chunk of cached context from its pages to consecutive rows, ready to be expanded.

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

}  // namespace

void gather_latents(const Queue& queue, const GatherLatents& op) {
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
