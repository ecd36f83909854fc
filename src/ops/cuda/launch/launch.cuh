#pragma once

#include <cuda_runtime.h>

#include <array>
#include <climits>

#include "base/integers.h"
#include "device/cuda/cuda_device.h"
#include "ops/cuda/launch/kernels.h"

// Every kernel uses programmatic dependent launch (PDL): it may start while earlier ones still run. Until it
// calls `pdl_wait` it writes nothing, and reads only what the step does not change: weights, its `Batch`, and
// what earlier steps have cached. The second kernel of a pair may also read the first one's inputs, which
// that one has waited for.
namespace shunter::cuda {

// Every file that launches kernels registers itself, so that all modules can be loaded before any runs.
static __global__ void module_marker() {}
[[maybe_unused]] static const void* const kRegistered =
    module_markers()
        .emplace_back(ModuleMarker{reinterpret_cast<const void*>(module_marker), {__CUDA_ARCH_LIST__}})
        .kernel;

/// Two sizes of a block's shared memory. An SM fits a large block and a small one, but not two large ones. A
/// kernel that wants one block an SM asks for large, or some SMs would get two of its blocks and others none.
inline constexpr int kSmallBlockBytes = (113 << 10) - 256;
inline constexpr int kLargeBlockBytes = (113 << 10) + 256;

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  // Asks for the largest shared-memory carveout. Otherwise an SM uses the rest as L1 cache, and a later
  // kernel's large block has to wait until the SM is idle.
  bool max_carveout = false;
};

template <typename... Parameters, typename... Arguments>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid,
            const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  if (grid.shared_bytes > 0) {
    // The limit belongs to the kernel, not the launch, so every launch asks for the same: all there is.
    constexpr int kSharedBytesOfBlock = 227 * 1024;  // Hopper and Blackwell have the same limit.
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
                                  .numAttrs = grid.max_carveout ? 2U : 1U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

/// One thread for each of `count` items.
inline Grid grid_over(int64_t count, int threads = 256) {
  return {.blocks = static_cast<unsigned>(ceil_div(count, threads)),
          .threads = static_cast<unsigned>(threads)};
}

__device__ inline int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// Waits until all earlier kernels have finished, then lets the next one start its prologue. Letting it start
/// any sooner crowds the SMs, which makes a decode step of 64 tokens 6% slower.
__device__ inline void pdl_wait() {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
}

/// A kernel too short to hide the next one's prologue calls this first. The next kernel must then not assume
/// that the one before this has finished.
__device__ inline void pdl_trigger() { cudaTriggerProgrammaticLaunchCompletion(); }

/// The first read of each 64 bytes of a kernel's `__grid_constant__` arguments misses the constant cache.
/// Each warp makes one such read here, so that they overlap and none is left for after `pdl_wait`.
/// Synchronise the block afterwards, or ptxas gives up its uniform registers.
template <typename Arguments>
__device__ void prefetch_arguments(const Arguments& arguments) {
  constexpr int kWords = sizeof(Arguments) / sizeof(int);
  const int word = min(static_cast<int>(threadIdx.x / 32) * 16, kWords - 1);
  if (reinterpret_cast<const int*>(&arguments)[word] == INT_MIN + 1)
    __nanosleep(0);  // The side effect keeps the read.
}

inline int extent(const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); }

}  // namespace shunter::cuda
