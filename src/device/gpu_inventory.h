#pragma once

#include <filesystem>
#include <string>
#include <vector>

// Finds NVIDIA's GPUs without the CUDA runtime, which is missing from some builds and refuses some drivers.
namespace shunter {

struct InstalledGpu {
  std::string name;
  /// A Hopper, or a Blackwell for data centres: compute capability 9.x or 10.x.
  bool hopper_or_blackwell = false;
  /// Why it is not this process's to use. Empty if it is.
  std::string withheld;
};

/// Where to look. Tests put stand-ins here.
struct GpuSources {
  std::string driver = "libcuda.so.1";
  std::string nvml = "libnvidia-ml.so.1";
  std::filesystem::path root = "/";  // Of sys/, proc/ and dev/.
};

/// From the first source that lists any: the driver's library, which an old driver still has; NVML, which
/// works without a fabric manager; and the PCI bus, which needs no driver.
std::vector<InstalledGpu> installed_gpus(const GpuSources& sources);

}  // namespace shunter
