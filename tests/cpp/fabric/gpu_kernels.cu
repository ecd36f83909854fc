#include "device/cuda/cuda_device.h"
#include "gpu_kernels.h"

namespace shunter::transfer {
namespace {

constexpr int kThreads = 1024;

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ uint32_t acquire(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ void release(uint32_t* word, uint32_t value) {
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

__global__ void compute_layer(uint32_t* cache, int layer_words, uint32_t* progress) {
  const uint32_t layer = acquire(progress);
  for (int i = threadIdx.x; i < layer_words; i += kThreads)
    cache[layer * layer_words + i] = word_of(layer, i);
  __syncthreads();
  if (threadIdx.x == 0) release(progress, layer + 1);
}

__global__ void wait_and_copy(Wait wait) {
  bool released = false;
  if (threadIdx.x == 0) {
    release(wait.state, kWaiting);
    const uint64_t end = nanoseconds() + static_cast<uint64_t>(wait.seconds * 1e9);
    while (!released && nanoseconds() < end) released = acquire(wait.flag) != 0;
    release(wait.state, released ? kReleased : kGaveUp);
  }
  if (!__syncthreads_or(released)) return;
  for (int i = threadIdx.x; i < wait.words; i += kThreads) wait.to[i] = wait.from[i];
}

cudaStream_t handle_of(Stream& stream) { return static_cast<cuda::CudaStream&>(stream).handle(); }

}  // namespace

void compute_next_layer(Stream& stream, uint32_t* cache, int layer_words, uint32_t* progress) {
  compute_layer<<<1, kThreads, 0, handle_of(stream)>>>(cache, layer_words, progress);
  cuda::check(cudaGetLastError(), "launching a layer");
}

void copy_once_released(Stream& stream, const Wait& wait) {
  wait_and_copy<<<1, kThreads, 0, handle_of(stream)>>>(wait);
  cuda::check(cudaGetLastError(), "launching the waiting kernel");
}

}  // namespace shunter::transfer
