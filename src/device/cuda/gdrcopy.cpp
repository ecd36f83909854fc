#include <vector>

#include "base/integers.h"
#include "base/shared_library.h"
#include "device/cuda/driver.h"
#include "device/host_written.h"

namespace shunter::cuda {
namespace {

constexpr size_t kGpuPage = 64 << 10;  // GDRCopy maps whole GPU pages.

/// libgdrapi 2's interface. Its handle of a pinned range is a struct of one word.
struct GdrCopy {
  struct Pinned {
    unsigned long word = 0;
  };

  GdrCopy() {
    const SharedLibrary library("libgdrapi.so.2", "GDRCopy 2");
    library.find(open, "gdr_open");
    library.find(close, "gdr_close");
    library.find(pin, "gdr_pin_buffer");
    library.find(unpin, "gdr_unpin_buffer");
    library.find(map, "gdr_map");
    library.find(unmap, "gdr_unmap");
  }

  void* (*open)() = nullptr;
  int (*close)(void* driver) = nullptr;
  int (*pin)(void* driver, unsigned long address, size_t bytes, uint64_t token, uint32_t space,
             Pinned*) = nullptr;
  int (*unpin)(void* driver, Pinned) = nullptr;
  int (*map)(void* driver, Pinned, void** host, size_t bytes) = nullptr;
  int (*unmap)(void* driver, Pinned, void* host, size_t bytes) = nullptr;
};

/// GPU pages mapped into the host's address space. The destructor undoes whichever steps succeeded.
struct Window {
  Window() = default;
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window() {
    if (host != nullptr) gdr.unmap(driver, pinned, host, bytes);
    if (pinned.word != 0) gdr.unpin(driver, pinned);
    if (driver != nullptr) gdr.close(driver);
  }

  GdrCopy gdr;
  Memory memory;
  size_t bytes = 0;
  void* driver = nullptr;
  GdrCopy::Pinned pinned;
  void* host = nullptr;
};

void check_visible(const HostWrittenWords& words, int64_t count, uint64_t step) {
  for (int64_t i = 0; i < count; ++i) words.store(i, (i + 1) * step);
  // A read through the mapping cannot overtake the writes before it, but the copy below could. On Arm the
  // copy could also overtake a read that does not acquire.
  static_cast<void>(std::atomic_ref(*words.host).load(std::memory_order_acquire));
  std::vector<uint64_t> seen(count);
  check(cudaMemcpyAsync(seen.data(), words.device, count * sizeof(uint64_t), cudaMemcpyDefault,
                        cudaStreamPerThread),
        "checking GDRCopy");
  check(cudaStreamSynchronize(cudaStreamPerThread), "checking GDRCopy");
  for (int64_t i = 0; i < count; ++i) {
    require(seen[i] == (i + 1) * step, "the GPU reads ", seen[i], " where the host wrote ", (i + 1) * step);
  }
}

}  // namespace

HostWrittenWords gdrcopy_words(int gpu, int64_t count) {
  const OnGpu on_gpu(gpu);
  const auto window = std::make_shared<Window>();
  window->driver = window->gdr.open();
  require(window->driver != nullptr, "the gdrdrv module is not loaded");
  window->bytes = round_up(count * sizeof(uint64_t), kGpuPage);
  window->memory = CudaDevice(gpu).allocate(static_cast<int64_t>(window->bytes + kGpuPage));
  const uintptr_t address = round_up(reinterpret_cast<uintptr_t>(window->memory.get()), kGpuPage);
  require(window->gdr.pin(window->driver, address, window->bytes, 0, 0, &window->pinned) == 0 &&
              window->gdr.map(window->driver, window->pinned, &window->host, window->bytes) == 0,
          "it cannot map the memory of GPU ", gpu);

  HostWrittenWords words{.host = {window, static_cast<uint64_t*>(window->host)},
                         .device = reinterpret_cast<const uint64_t*>(address)};
  check_visible(words, count, 0x0101010101010101);
  check_visible(words, count, 0);
  return words;
}

}  // namespace shunter::cuda
