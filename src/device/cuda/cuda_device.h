#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "base/check.h"
#include "device/cuda/architecture.h"
#include "device/cuda/green_context.h"
#include "device/device.h"

// What the CUDA ops need to know of a CUDA device and its streams.
namespace shunter::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // This clears an error that is not sticky.
  throw Error(text("CUDA failed while ", action, ": ", cudaGetErrorString(status)));
}

/// Loads, on the current GPU, every kernel of the file that holds `kernel`. Loading one at its first launch
/// would wait for all that are running, and one of those may be waiting for this rank.
void load_module_of(const void* kernel);

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index, GpuShare share = {});

  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::kCuda; }
  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] int processors() const override { return sm_count_; }
  [[nodiscard]] MemoryUse memory() const override;
  Memory allocate(int64_t bytes) override;
  Memory allocate_host(int64_t bytes) override;
  std::unique_ptr<Stream> create_stream() override;

  [[nodiscard]] Architecture architecture() const { return architecture_; }
  /// Whether the device is a green context on part of a GPU, where kernels cannot use thread block clusters.
  [[nodiscard]] bool is_shared() const { return share_.has_value(); }
  /// Points the calling thread's CUDA calls at this device.
  void make_current() const { check(cudaSetDevice(index_), "selecting the device"); }
  [[nodiscard]] cudaStream_t create_native_stream() const;

 private:
  int index_;
  int sm_count_ = 0;
  Architecture architecture_;
  std::string name_;
  std::optional<GreenContext> share_;
};

class CudaStream final : public Stream {
 public:
  explicit CudaStream(CudaDevice& device);
  ~CudaStream() override;
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;

  void copy(void* to, const void* from, int64_t bytes) override;
  void zero(void* to, int64_t bytes) override;
  void signal(uint32_t* word, uint32_t value) override;
  std::unique_ptr<Event> create_event() override;
  std::function<void()> capture(std::function<void()> work) override;
  [[nodiscard]] void* native_handle() const override { return handle(); }

  /// This also makes the stream's device current.
  [[nodiscard]] cudaStream_t handle() const {
    device_.make_current();
    return handle_;
  }
  /// A kernel whose wait times out sets this word. It is never cleared, and events report it as an error.
  [[nodiscard]] volatile int* abort_flag() const { return static_cast<int*>(abort_flag_.get()); }

 private:
  CudaDevice& device_;
  Memory abort_flag_;
  cudaStream_t handle_ = nullptr;
};

}  // namespace shunter::cuda
