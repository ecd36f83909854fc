#include <algorithm>

#include "device/cuda/driver.h"
#include "device/cuda/hung_gpu.h"
#include "device/host_copier.h"

namespace shunter::cuda {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kLoadsInFlight = 8;  // For each thread.
/// A block copies at most this much, so that it soon leaves its SM to the model's kernels.
constexpr int64_t kTileBytes = kCopyThreads * kLoadsInFlight * sizeof(uint4);
constexpr int kTilesInLaunch = 16384;

// A block copies one tile. `tiles` is in pinned host memory.
__global__ void __launch_bounds__(kCopyThreads) copy_tiles_kernel(const CopyRun* tiles) {
  __shared__ uint64_t words[sizeof(CopyRun) / sizeof(uint64_t)];
  if (threadIdx.x < sizeof(words) / sizeof(uint64_t))
    words[threadIdx.x] = __ldcv(reinterpret_cast<const uint64_t*>(tiles + blockIdx.x) + threadIdx.x);
  __syncthreads();
  CopyRun tile;
  memcpy(&tile, words, sizeof(tile));
  const auto bits =
      reinterpret_cast<uintptr_t>(tile.to) | reinterpret_cast<uintptr_t>(tile.from) | tile.bytes;
  if (bits % sizeof(uint4) != 0) {
    for (int64_t byte = threadIdx.x; byte < tile.bytes; byte += kCopyThreads) tile.to[byte] = tile.from[byte];
    return;
  }
  const auto units = static_cast<int>(tile.bytes / sizeof(uint4));
  const int first = static_cast<int>(threadIdx.x);
  uint4 loaded[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i)
    loaded[i] = __ldcs(reinterpret_cast<const uint4*>(tile.from) + min(first + i * kCopyThreads, units - 1));
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    if (first + i * kCopyThreads < units)
      __stcs(reinterpret_cast<uint4*>(tile.to) + first + i * kCopyThreads, loaded[i]);
  }
}

class GpuHostCopier final : public HostCopier {
 public:
  explicit GpuHostCopier(Device& device)
      : stream_(device.create_stream()),
        event_(stream_->create_event()),
        tiles_(device.allocate_host(kTilesInLaunch * sizeof(CopyRun))) {
    load_module_of(reinterpret_cast<const void*>(copy_tiles_kernel));
  }

  void copy_runs(std::span<const CopyRun> runs, const Deadline& deadline) override {
    auto* tiles = static_cast<CopyRun*>(tiles_.get());
    int count = 0;
    for (const CopyRun& run : runs) {
      for (int64_t done = 0; done < run.bytes; done += kTileBytes) {
        if (count == kTilesInLaunch) {
          launch(count);
          count = 0;
          event_->record();
          event_->wait(deadline);
        }
        tiles[count++] = {run.to + done, run.from + done, std::min(kTileBytes, run.bytes - done)};
      }
    }
    if (count > 0) launch(count);
  }

  void copy_rows(const RowCopy& copy) override {
    if (copy.rows == 1 || (copy.to_stride == copy.row_bytes && copy.from_stride == copy.row_bytes))
      return stream_->copy(copy.to, copy.from, copy.rows * copy.row_bytes);
    check(cudaMemcpy2DAsync(copy.to, copy.to_stride, copy.from, copy.from_stride, copy.row_bytes, copy.rows,
                            cudaMemcpyDefault, handle()),
          "queuing a copy of rows");
  }

  Event& event() override { return *event_; }

 private:
  [[nodiscard]] cudaStream_t handle() const { return static_cast<cudaStream_t>(stream_->native_handle()); }

  void launch(int tiles) {
    const cudaLaunchConfig_t config{.gridDim = dim3(tiles), .blockDim = kCopyThreads, .stream = handle()};
    check(cudaLaunchKernelEx(&config, copy_tiles_kernel, static_cast<const CopyRun*>(tiles_.get())),
          "launching a copy of pages");
  }

  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Event> event_;
  Memory tiles_;
};

}  // namespace

std::unique_ptr<HostCopier> gpu_host_copier(Device& device) {
  return std::make_unique<GpuHostCopier>(device);
}

Memory pin_host_memory(int gpu, void* data, int64_t bytes) {
  const OnGpu on_gpu(gpu);
  check(cudaHostRegister(data, bytes, cudaHostRegisterPortable), "pinning host memory");
  return {data, [gpu](void* pinned) {
            // A thread that has chosen no GPU would otherwise make a context on the first one.
            if (!has_hung_gpu() && cudaSetDevice(gpu) == cudaSuccess) cudaHostUnregister(pinned);
          }};
}

int nearest_numa_node(int gpu) {
  int node = -1;
  check(cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, gpu), "reading the device's attributes");
  return node;
}

}  // namespace shunter::cuda
