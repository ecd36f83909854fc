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

  /// Sizes are multiples of this.
  [[nodiscard]] virtual int64_t page_bytes() const = 0;
  /// On one rank only. The result has a descriptor or a fabric handle, and no memory.
  virtual Shareable create(int64_t bytes) = 0;
  virtual void join(const Shareable& created, int64_t bytes) = 0;
  /// `memory` was allocated with the same size and reach. The result lasts as long as this object.
  virtual std::byte* bind(void* memory) = 0;
};

namespace cuda {

/// `reach` is not kProcess. Throws the reason if this GPU has no multicast.
std::unique_ptr<Multicast> open_multicast(int gpu, int members, Reach reach);

}  // namespace cuda
}  // namespace shunter
