#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "device/device.h"

// On GH200 and GB200, Linux sees each GPU's memory as a NUMA node without cores, and lets the page cache
// spill into it. `root` is the folder that holds sys/.
namespace shunter::cpu {

/// CUDA counts the page cache on a GPU's `node` as used, but the driver has the kernel drop it to make room
/// for an allocation. This adds the clean part of it to the free memory.
MemoryUse with_page_cache_free(MemoryUse reported, int node, const std::filesystem::path& root = "/");

/// The NUMA nodes that have both cores and memory. It is empty unless some other node has memory too.
std::vector<int> nodes_apart_from_gpus(const std::filesystem::path& root = "/");

/// Keeps the pages that this thread allocates, those of the files that it reads included, out of GPUs'
/// memory. It leaves alone a policy that the operator has set, as with numactl.
void keep_pages_off_gpus(const std::filesystem::path& root = "/");

/// The free memory, clean page cache included, of the nodes that this thread may allocate on and that are not
/// GPUs. It is unset if those are all the nodes with memory.
std::optional<int64_t> free_on_usable_nodes(const std::filesystem::path& root = "/");

/// Has untouched memory placed on one of `nodes`, or spread over several, while they have room. It leaves out
/// those that this thread may not use, and falls back on the ones that it may.
void prefer_nodes(void* data, int64_t bytes, const std::vector<int>& nodes);

}  // namespace shunter::cpu
