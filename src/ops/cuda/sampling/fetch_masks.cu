#include "ops/cuda/launch/launch.cuh"
#include "ops/sample.h"

namespace shunter::cuda {
namespace {

struct FetchArguments {
  const Span* spans;
  SamplingRow* settings;
  MaskHeader* headers;
  const uint32_t* from;
  uint32_t* to;
  int slot_words;
  int mask_words;
};

constexpr int kFetchThreads = 256;
/// A read of host memory takes microseconds, so each thread has this many under way at once.
constexpr int kReadsInFlight = 20;

// One block a span.
__global__ void __launch_bounds__(kFetchThreads) fetch_masks_kernel(FetchArguments a) {
  SamplingRow& row = a.settings[blockIdx.x];
  const uint32_t wanted = row.mask_ticket;
  pdl_wait();
  if (wanted == 0) return;

  const int slot = a.spans[blockIdx.x].slot;
  __shared__ int count;
  if (threadIdx.x == 0) {
    MaskHeader& header = a.headers[slot];
    uint32_t ticket = 0;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(ticket) : "l"(&header.ticket) : "memory");
    row.mask_count = count = ticket == wanted ? __ldcv(&header.count) : 0;
    if (ticket == wanted) header.fetched = ticket;
  }
  __syncthreads();

  const uint32_t* from = a.from + int64_t{slot} * a.slot_words;
  uint32_t* to = a.to + int64_t{slot} * a.slot_words;
  const int end = count * a.mask_words;
  for (int first = threadIdx.x; first < end; first += kReadsInFlight * kFetchThreads) {
    uint32_t words[kReadsInFlight];
#pragma unroll
    for (int i = 0; i < kReadsInFlight; ++i)
      words[i] = __ldcv(from + min(first + i * kFetchThreads, end - 1));
#pragma unroll
    for (int i = 0; i < kReadsInFlight; ++i) {
      if (first + i * kFetchThreads < end) to[first + i * kFetchThreads] = words[i];
    }
  }
}

}  // namespace

void fetch_masks(const Queue& queue, const FetchMasks& op) {
  launch(queue, fetch_masks_kernel, {.blocks = dim3(extent(op.spans, 0)), .threads = kFetchThreads},
         FetchArguments{.spans = op.spans.data<Span>(),
                        .settings = op.settings.data<SamplingRow>(),
                        .headers = op.headers.data<MaskHeader>(),
                        .from = op.host_masks.data<uint32_t>(),
                        .to = op.masks.data<uint32_t>(),
                        .slot_words = extent(op.masks, 1) * extent(op.masks, 2),
                        .mask_words = extent(op.masks, 2)});
}

}  // namespace shunter::cuda
