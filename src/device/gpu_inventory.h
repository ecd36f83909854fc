#pragma once

#include <filesystem>
#include <string>
#include <vector>

// Finds NVIDIA's GPUs without the CUDA runtime, which is missing from some builds and refuses some drivers.
namespace shunter {

struct InstalledGpu {
  std::string name;
  /// Whether it is a Hopper or a data-centre Blackwell: compute capability 9.x or 10.x.
  bool hopper_or_blackwell = false;
  /// Why this process may not use it, or empty if it may.
  std::string withheld;
};

/// Where to look for GPUs. Tests put stand-ins here.
struct GpuSources {
  std::string driver = "libcuda.so.1";
  std::string nvml = "libnvidia-ml.so.1";
  std::filesystem::path root = "/";  // The folder that holds sys/, proc/ and dev/.
};

/// Lists the GPUs from the first source that has any: the driver's library, which an old driver still has;
/// NVML, which works without a fabric manager; and the PCI bus, which needs no driver.
std::vector<InstalledGpu> installed_gpus(const GpuSources& sources);

}  // namespace shunter
