// The all-reduce's kernels. One shot is one kernel, from the experts' weighted sum to the norm. Before two
// shots the terms are written by a kernel of their own, whose grid is not tied to the lanes.

#include "comm/all_reduce/cuda/kernels.h"
#include "comm/all_reduce/cuda/rows.cuh"
#include "comm/all_reduce/protocol/lane.h"
#include "device/cuda/cuda_device.h"

namespace shunter::comm::kernels {
namespace {

using cuda::check;

constexpr int kStagingThreads = 256;
static_assert(RowThreads::kMost == cuda::kMostRowThreads);

template <int kVectors, ReduceForm kForm>
__global__ void __launch_bounds__(RowThreads::kMost, kVectors == 1 ? 2 : 1)
    reduce_kernel(const __grid_constant__ ReducePlan plan, const __grid_constant__ ReduceCall call) {
  cudaGridDependencySynchronize();
  const ThreadGroup threads{static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)};
  Lane lane(threads, plan, call, static_cast<int>(blockIdx.x));
  const ReduceRows<kVectors, kForm == ReduceForm::kMulticast> rows(plan, call);
  if constexpr (kForm == ReduceForm::kOneShot) {
    lane.one_shot(rows);
  } else {
    lane.two_shot(rows);
  }
}

// Writes this rank's terms to the buffer. The grid's x is the token, and its y a run of columns.
__global__ void __launch_bounds__(kStagingThreads) stage_kernel(Partial partial, int hidden, Bf16* buffer) {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  const int64_t token = blockIdx.x;
  const int column = column_of(static_cast<int>(blockIdx.y));
  if (column < hidden)
    cuda::store_16_bytes(buffer + token * hidden + column, term_of(partial, hidden, token, column));
}

template <ReduceForm kForm>
auto kernel_for(int vectors) {
  return vectors == 1   ? reduce_kernel<1, kForm>
         : vectors == 2 ? reduce_kernel<2, kForm>
                        : reduce_kernel<4, kForm>;
}

}  // namespace

void load_reduce() { cuda::load_module_of(reinterpret_cast<const void*>(stage_kernel)); }

void launch(const ReducePlan& plan, const ReduceCall& call, cudaStream_t stream) {
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{.stream = stream, .attrs = &overlap, .numAttrs = 1};
  if (call.needs_staging(plan)) {
    config.gridDim = dim3(call.partial.tokens, ceil_div(plan.hidden, kStagingThreads * Float8::kSize));
    config.blockDim = kStagingThreads;
    auto* buffer = reinterpret_cast<Bf16*>(plan.buffer.in(plan.heap()));
    check(cudaLaunchKernelEx(&config, stage_kernel, call.partial, plan.hidden, buffer), "launching a kernel");
  }
  const RowThreads row(plan.hidden);
  config.gridDim = call.lanes(plan);
  config.blockDim = row.threads;
  const auto kernel = call.form == ReduceForm::kOneShot   ? kernel_for<ReduceForm::kOneShot>(row.vectors)
                      : call.form == ReduceForm::kTwoShot ? kernel_for<ReduceForm::kTwoShot>(row.vectors)
                                                          : kernel_for<ReduceForm::kMulticast>(row.vectors);
  check(cudaLaunchKernelEx(&config, kernel, plan, call), "launching a kernel");
}

}  // namespace shunter::comm::kernels
