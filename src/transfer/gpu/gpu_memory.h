#pragma once

#include <memory>
#include <optional>
#include <string>

#include "device/device.h"
#include "transfer/providers/provider.h"

namespace shunter::transfer {

/// Whose kernels must see what a NIC has written to a GPU.
enum class Readers : uint8_t { kOwner, kAllGpus };

/// What the TransferEngine needs of one GPU. Any thread may call it, one at a time.
class GpuMemory {
 public:
  virtual ~GpuMemory() = default;

  /// The GPU's PCI address, such as "0000:53:00.0".
  [[nodiscard]] virtual std::string pci_address() const = 0;
  /// Whether the range is this GPU's memory: false for host memory, pinned or not. Throws InvalidInput for
  /// GPU memory that cannot be used, such as another GPU's or a range that runs past its allocation.
  [[nodiscard]] virtual bool holds(const void* data, int64_t bytes) const = 0;
  /// Returns nothing if the driver does not support DMA-BUF.
  virtual std::optional<DmaBuf> export_dmabuf(void* data, int64_t bytes) = 0;
  virtual Memory allocate_pinned(int64_t bytes) = 0;
  /// The flag may outlive this object.
  virtual Flag make_flag() = 0;

  // The polling thread calls the methods below, perhaps while a kernel spins, so they must not wait for any
  // kernel.

  /// Queues a copy between GPU memory and memory from `allocate_pinned`, in either direction.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  /// Waits for the queued copies. Throws once `deadline` has passed.
  virtual void finish_copies(const Deadline& deadline) = 0;
  /// Makes completed GPUDirect RDMA writes visible to running kernels, if this GPU needs a flush.
  virtual void flush_nic_writes(Readers readers) = 0;
};

/// Throws Error, with the reason, if this build or this machine has no such GPU.
std::unique_ptr<GpuMemory> open_gpu_memory(int index);

}  // namespace shunter::transfer
