#include "device/cuda/mapping.h"
#include "device/multicast.h"

namespace shunter::cuda {
namespace {

class GpuMulticast final : public Multicast {
 public:
  GpuMulticast(int gpu, int members, Reach reach) : gpu_(gpu), members_(members), reach_(reach) {
    const OnGpu on_gpu(gpu_);
    int supported = 0;
    check(SHUNTER_DRIVER(cuDeviceGetAttribute)(&supported, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, gpu_),
          "reading the device's attributes");
    require(supported != 0, "GPU ", gpu_, " does not support it");
    const CUmulticastObjectProp smallest = properties(1);
    check(SHUNTER_DRIVER(cuMulticastGetGranularity)(&page_, &smallest, CU_MULTICAST_GRANULARITY_MINIMUM),
          "reading the multicast page size");
  }

  ~GpuMulticast() override {
    if (bound_) unbind_(object_.handle, gpu_, 0, object_.bytes);
  }

  [[nodiscard]] int64_t page_bytes() const override { return static_cast<int64_t>(page_); }

  Shareable create(int64_t bytes) override {
    const OnGpu on_gpu(gpu_);
    const CUmulticastObjectProp wanted = properties(bytes);
    check(SHUNTER_DRIVER(cuMulticastCreate)(&object_.handle, &wanted), "creating a multicast object");
    Shareable created;
    object_.export_to(created, reach_);
    return created;
  }

  void join(const Shareable& created, int64_t bytes) override {
    const OnGpu on_gpu(gpu_);
    object_.bytes = bytes;
    if (object_.handle == 0)
      reach_ == Reach::kHost ? object_.import(created.descriptor) : object_.import(created.fabric);
    check(SHUNTER_DRIVER(cuMulticastAddDevice)(object_.handle, gpu_), "adding a GPU to a multicast object");
  }

  std::byte* bind(void* memory) override {
    const OnGpu on_gpu(gpu_);
    check(SHUNTER_DRIVER(cuMemRetainAllocationHandle)(&memory_.handle, memory), "finding memory to bind");
    check(SHUNTER_DRIVER(cuMulticastBindMem)(object_.handle, 0, memory_.handle, 0, object_.bytes, 0),
          "binding memory to a multicast object");
    bound_ = true;
    return static_cast<std::byte*>(object_.place(gpu_, page_));
  }

 private:
  [[nodiscard]] CUmulticastObjectProp properties(int64_t bytes) const {
    return {.numDevices = static_cast<unsigned>(members_),
            .size = static_cast<size_t>(bytes),
            .handleTypes = handle_type(reach_)};
  }

  int gpu_;
  int members_;
  Reach reach_;
  size_t page_ = 0;
  Mapping memory_;
  Mapping object_;
  bool bound_ = false;
  decltype(cuMulticastUnbind)* unbind_ = SHUNTER_DRIVER(cuMulticastUnbind);
};

}  // namespace

std::unique_ptr<Multicast> open_multicast(int gpu, int members, Reach reach) {
  return std::make_unique<GpuMulticast>(gpu, members, reach);
}

}  // namespace shunter::cuda
