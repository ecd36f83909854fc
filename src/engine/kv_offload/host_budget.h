#pragma once

#include <filesystem>
#include <optional>

#include "device/device.h"

// How much of its host's memory a process gives the host tier. `root` is the folder that holds proc/ and
// sys/.
namespace shunter {

struct HostBudget {
  int64_t bytes = 0;
  int64_t kept_free_bytes = 0;  // The tier stops growing before it would leave the host less than this.
};

/// The memory within the process's control groups, and on the NUMA nodes that it may use.
MemoryUse memory_for_host_tier(const std::filesystem::path& root = "/");

/// The part of the host's GPUs that `used` of them are, from 0 to 1. The others may have servers of their
/// own.
double share_of_gpus(int used, const std::filesystem::path& root = "/");

/// Gives `wanted`, or as much of it as there is room for. Without one, it gives half of `gpu_share` of what
/// is free.
HostBudget plan_host_memory(std::optional<int64_t> wanted, MemoryUse memory, double gpu_share);

/// Such as "1.50 GiB".
std::string gibibytes(int64_t bytes);

}  // namespace shunter
