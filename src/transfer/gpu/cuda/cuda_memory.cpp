#include <unistd.h>

#include <array>
#include <cctype>
#include <cstring>
#include <thread>

#include "base/integers.h"
#include "device/cuda/driver.h"
#include "transfer/gpu/gpu_memory.h"

namespace shunter::transfer {
namespace {

using cuda::check;
using cuda::OnGpu;

Memory pin(int64_t bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        text("pinning ", bytes, " bytes").c_str());
  std::memset(data, 0, bytes);
  return {data, cudaFreeHost};
}

/// Flags are recycled, because freeing pinned memory waits for every kernel, and one may be spinning.
class FlagPool {
 public:
  uint32_t* take() {
    const std::lock_guard lock(mutex_);
    if (free_.empty()) {
      auto* words = static_cast<uint32_t*>(slabs_.emplace_back(pin(kFlagsInSlab * kSpacing)).get());
      free_.reserve(slabs_.size() * kFlagsInSlab);
      for (int flag = 0; flag < kFlagsInSlab; ++flag) free_.push_back(words + flag * kSpacing / 4);
    }
    uint32_t* word = free_.back();
    free_.pop_back();
    *word = 0;
    return word;
  }

  void give_back(uint32_t* word) {
    const std::lock_guard lock(mutex_);
    free_.push_back(word);
  }

 private:
  static constexpr int kFlagsInSlab = 512;
  static constexpr int kSpacing = 128;  // Bytes between flags: a cache line on the GPU and on any host.

  std::mutex mutex_;
  std::vector<Memory> slabs_;
  std::vector<uint32_t*> free_;
};

class CudaMemory final : public GpuMemory {
 public:
  explicit CudaMemory(int index) : index_(index) {
    const OnGpu on_gpu(index_);
    ordering_ = attribute(cudaDevAttrGPUDirectRDMAWritesOrdering);
    can_flush_ =
        (attribute(cudaDevAttrGPUDirectRDMAFlushWritesOptions) & cudaFlushGPUDirectRDMAWritesOptionHost) != 0;
    int least = 0;
    int greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading the range of priorities");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, greatest), "creating a stream");
  }
  ~CudaMemory() override { cudaStreamDestroy(stream_); }
  CudaMemory(const CudaMemory&) = delete;
  CudaMemory& operator=(const CudaMemory&) = delete;

  [[nodiscard]] std::string pci_address() const override {
    std::array<char, 32> address{};
    check(cudaDeviceGetPCIBusId(address.data(), address.size(), index_), "reading the PCI address");
    for (char& letter : address) letter = static_cast<char>(std::tolower(letter));  // sysfs uses lower case.
    return address.data();
  }

  [[nodiscard]] bool holds(const void* data, int64_t bytes) const override {
    const OnGpu on_gpu(index_);
    const cudaPointerAttributes first = locate(data);
    require<InvalidInput>(first.type != cudaMemoryTypeManaged, "managed memory cannot be registered");
    if (first.type != cudaMemoryTypeDevice) return false;
    require<InvalidInput>(first.device == index_, "the memory is on GPU ", first.device,
                          ", but this engine is for GPU ", index_);

    // For memory from cuMemMap this gives the reserved range, whose end need not be mapped.
    static const auto read = SHUNTER_DRIVER(cuPointerGetAttribute);
    const auto address = reinterpret_cast<CUdeviceptr>(data);
    CUdeviceptr start = 0;
    size_t size = 0;
    require(read(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address) == CUDA_SUCCESS &&
                read(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, address) == CUDA_SUCCESS,
            "CUDA does not know the allocation that holds ", data);
    const auto room = static_cast<int64_t>(start + size - address);
    require<InvalidInput>(bytes <= room, bytes, " bytes at ", data,
                          " run past their allocation, which ends after ", room);
    require<InvalidInput>(
        locate(static_cast<const std::byte*>(data) + bytes - 1).type == cudaMemoryTypeDevice, "the last of ",
        bytes, " bytes at ", data, " is not mapped");
    return true;
  }

  std::optional<DmaBuf> export_dmabuf(void* data, int64_t bytes) override {
    const OnGpu on_gpu(index_);
    static const auto get_handle = SHUNTER_DRIVER(cuMemGetHandleForAddressRange);
    const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));  // The driver exports whole host pages.
    const auto address = reinterpret_cast<CUdeviceptr>(data);
    DmaBuf exported{.offset = address % page};
    const CUresult status =
        get_handle(&exported.fd, address - exported.offset, round_up(exported.offset + bytes, page),
                   CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    if (status != CUDA_SUCCESS) return std::nullopt;
    return exported;
  }

  Memory allocate_pinned(int64_t bytes) override {
    const OnGpu on_gpu(index_);
    return pin(bytes);
  }

  Flag make_flag() override {
    const OnGpu on_gpu(index_);
    uint32_t* word = flags_->take();
    // Under unified addressing, kernels reach pinned memory at its host address.
    return {.host = {word, [pool = flags_](uint32_t* used) { pool->give_back(used); }}, .device = word};
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    const OnGpu on_gpu(index_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "queuing a staging copy");
  }

  void finish_copies(const Deadline& deadline) override {
    const OnGpu on_gpu(index_);
    cudaError_t status = cudaSuccess;
    while ((status = cudaStreamQuery(stream_)) == cudaErrorNotReady) {
      require(!deadline.passed(), "GPU ", index_, " did not finish a staging copy by the deadline");
      std::this_thread::yield();
    }
    check(status, "making a staging copy");
  }

  void flush_nic_writes(Readers readers) override {
    const bool all = readers == Readers::kAllGpus;
    const int enough = all ? cudaGPUDirectRDMAWritesOrderingAllDevices : cudaGPUDirectRDMAWritesOrderingOwner;
    if (ordering_ >= enough || !can_flush_) return;
    const OnGpu on_gpu(index_);
    check(cudaDeviceFlushGPUDirectRDMAWrites(
              cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
              all ? cudaFlushGPUDirectRDMAWritesToAllDevices : cudaFlushGPUDirectRDMAWritesToOwner),
          "flushing a NIC's writes");
  }

 private:
  [[nodiscard]] int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index_), "reading the device's attributes");
    return value;
  }

  static cudaPointerAttributes locate(const void* data) {
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, data), "locating memory");
    return attributes;
  }

  int index_;
  int ordering_ = 0;
  bool can_flush_ = false;
  cudaStream_t stream_ = nullptr;
  std::shared_ptr<FlagPool> flags_ = std::make_shared<FlagPool>();
};

}  // namespace

// Nothing here launches a kernel, so any GPU will do, and not only those that the ops are compiled for.
std::unique_ptr<GpuMemory> open_gpu_memory(int index) {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || index < 0 || index >= count) {
    throw InvalidInput(cuda_obstacle(index));
  }
  return std::make_unique<CudaMemory>(index);
}

}  // namespace shunter::transfer
