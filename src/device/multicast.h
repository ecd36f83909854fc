#pragma once

#include "device/sharing.h"

namespace shunter {

/// One rank's part in an address that stands for a buffer on each of several GPUs. The NVLink switch sums
/// what is loaded through it, and copies what is stored.
///
/// Make the calls in this order, each only once the one before has returned on every rank: the driver would
/// wait for them without a deadline.
class Multicast {
 public:
  virtual ~Multicast() = default;

  /// Sizes must be multiples of this.
  [[nodiscard]] virtual int64_t page_bytes() const = 0;
  /// Only one rank calls this. The result has a descriptor or a fabric handle, and no memory.
  virtual Shareable create(int64_t bytes) = 0;
  virtual void join(const Shareable& created, int64_t bytes) = 0;
  /// Returns the multicast address, which lasts as long as this object. `memory` must have been allocated
  /// with the same size and reach.
  virtual std::byte* bind(void* memory) = 0;
};

namespace cuda {

/// `reach` must not be kProcess. Throws the reason if this GPU has no multicast.
std::unique_ptr<Multicast> open_multicast(int gpu, int members, Reach reach);

}  // namespace cuda
}  // namespace shunter
