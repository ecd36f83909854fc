#include "device/gpu_inventory.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iomanip>

#include "base/shared_library.h"

namespace shunter {
namespace {

using Path = std::filesystem::path;
using Gpus = std::vector<InstalledGpu>;
using Name = std::array<char, 256>;

/// A chip has a block of 128 PCI device ids, as gpu/devid_chips.py of NVIDIA's gpu-admin-tools lists them.
struct Chip {
  unsigned first_id;
  const char* name;
};
constexpr unsigned kIdsPerChip = 128;
constexpr std::array kChips{Chip{0x2300, "Hopper"},      // GH100
                            Chip{0x2900, "Blackwell"},   // GB100
                            Chip{0x2980, "Blackwell"},   // GB102
                            Chip{0x3180, "Blackwell"},   // GB110
                            Chip{0x3200, "Blackwell"}};  // GB112

InstalledGpu with_capability(const Name& name, int major) { return {name.data(), major == 9 || major == 10}; }

/// Both libraries' functions return 0 on success. Throws if this one is missing, or fails.
template <typename... Arguments>
void call(const SharedLibrary& library, const char* name, Arguments... arguments) {
  int (*function)(Arguments...) = nullptr;
  library.find(function, name);
  require(function(arguments...) == 0, name, " failed");
}

/// The driver lists only the GPUs that this process was given.
Gpus from_driver(const std::string& file) try {
  constexpr int kMajorAttribute = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  const SharedLibrary driver(file.c_str(), "NVIDIA's driver");
  int count = 0;
  call(driver, "cuInit", 0U);
  call(driver, "cuDeviceGetCount", &count);
  Gpus gpus;
  for (int index = 0; index < count; ++index) {
    int device = 0;
    int major = 0;
    Name name{};
    call(driver, "cuDeviceGet", &device, index);
    call(driver, "cuDeviceGetAttribute", &major, kMajorAttribute, device);
    call(driver, "cuDeviceGetName", name.data(), static_cast<int>(name.size()), device);
    gpus.push_back(with_capability(name, major));
  }
  return gpus;
} catch (const Error&) {
  return {};
}

/// NVML leaves out the GPUs that a container or a cgroup withholds, but ignores CUDA_VISIBLE_DEVICES.
Gpus from_nvml(const std::string& file) try {
  const SharedLibrary nvml(file.c_str(), "NVIDIA's driver");
  unsigned count = 0;
  call(nvml, "nvmlInit_v2");
  call(nvml, "nvmlDeviceGetCount_v2", &count);
  Gpus gpus;
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    int major = 0;
    int minor = 0;
    Name name{};
    call(nvml, "nvmlDeviceGetHandleByIndex_v2", index, &device);
    call(nvml, "nvmlDeviceGetCudaComputeCapability", device, &major, &minor);
    call(nvml, "nvmlDeviceGetName", device, name.data(), static_cast<unsigned>(name.size()));
    gpus.push_back(with_capability(name, major));
  }
  call(nvml, "nvmlShutdown");
  return gpus;
} catch (const Error&) {
  return {};
}

/// Returns 0 if the file is missing.
unsigned read_hex(const Path& file) {
  unsigned value = 0;
  std::ifstream(file) >> std::hex >> value;
  return value;
}

/// A container has a /dev of its own, with only the devices that it was given.
bool has_dev_of_host(const Path& root) {
  std::ifstream mounts(root / "proc/self/mounts");
  bool of_host = false;
  for (std::string source, place, type, rest; std::getline(mounts >> source >> place >> type, rest);) {
    if (place == "/dev") of_host = type == "devtmpfs";  // A later mount hides an earlier one.
  }
  return of_host;
}

/// sysfs shows every card of the host, so the device files must say whether this process was given one.
std::string why_device_files_are_withheld(const Path& root) {
  std::error_code missing;
  bool denied = false;
  for (const Path& file : std::filesystem::directory_iterator(root / "dev", missing)) {
    if (fnmatch("nvidia[0-9]*", file.filename().c_str(), 0) != 0) continue;
    // A cgroup refuses with EPERM. Wrong file modes give EACCES, and are a fault to report.
    if (access(file.c_str(), R_OK | W_OK) == 0 || errno != EPERM) return {};
    denied = true;
  }
  if (denied) return "this job's cgroup was not given it";
  // On the host itself, files are missing because no driver is loaded.
  return has_dev_of_host(root) ? "" : "this container was not given it";
}

Gpus from_pci_bus(const Path& root) {
  constexpr unsigned kNvidia = 0x10de;
  constexpr unsigned kDisplayController = 0x03;  // This leaves out NVSwitches, which are bridges.
  Gpus gpus;
  std::error_code missing;
  for (const Path& card : std::filesystem::directory_iterator(root / "sys/bus/pci/devices", missing)) {
    if (read_hex(card / "vendor") != kNvidia || read_hex(card / "class") >> 16 != kDisplayController)
      continue;
    const unsigned id = read_hex(card / "device");
    const auto* chip = std::ranges::find(kChips, id - id % kIdsPerChip, &Chip::first_id);
    const bool known = chip != kChips.end();
    const bool passed_through =
        read_symlink(card / "driver", missing).filename().string().find("vfio") != std::string::npos;
    gpus.push_back(
        {text("the NVIDIA ", known ? chip->name : "GPU", " at PCI address ", card.filename().string()), known,
         passed_through ? "it is reserved for a virtual machine" : why_device_files_are_withheld(root)});
  }
  return gpus;
}

/// CUDA stops reading the list at the first entry that is neither a GPU's index nor a UUID.
bool names_a_gpu(const std::string& visible_devices, size_t gpus) {
  size_t index = 0;
  return visible_devices.starts_with("GPU-") || visible_devices.starts_with("MIG-") ||
         (std::istringstream(visible_devices) >> index && index < gpus);
}

}  // namespace

std::vector<InstalledGpu> installed_gpus(const GpuSources& sources) {
  Gpus gpus = from_driver(sources.driver);
  if (!gpus.empty()) return gpus;
  gpus = from_nvml(sources.nvml);
  if (gpus.empty()) gpus = from_pci_bus(sources.root);
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
      visible != nullptr && !names_a_gpu(visible, gpus.size())) {
    for (InstalledGpu& gpu : gpus) gpu.withheld = text("CUDA_VISIBLE_DEVICES is ", std::quoted(visible));
  }
  return gpus;
}

}  // namespace shunter
