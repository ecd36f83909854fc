#include "device/cpu/host_limits.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/check.h"
#include "base/integers.h"

namespace shunter::cpu {
namespace {

using Path = std::filesystem::path;

/// Reads the number after the word `key`, or with no key the first word. Returns nothing if that is missing
/// or says "max".
std::optional<int64_t> read_number(const Path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  if (file >> number) return number;
  return std::nullopt;
}

/// The folders of this process's groups and their ancestors, any of which may set a limit.
std::vector<Path> control_groups(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group);) {
    const bool unified = controllers.empty();
    if (!unified && text(',', controllers, ',').find(text(',', controller, ',')) == std::string::npos)
      continue;
    folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller));
    for (const Path& part : Path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

/// The memory controller's file names and keys, which differ by version.
struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};

constexpr MemoryFiles kVersion1{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file",
                                "total_inactive_file"};
constexpr MemoryFiles kVersion2{"memory.max", "memory.current", "active_file", "inactive_file"};

}  // namespace

MemoryUse host_memory(const Path& root) {
  const auto read_bytes = [meminfo = root / "proc/meminfo"](const std::string& key) {
    const auto kibibytes = read_number(meminfo, key);
    require(kibibytes.has_value(), meminfo.string(), " has no line for ", key);
    return kibibytes.value_or(0) * 1024;
  };
  MemoryUse use{.free_bytes = read_bytes("MemAvailable:"), .total_bytes = read_bytes("MemTotal:")};
  for (const Path& group : control_groups(root, "memory")) {
    for (const MemoryFiles& files : {kVersion1, kVersion2}) {
      const auto limit = read_number(group / files.limit);
      if (!limit) continue;
      const int64_t cache = read_number(group / "memory.stat", files.active_cache).value_or(0) +
                            read_number(group / "memory.stat", files.inactive_cache).value_or(0);
      const int64_t used = std::max<int64_t>(read_number(group / files.usage).value_or(0) - cache, 0);
      use.total_bytes = std::min(use.total_bytes, *limit);
      use.free_bytes = std::clamp<int64_t>(*limit - used, 0, use.free_bytes);
    }
  }
  return use;
}

int usable_cores(const Path& root) {
  cpu_set_t mask;
  // The call fails on a machine with more cores than the mask has bits.
  int64_t cores = sched_getaffinity(0, sizeof(mask), &mask) == 0
                      ? CPU_COUNT(&mask)
                      : int64_t{std::thread::hardware_concurrency()};
  for (const Path& group : control_groups(root, "cpu")) {
    int64_t quota = read_number(group / "cpu.cfs_quota_us").value_or(0);
    int64_t period = read_number(group / "cpu.cfs_period_us").value_or(0);
    std::ifstream(group / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

}  // namespace shunter::cpu
