#include "device/device_choice.h"

#include <algorithm>
#include <atomic>

#include "base/log.h"
#include "device/device.h"

namespace shunter {

std::string reason_for_cpu(const std::string& obstacle, const GpuSources& sources) {
  if (obstacle.empty()) return {};
  const std::vector<InstalledGpu> gpus = installed_gpus(sources);
  for (const InstalledGpu& gpu : gpus) {
    require<InvalidInput>(!gpu.hopper_or_blackwell || !gpu.withheld.empty(), gpu.name,
                          " cannot be used: ", obstacle,
                          ". To run on the CPU all the same, give --device cpu");
  }
  if (gpus.empty()) return text("no NVIDIA GPU was found, and ", obstacle);
  const auto withheld = std::ranges::find_if(gpus, &InstalledGpu::hopper_or_blackwell);
  if (withheld != gpus.end()) return text("this host has ", withheld->name, ", but ", withheld->withheld);
  return text(gpus.front().name, " is neither a Hopper nor a Blackwell for data centres");
}

std::string choose_device(const std::string& device) {
  if (device != "auto") return device;
  const std::string reason = reason_for_cpu(cuda_obstacle());
  if (reason.empty()) return "cuda";
  static std::atomic_flag logged;
  if (!logged.test_and_set()) log_warning("running on the CPU: ", reason);
  return "cpu";
}

}  // namespace shunter
