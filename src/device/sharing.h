#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/descriptor.h"

// Memory that other ranks map. Each mapping keeps it alive, even after its owner's process has died.
namespace shunter {

/// How far away the ranks that map an allocation may be.
enum class Reach : uint8_t {
  kProcess,  ///< They use the owner's pointer.
  kHost,     ///< They are passed a file descriptor.
  kFabric,   ///< They are on the same NVLink fabric, and are told a handle.
};

using FabricHandle = std::array<std::byte, 64>;

struct Shareable {
  std::shared_ptr<void> memory;
  Descriptor descriptor;  ///< Only kHost sets this.
  FabricHandle fabric{};  ///< Only kFabric sets this.
};

class SharedAllocator {
 public:
  virtual ~SharedAllocator() = default;

  /// The memory is zero-filled, and aligned to at least 256 bytes.
  virtual Shareable allocate(int64_t bytes, Reach reach) = 0;
  /// Enables peer access to what another rank of this process allocated.
  virtual void admit(const void* /*memory*/) {}
  virtual std::shared_ptr<void> map(const Descriptor& descriptor, int64_t bytes) = 0;
  virtual std::shared_ptr<void> map_fabric(const FabricHandle& /*handle*/, int64_t /*bytes*/) {
    throw Error("host memory has no fabric handles");
  }
  /// Whether the driver answers that the handle's allocation no longer exists. This asks the owner's host, so
  /// it can block for long. A host that does not answer gives false.
  virtual bool is_freed(const FabricHandle& /*handle*/) { return false; }
};

/// Its host memory is committed on first touch.
std::unique_ptr<SharedAllocator> shared_host_memory();

namespace cuda {

std::unique_ptr<SharedAllocator> shared_gpu_memory(int gpu);
/// Its host memory is pinned, and kernels reach it at its host address.
std::unique_ptr<SharedAllocator> shared_pinned_memory(int gpu);

}  // namespace cuda
}  // namespace shunter
