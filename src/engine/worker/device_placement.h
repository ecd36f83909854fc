#pragma once

#include "device/device.h"
#include "engine/common/settings.h"
#include "shunter/group.h"

namespace shunter {

/// Where a rank runs.
struct DevicePlacement {
  std::optional<int> gpu;  // It is unset on the CPU.
  GpuShare share;
  int sharers = 1;  // The ranks that share this memory, this one included.
};

/// Places the `index`th of `ranks` that see the same `gpus`, or the same host if there are none. Neighbours
/// share a GPU if they must, and then all get equal parts.
DevicePlacement place_among(int index, int ranks, int gpus);

/// All ranks call it together, so that processes on one host take different GPUs.
DevicePlacement place_rank(const DeviceSettings& device, int rank, const comm::AllGather& all_gather);

std::unique_ptr<Device> open_device(const DeviceSettings& device, const DevicePlacement& placement);

}  // namespace shunter
