#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace shunter {

/// Words that the host writes and the device polls. They start at 0.
struct HostWrittenWords {
  std::shared_ptr<uint64_t> host;
  const uint64_t* device = nullptr;

  /// This is a release store. The fence after it flushes the write-combining buffer of a GPU's mapping.
  void store(int64_t index, uint64_t value) const {
#if defined(__aarch64__)
    asm volatile("dmb osh" ::: "memory");  // A release orders only for other cores, not for a device.
#endif
    std::atomic_ref(host.get()[index]).store(value, std::memory_order_release);
#if defined(__x86_64__)
    _mm_sfence();
#elif defined(__aarch64__)
    asm volatile("dsb st" ::: "memory");
#endif
  }
};

namespace cuda {

/// Allocates words in GPU memory, which a kernel polls without crossing PCIe. Throws, with the reason, if
/// GDRCopy is absent or if the GPU does not see what is written through it.
HostWrittenWords gdrcopy_words(int gpu, int64_t count);

}  // namespace cuda
}  // namespace shunter
