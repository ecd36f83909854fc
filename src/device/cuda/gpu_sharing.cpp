#include "base/integers.h"
#include "device/cuda/mapping.h"

namespace shunter::cuda {
namespace {

class GpuAllocator final : public SharedAllocator {
 public:
  explicit GpuAllocator(int gpu) : gpu_(gpu) {}

  Shareable allocate(int64_t bytes, Reach reach) override {
    const OnGpu on_gpu(gpu_);
    if (reach == Reach::kProcess) return {.memory = CudaDevice(gpu_).allocate(bytes)};

    const auto mapping = std::make_shared<Mapping>();
    const CUmemAllocationProp wanted = properties(reach);
    mapping->bytes = whole_pages(bytes, wanted);
    check(SHUNTER_DRIVER(cuMemCreate)(&mapping->handle, mapping->bytes, &wanted, 0),
          text("allocating ", bytes >> 20, " MiB for other ranks to map").c_str());
    Shareable shareable{.memory = {mapping, mapping->place(gpu_)}};
    check(cudaMemsetAsync(shareable.memory.get(), 0, bytes, cudaStreamPerThread), "clearing new memory");
    check(cudaStreamSynchronize(cudaStreamPerThread), "clearing new memory");

    mapping->export_to(shareable, reach);
    return shareable;
  }

  void admit(const void* memory) override {
    const OnGpu on_gpu(gpu_);
    cudaPointerAttributes owner{};
    check(cudaPointerGetAttributes(&owner, memory), "locating another rank's memory");
    if (owner.device == gpu_) return;
    const cudaError_t status = cudaDeviceEnablePeerAccess(owner.device, 0);
    cudaGetLastError();
    if (status == cudaErrorPeerAccessAlreadyEnabled) return;
    check(status, text("giving GPU ", gpu_, " access to GPU ", owner.device).c_str());
  }

  std::shared_ptr<void> map(const Descriptor& descriptor, int64_t bytes) override {
    return import(descriptor, bytes, Reach::kHost);
  }

  std::shared_ptr<void> map_fabric(const FabricHandle& handle, int64_t bytes) override {
    return import(handle, bytes, Reach::kFabric);
  }

  bool is_freed(const FabricHandle& handle) override {
    const OnGpu on_gpu(gpu_);
    Mapping imported;
    FabricHandle argument = handle;
    const CUresult result = SHUNTER_DRIVER(cuMemImportFromShareableHandle)(&imported.handle, argument.data(),
                                                                           CU_MEM_HANDLE_TYPE_FABRIC);
    return result == CUDA_ERROR_INVALID_HANDLE || result == CUDA_ERROR_INVALID_VALUE;
  }

 private:
  [[nodiscard]] CUmemAllocationProp properties(Reach reach) const {
    CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                   .requestedHandleTypes = handle_type(reach),
                                   .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu_}};
    int for_nics = 0;
    check(SHUNTER_DRIVER(cuDeviceGetAttribute)(
              &for_nics, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, gpu_),
          "reading the device's attributes");
    properties.allocFlags.gpuDirectRDMACapable = for_nics;
    return properties;
  }

  static size_t whole_pages(int64_t bytes, const CUmemAllocationProp& properties) {
    size_t page = 0;
    check(SHUNTER_DRIVER(cuMemGetAllocationGranularity)(&page, &properties,
                                                        CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "reading the page size");
    return round_up(static_cast<size_t>(bytes), page);
  }

  std::shared_ptr<void> import(const auto& handle, int64_t bytes, Reach reach) {
    const OnGpu on_gpu(gpu_);
    const auto mapping = std::make_shared<Mapping>();
    mapping->bytes = whole_pages(bytes, properties(reach));
    mapping->import(handle);
    return {mapping, mapping->place(gpu_)};
  }

  int gpu_;
};

class PinnedAllocator final : public SharedAllocator {
 public:
  explicit PinnedAllocator(int gpu) : gpu_(gpu) {}

  Shareable allocate(int64_t bytes, Reach reach) override {
    Shareable shareable = pages_->allocate(bytes, reach);
    shareable.memory = pin(shareable.memory, bytes);
    return shareable;
  }

  std::shared_ptr<void> map(const Descriptor& descriptor, int64_t bytes) override {
    return pin(pages_->map(descriptor, bytes), bytes);
  }

 private:
  [[nodiscard]] std::shared_ptr<void> pin(const std::shared_ptr<void>& pages, int64_t bytes) const {
    const OnGpu on_gpu(gpu_);
    check(cudaHostRegister(pages.get(), bytes, cudaHostRegisterPortable | cudaHostRegisterMapped),
          text("pinning ", bytes, " bytes").c_str());
    std::shared_ptr<void> pinned(pages.get(), [pages](void* data) { cudaHostUnregister(data); });
    void* for_kernels = nullptr;
    check(cudaHostGetDevicePointer(&for_kernels, pages.get(), 0), "mapping pinned memory");
    require(for_kernels == pages.get(), "GPU ", gpu_, " cannot reach pinned memory at its host address");
    return pinned;
  }

  int gpu_;
  std::unique_ptr<SharedAllocator> pages_ = shared_host_memory();
};

}  // namespace

std::unique_ptr<SharedAllocator> shared_gpu_memory(int gpu) { return std::make_unique<GpuAllocator>(gpu); }
std::unique_ptr<SharedAllocator> shared_pinned_memory(int gpu) {
  return std::make_unique<PinnedAllocator>(gpu);
}

}  // namespace shunter::cuda
