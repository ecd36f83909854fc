#pragma once

#include <cuda_runtime.h>

#include <array>
#include <climits>

#include "base/integers.h"
#include "device/cuda/cuda_device.h"
#include "ops/cuda/launch/kernels.h"

// Every kernel is a programmatic dependent launch: it may start while earlier ones still run. Until it has
// called `pdl_wait` it writes nothing, and reads only what the step does not change: weights and its
// `Batch`. The second kernel of a pair may also read the first one's inputs, which that has awaited.
namespace shunter::cuda {

// Every file that launches kernels signs up, so that all of them can be loaded before any runs.
static __global__ void module_marker() {}
[[maybe_unused]] static const void* const kSignedUp =
    module_markers()
        .emplace_back(ModuleMarker{reinterpret_cast<const void*>(module_marker), {__CUDA_ARCH_LIST__}})
        .kernel;

/// Shared memory of a block. A large one fits on an SM beside a small one, but not beside its like. A kernel
/// that wants one block an SM needs that: the GPU would otherwise give two to some SMs and none to others.
inline constexpr int kSmallBlockBytes = (113 << 10) - 256;
inline constexpr int kLargeBlockBytes = (113 << 10) + 256;

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  // Left to itself, an SM keeps as L1 cache what this kernel does not need as shared memory, and a later
  // kernel's large block has to wait until it is idle.
  bool leaves_room = false;
};

template <typename... Parameters, typename... Arguments>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid,
            const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  if (grid.shared_bytes > 0) {
    // The limit belongs to the kernel, not the launch, so every launch asks for the same: all there is.
    constexpr int kSharedBytesOfBlock = 227 * 1024;  // On Hopper and on Blackwell.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    if (grid.shared_bytes > attributes.maxDynamicSharedSizeBytes) {
      const int most = kSharedBytesOfBlock - static_cast<int>(attributes.sharedSizeBytes);
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
            "raising a kernel's shared memory");
    }
  }
  std::array<cudaLaunchAttribute, 2> options{{{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                              {.id = cudaLaunchAttributePreferredSharedMemoryCarveout}}};
  options[0].val.programmaticStreamSerializationAllowed = 1;
  options[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = queue.stream,
                                  .attrs = options.data(),
                                  .numAttrs = grid.leaves_room ? 2U : 1U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

/// One thread for each of `count` items.
inline Grid grid_over(int64_t count, int threads = 256) {
  return {.blocks = static_cast<unsigned>(ceil_div(count, threads)),
          .threads = static_cast<unsigned>(threads)};
}

__device__ inline int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// Waits until all earlier kernels have finished, then lets the next one start its preamble. Letting it
/// start any sooner crowds the SMs: a decode step of 64 took 6% longer.
__device__ inline void pdl_wait() {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
}

/// At the start of a brief kernel, which would not otherwise hide the next one's preamble. That kernel must
/// not count on the one before this having finished.
__device__ inline void pdl_trigger() { cudaTriggerProgrammaticLaunchCompletion(); }

/// The first read of each 64 bytes of a kernel's `__grid_constant__` arguments goes to memory. Here each warp
/// takes such a read, so that they overlap, and none is left for after `pdl_wait`.
/// Synchronise the block after it, or the assembler gives up its uniform registers.
template <typename Arguments>
__device__ void touch(const Arguments& arguments) {
  constexpr int kWords = sizeof(Arguments) / sizeof(int);
  const int word = min(static_cast<int>(threadIdx.x / 32) * 16, kWords - 1);
  if (reinterpret_cast<const int*>(&arguments)[word] == INT_MIN + 1)
    __nanosleep(0);  // So that the read stays.
}

/// A tensor axis as kernels take it.
inline int extent(const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); }

}  // namespace shunter::cuda
