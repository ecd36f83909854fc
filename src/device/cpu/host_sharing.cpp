#include <sys/mman.h>

#include "device/sharing.h"

namespace shunter {
namespace {

std::shared_ptr<void> map_pages(int64_t bytes, int flags, int descriptor) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, descriptor, 0);
  require_system(data != MAP_FAILED, "cannot map ", bytes, " bytes of host memory");
  return {data, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

class HostAllocator final : public SharedAllocator {
 public:
  Shareable allocate(int64_t bytes, Reach reach) override {
    require(reach != Reach::kFabric, "host memory cannot be shared with other hosts");
    if (reach == Reach::kProcess) return {.memory = map_pages(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1)};
    // It has no name to leave behind, and a container's small /dev/shm does not limit it.
    Descriptor file(memfd_create("shunter", MFD_CLOEXEC));
    require_system(file && ftruncate(file.number(), bytes) == 0, "cannot share ", bytes, " bytes of memory");
    std::shared_ptr<void> memory = map(file, bytes);
    return {.memory = std::move(memory), .descriptor = std::move(file)};
  }

  std::shared_ptr<void> map(const Descriptor& descriptor, int64_t bytes) override {
    return map_pages(bytes, MAP_SHARED, descriptor.number());
  }
};

}  // namespace

std::unique_ptr<SharedAllocator> shared_host_memory() { return std::make_unique<HostAllocator>(); }

}  // namespace shunter
