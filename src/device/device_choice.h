#pragma once

#include "device/gpu_inventory.h"

// What the device "auto" stands for.
namespace shunter {

/// Returns why "auto" is the CPU, given what `cuda_obstacle` says, or an empty string if it is the GPU.
/// Throws InvalidInput if this process was given a Hopper or a Blackwell that it cannot use, since the CPU is
/// far slower than was meant.
std::string reason_for_cpu(const std::string& obstacle, const GpuSources& sources = {});

/// Replaces "auto" with "cuda" or "cpu", and logs the reason for the latter once. Throws as `reason_for_cpu`.
std::string choose_device(const std::string& device);

}  // namespace shunter
