#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/check.h"
#include "device/cpu/cpu_stream.h"
#include "device/cpu/host_limits.h"

namespace shunter {
namespace cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20U;

class PastEvent final : public Event {
 public:
  void record() override {}
  [[nodiscard]] bool done() const override { return true; }
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads) {}

  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::kCpu; }
  [[nodiscard]] std::string name() const override {
    return text("CPU, ", threads_, threads_ == 1 ? " thread" : " threads");
  }
  [[nodiscard]] int processors() const override { return threads_; }
  [[nodiscard]] MemoryUse memory() const override { return host_memory(); }

  Memory allocate(int64_t bytes) override {
    // Linux would overcommit, and kill the process on first touch.
    const MemoryUse use = memory();
    require<InvalidInput>(bytes >= 0 && bytes <= use.free_bytes, "cannot allocate ", bytes,
                          " bytes of host memory: ", use.free_bytes, " of ", use.total_bytes, " are free");
    const size_t size = std::max<size_t>(bytes, 1);
    const size_t alignment = size >= kHugePage ? kHugePage : 1;
    const size_t mapped = size + alignment - 1;
    void* const start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
      const std::string reason = std::generic_category().message(errno);
      throw InvalidInput(text("cannot map ", bytes, " bytes of host memory: ", reason));
    }
    void* data = start;
    size_t space = mapped;
    std::align(alignment, size, data, space);
    madvise(data, size, MADV_HUGEPAGE);  // This is only advice: small pages work too.
    return {data, [start, mapped](void*) { munmap(start, mapped); }};
  }

  Memory allocate_host(int64_t bytes) override { return allocate(bytes); }
  std::unique_ptr<Stream> create_stream() override { return std::make_unique<CpuStream>(threads_); }

 private:
  int threads_;
};

}  // namespace

void CpuStream::copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void CpuStream::zero(void* to, int64_t bytes) {
  if (bytes > 0) std::memset(to, 0, bytes);
}

void CpuStream::signal(uint32_t* word, uint32_t value) {  // NOLINT(readability-non-const-parameter)
  std::atomic_ref(*word).store(value, std::memory_order_release);
}

std::unique_ptr<Event> CpuStream::create_event() { return std::make_unique<PastEvent>(); }

}  // namespace cpu

std::unique_ptr<Device> open_cpu(int threads) {
  require<InvalidInput>(threads >= 0, "the number of CPU threads cannot be negative, but got ", threads);
  return std::make_unique<cpu::CpuDevice>(threads > 0 ? threads : cpu::usable_cores());
}

}  // namespace shunter
