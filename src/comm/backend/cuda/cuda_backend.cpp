#include <algorithm>
#include <cstdio>
#include <mutex>

#include "comm/all_reduce/cuda/kernels.h"
#include "comm/backend/backend.h"
#include "comm/expert_parallel/cuda/kernels.h"
#include "device/cuda/driver.h"

namespace shunter::comm {
namespace {

using cuda::check;
using cuda::OnGpu;

class CudaBackend final : public Backend {
 public:
  CudaBackend(int gpu, int sms) : gpu_(gpu) {
    const OnGpu on_gpu(gpu_);
    const cuda::CudaDevice device(gpu_);
    sms_ = sms > 0 ? std::min(sms, device.processors()) : device.processors();
    copies_.reset(device.create_native_stream(), cudaStreamDestroy);
    kernels::load();
    kernels::load_reduce();
    clock_ = host_->allocate(sizeof(int64_t), Reach::kProcess).memory;
  }

  SharedAllocator& device_memory() override { return *device_; }
  SharedAllocator& host_memory() override { return *host_; }

  HostWrittenWords allocate_words(int64_t count) override {
    try {
      return cuda::gdrcopy_words(gpu_, count);
    } catch (const Error& error) {
      static std::once_flag said;
      std::call_once(said, [&] {
        std::fprintf(stderr, "shunter: kernels poll pinned host memory, for want of GDRCopy (%s)\n",
                     error.what());
      });
    }
    const auto words = std::static_pointer_cast<uint64_t>(host_->allocate(8 * count, Reach::kProcess).memory);
    return {.host = words, .device = words.get()};
  }

  void read(void* to, const void* from, int64_t bytes) override { copy(to, from, bytes); }
  void write(void* to, const void* from, int64_t bytes) override { copy(to, from, bytes); }

  void run(const Plan& plan, const Stage& stage, int serial, StreamHandle stream) override {
    const OnGpu on_gpu(gpu_);
    kernels::launch(plan, stage, serial, sms_, static_cast<cudaStream_t>(stream));
  }

  void reduce(const ReducePlan& plan, const ReduceCall& call, StreamHandle stream) override {
    const OnGpu on_gpu(gpu_);
    kernels::launch(plan, call, static_cast<cudaStream_t>(stream));
  }

  [[nodiscard]] int reduce_lanes(int hidden) const override {
    return sms_ * RowThreads(hidden).blocks_on_sm();
  }

  std::unique_ptr<Multicast> open_multicast(int members, Reach reach) override {
    return cuda::open_multicast(gpu_, members, reach);
  }

  void wait_for(StreamHandle stream) override {
    const OnGpu on_gpu(gpu_);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for the exchange's stream");
  }

  void wait_for_all() override {
    const OnGpu on_gpu(gpu_);
    check(cudaDeviceSynchronize(), "waiting for the exchange's kernels");
  }

  /// The host sees a reading about a microsecond after the GPU took it, so the smallest difference is the
  /// best.
  int64_t clock_offset_ns(StreamHandle stream) override {
    const OnGpu on_gpu(gpu_);
    const std::lock_guard lock(clock_mutex_);
    auto* reading = static_cast<int64_t*>(clock_.get());
    int64_t offset = INT64_MAX;
    for (int attempt = 0; attempt < 8; ++attempt) {
      std::atomic_ref(*reading).store(0);
      kernels::read_clock(reading, static_cast<cudaStream_t>(stream));
      for (const Deadline brief(Seconds(1e-3)); std::atomic_ref(*reading).load() == 0 && !brief.passed();) {
      }
      if (std::atomic_ref(*reading).load() == 0) wait_for(stream);
      offset = std::min(offset, now_ns() - std::atomic_ref(*reading).load());
    }
    return offset;
  }

 private:
  void copy(void* to, const void* from, int64_t bytes) {
    const OnGpu on_gpu(gpu_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, copies_.get()), "copying the exchange's state");
    check(cudaStreamSynchronize(copies_.get()), "copying the exchange's state");
  }

  int gpu_;
  int sms_ = 0;
  std::unique_ptr<SharedAllocator> device_ = cuda::shared_gpu_memory(gpu_);
  std::unique_ptr<SharedAllocator> host_ = cuda::shared_pinned_memory(gpu_);
  std::shared_ptr<CUstream_st> copies_;
  std::mutex clock_mutex_;
  std::shared_ptr<void> clock_;
};

}  // namespace

std::unique_ptr<Backend> cuda_backend(int gpu, int sms) {
  const std::string obstacle = cuda_obstacle(gpu);
  require<InvalidInput>(obstacle.empty(), obstacle);
  return std::make_unique<CudaBackend>(gpu, sms);
}

}  // namespace shunter::comm
