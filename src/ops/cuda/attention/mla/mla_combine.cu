// Combines the split-KV partials of MLA decode.

#include "ops/cuda/attention/mla/mla_tasks.cuh"

namespace shunter::cuda {
namespace {

using namespace mla_tasks;

// Blocks: x over spans, y over a span's (token, head). A thread takes four channels.
__global__ void __launch_bounds__(kMlaLatentDim / 4)
    mla_combine_kernel(Attention a, const Partial* partials, int blocks) {
  const int share = ceil_div(total_pages(a, a.span_count), blocks);
  const PageRange range =
      range_of(a, a.spans[blockIdx.x], total_pages(a, blockIdx.x), blockIdx.y / kTaskRows);
  const int first_block = range.begin / share;
  const int last_block = (range.end - 1) / share;
  pdl_wait();
  if (first_block == last_block) return;

  const int row = blockIdx.y % kTaskRows;
  Combined combined;
#pragma unroll 4
  for (int block = first_block; block <= last_block; ++block) {
    const Partial& part = partials[2 * block + (block == first_block)];
    combined.add(reinterpret_cast<const float4*>(part.sums[row])[threadIdx.x], part.peak_and_total[row]);
  }
  combined.store(a.out + (int64_t{range.span.first_token} * a.heads + blockIdx.y) * kMlaLatentDim +
                 4 * threadIdx.x);
}

}  // namespace

int64_t mla_scratch_bytes(int sm_count) { return 2 * sizeof(Partial) * sm_count; }

void mla_combine(const Queue& queue, const Mla& op, const void* scratch) {
  const Attention a = Attention::of(as_gqa(op), kTaskRows);
  launch(queue, mla_combine_kernel,
         {.blocks = dim3(a.span_count, op.batch.decode_width * a.heads), .threads = kMlaLatentDim / 4}, a,
         static_cast<const Partial*>(scratch), queue.sm_count);
}

}  // namespace shunter::cuda
