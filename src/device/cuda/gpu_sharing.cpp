#include <cstring>

#include "base/integers.h"
#include "device/cuda/driver.h"
#include "device/sharing.h"

namespace shunter::cuda {
namespace {

static_assert(sizeof(FabricHandle) == sizeof(CUmemFabricHandle));

/// A cuMem allocation and where this process maps it. It undoes as much as was done.
struct Mapping {
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (mapped) unmap(address, bytes);
    if (address != 0) free_address(address, bytes);
    if (handle != 0) release(handle);
  }

  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr address = 0;
  size_t bytes = 0;
  bool mapped = false;
  decltype(cuMemUnmap)* unmap = SHUNTER_DRIVER(cuMemUnmap);
  decltype(cuMemAddressFree)* free_address = SHUNTER_DRIVER(cuMemAddressFree);
  decltype(cuMemRelease)* release = SHUNTER_DRIVER(cuMemRelease);
};

CUmemAllocationHandleType handle_type(Reach reach) {
  return reach == Reach::kHost ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_FABRIC;
}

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
    Shareable shareable{.memory = place(mapping)};
    check(cudaMemsetAsync(shareable.memory.get(), 0, bytes, cudaStreamPerThread), "clearing new memory");
    check(cudaStreamSynchronize(cudaStreamPerThread), "clearing new memory");

    int descriptor = -1;
    void* exported = reach == Reach::kHost ? static_cast<void*>(&descriptor) : shareable.fabric.data();
    check(SHUNTER_DRIVER(cuMemExportToShareableHandle)(exported, mapping->handle, handle_type(reach), 0),
          "exporting memory");
    shareable.descriptor = Descriptor(descriptor);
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
    // The driver takes a descriptor by value, and a fabric handle by address.
    return import(reinterpret_cast<void*>(static_cast<intptr_t>(descriptor.number())), bytes, Reach::kHost);
  }

  std::shared_ptr<void> map_fabric(const FabricHandle& handle, int64_t bytes) override {
    FabricHandle copy = handle;
    return import(copy.data(), bytes, Reach::kFabric);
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

  std::shared_ptr<void> import(void* handle, int64_t bytes, Reach reach) {
    const OnGpu on_gpu(gpu_);
    const auto mapping = std::make_shared<Mapping>();
    mapping->bytes = whole_pages(bytes, properties(reach));
    check(SHUNTER_DRIVER(cuMemImportFromShareableHandle)(&mapping->handle, handle, handle_type(reach)),
          "importing another rank's memory");
    return place(mapping);
  }

  [[nodiscard]] std::shared_ptr<void> place(const std::shared_ptr<Mapping>& mapping) const {
    check(SHUNTER_DRIVER(cuMemAddressReserve)(&mapping->address, mapping->bytes, 0, 0, 0),
          "reserving addresses");
    check(SHUNTER_DRIVER(cuMemMap)(mapping->address, mapping->bytes, 0, mapping->handle, 0),
          "mapping memory");
    mapping->mapped = true;
    const CUmemAccessDesc access{.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu_},
                                 .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(SHUNTER_DRIVER(cuMemSetAccess)(mapping->address, mapping->bytes, &access, 1),
          text("giving GPU ", gpu_, " access to mapped memory").c_str());
    return {mapping, reinterpret_cast<void*>(mapping->address)};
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
