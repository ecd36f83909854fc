// Joins the sequences that attention over latents cut between blocks.

#include "ops/cuda/attention/mla/mla_tasks.cuh"

namespace shunter::cuda {
namespace {

using latent::kTaskRows;
using latent::Partial;

// Blocks: x over spans, y over a span's (token, head). A thread takes four channels.
__global__ void __launch_bounds__(kMlaLatentDim / 4)
    join_kernel(Attention a, const Partial* partials, int blocks) {
  const int share = ceil_div(line_length(a, a.span_count), blocks);
  const Stretch stretch =
      stretch_of(a, a.spans[blockIdx.x], line_length(a, blockIdx.x), blockIdx.y / kTaskRows);
  const int first_block = stretch.begin / share;
  const int last_block = (stretch.end - 1) / share;
  pdl_wait();
  if (first_block == last_block) return;

  const int row = blockIdx.y % kTaskRows;
  Merged merged;
#pragma unroll 4
  for (int block = first_block; block <= last_block; ++block) {
    const Partial& part = partials[2 * block + (block == first_block)];
    merged.add(reinterpret_cast<const float4*>(part.sums[row])[threadIdx.x], part.peak_and_total[row]);
  }
  merged.store(a.out + (int64_t{stretch.span.first_token} * a.heads + blockIdx.y) * kMlaLatentDim +
               4 * threadIdx.x);
}

}  // namespace

int64_t mla_scratch_bytes(int sm_count) { return 2 * sizeof(Partial) * sm_count; }

void mla_combine(const Queue& queue, const Mla& op, const void* scratch) {
  const Attention a = Attention::of(latent::as_gqa(op), kTaskRows);
  launch(queue, join_kernel,
         {.blocks = dim3(a.span_count, op.batch.decode_width * a.heads), .threads = kMlaLatentDim / 4}, a,
         static_cast<const Partial*>(scratch), queue.sm_count);
}

}  // namespace shunter::cuda
