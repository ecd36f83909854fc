#pragma once

#include <filesystem>

#include "device/device.h"

// What this process may use of the machine, within its control groups (version 1 or 2).
// `root` is the folder that holds proc/ and sys/.
namespace shunter::cpu {

/// Returns the free and total memory. Page cache that the kernel can drop counts as free.
MemoryUse host_memory(const std::filesystem::path& root = "/");

/// Counts the cores in the affinity mask, or the CPU quota rounded up if that is less.
int usable_cores(const std::filesystem::path& root = "/");

}  // namespace shunter::cpu
