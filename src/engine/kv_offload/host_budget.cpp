#include "engine/kv_offload/host_budget.h"

#include <algorithm>
#include <iomanip>
#include <iterator>

#include "base/check.h"
#include "device/cpu/host_limits.h"
#include "device/cpu/numa.h"

namespace shunter {
namespace {

/// Even a size that the operator chose leaves a sixteenth of the memory, up to this much, for requests.
constexpr int64_t kMostKeptFreeBytes = int64_t{8} << 30;

}  // namespace

MemoryUse memory_for_host_tier(const std::filesystem::path& root) {
  MemoryUse memory = cpu::host_memory(root);
  if (const std::optional<int64_t> free = cpu::free_on_usable_nodes(root))
    memory.free_bytes = std::min(memory.free_bytes, *free);
  return memory;
}

double share_of_gpus(int used, const std::filesystem::path& root) {
  // The driver lists these whatever CUDA_VISIBLE_DEVICES says.
  std::error_code missing;
  const std::filesystem::directory_iterator listed(root / "proc/driver/nvidia/gpus", missing);
  return used / static_cast<double>(std::max<int64_t>(std::distance(listed, {}), used));
}

HostBudget plan_host_memory(std::optional<int64_t> wanted, MemoryUse memory, double gpu_share) {
  // Servers that start together all see the same free memory, so each also leaves a quarter of it.
  if (!wanted)
    return {static_cast<int64_t>(gpu_share * static_cast<double>(memory.free_bytes) / 2),
            memory.free_bytes / 4};
  const int64_t kept_free = std::min(memory.total_bytes / 16, kMostKeptFreeBytes);
  return {std::clamp<int64_t>(memory.free_bytes - kept_free, 0, *wanted), kept_free};
}

std::string gibibytes(int64_t bytes) {
  return text(std::fixed, std::setprecision(2), static_cast<double>(bytes) / (1 << 30), " GiB");
}

}  // namespace shunter
