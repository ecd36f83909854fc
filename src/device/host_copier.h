#pragma once

#include <cstddef>
#include <span>

#include "device/device.h"

namespace shunter {

/// A contiguous copy within a device's memory.
struct CopyRun {
  std::byte* to;
  const std::byte* from;
  int64_t bytes;
};

/// A copy of evenly spaced rows between a device and pinned host memory. The host's rows must have been
/// pinned by one call.
struct RowCopy {
  static constexpr int64_t kMostStride = INT32_MAX;  // It is cudaDevAttrMaxPitch.

  std::byte* to;
  int64_t to_stride;
  const std::byte* from;
  int64_t from_stride;
  int64_t row_bytes;
  int64_t rows;
};

/// Moves memory between a device and its host, in order and beside the model's work. One thread at a time may
/// call it.
///
/// A GPU's copy engines take no SM from the model, but they are slow to start on each piece. So small
/// pieces are best gathered by a short kernel, to cross the bus together.
class HostCopier {
 public:
  virtual ~HostCopier() = default;

  /// The list is copied before it returns. The copies of an earlier call must be done.
  virtual void copy_runs(std::span<const CopyRun> runs, const Deadline& deadline) = 0;
  virtual void copy_rows(const RowCopy& copy) = 0;
  /// An event on the queue of these copies.
  virtual Event& event() = 0;
};

/// It finishes each copy before the call returns.
std::unique_ptr<HostCopier> cpu_host_copier();

namespace cuda {

/// `device` must outlive the result.
std::unique_ptr<HostCopier> gpu_host_copier(Device& device);

/// Pins host memory for every GPU of this process, until the result is destroyed.
Memory pin_host_memory(int gpu, void* data, int64_t bytes);

/// The host's NUMA node that is nearest to a GPU, or -1 if the host has none.
int nearest_numa_node(int gpu);

}  // namespace cuda
}  // namespace shunter
