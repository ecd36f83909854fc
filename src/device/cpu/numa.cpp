#include "device/cpu/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>
#include <functional>
#include <map>
#include <string>

#include "base/check.h"

namespace shunter::cpu {
namespace {

constexpr const char* kNodeFolder = "sys/devices/system/node";
constexpr int kMostNodes = 1024;  // Linux has this limit.

constexpr int kMaskWordBits = sizeof(uint64_t) * CHAR_BIT;
using NodeMask = std::array<uint64_t, kMostNodes / kMaskWordBits>;

NodeMask mask_of(const std::vector<int>& nodes) {
  NodeMask mask{};
  for (const int node : nodes) mask[node / kMaskWordBits] |= uint64_t{1} << (node % kMaskWordBits);
  return mask;
}

bool has_node(const NodeMask& mask, int node) {
  return (mask[node / kMaskWordBits] >> (node % kMaskWordBits) & 1) != 0;
}

/// Reads a list such as "0-1,4", after the word `key` if there is one.
std::vector<int> read_node_list(const std::filesystem::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::vector<int> nodes;
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (int node = std::max(first, 0); node <= std::min(last, kMostNodes - 1); ++node) nodes.push_back(node);
  }
  return nodes;
}

struct NodeMemory {
  int64_t free_bytes;
  int64_t clean_cache_bytes;
};

NodeMemory read_node_memory(int node, const std::filesystem::path& root) {
  std::ifstream file(root / kNodeFolder / text("node", node) / "meminfo");
  std::map<std::string, int64_t> kibibytes;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);  // A line is like "Node 2 Active(file): 1024 kB".
    std::string key;
    if (words >> key >> key >> key) words >> kibibytes[key];
  }
  const int64_t cached = kibibytes["Active(file):"] + kibibytes["Inactive(file):"];
  return {1024 * kibibytes["MemFree:"],
          1024 * std::max<int64_t>(cached - kibibytes["Dirty:"] - kibibytes["Writeback:"], 0)};
}

/// The nodes with memory that are not GPUs, and that the cpuset and a binding, as by numactl, allow.
std::vector<int> usable_nodes(const std::filesystem::path& root) {
  std::vector<int> nodes = nodes_apart_from_gpus(root);
  if (nodes.empty()) nodes = read_node_list(root / kNodeFolder / "has_memory");
  const auto keep = [&](const NodeMask& mask) {
    std::erase_if(nodes, [&](int node) { return !has_node(mask, node); });
  };
  if (const auto allowed = read_node_list(root / "proc/self/status", "Mems_allowed_list:"); !allowed.empty())
    keep(mask_of(allowed));
  int policy = MPOL_DEFAULT;
  NodeMask bound{};
  if (syscall(SYS_get_mempolicy, &policy, bound.data(), kMostNodes + 1, nullptr, 0) == 0 &&
      policy == MPOL_BIND)
    keep(bound);
  return nodes;
}

}  // namespace

MemoryUse with_page_cache_free(MemoryUse reported, int node, const std::filesystem::path& root) {
  const auto [free, clean] = read_node_memory(node, root);
  // The kernel's own count bounds the sum, in case a driver has added the page cache already.
  const int64_t available = std::min(free + clean, reported.total_bytes);
  reported.free_bytes = std::clamp(available, reported.free_bytes, reported.free_bytes + clean);
  return reported;
}

std::vector<int> nodes_apart_from_gpus(const std::filesystem::path& root) {
  const std::vector<int> with_memory = read_node_list(root / kNodeFolder / "has_memory");
  std::vector<int> nodes;
  std::ranges::set_intersection(with_memory, read_node_list(root / kNodeFolder / "has_cpu"),
                                std::back_inserter(nodes));
  return nodes == with_memory ? std::vector<int>() : nodes;
}

void keep_pages_off_gpus(const std::filesystem::path& root) {
  const std::vector<int> nodes = nodes_apart_from_gpus(root);
  int policy = MPOL_DEFAULT;
  if (nodes.empty() || syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) != 0 ||
      policy != MPOL_DEFAULT) {
    return;
  }
  // A container may forbid this call. That costs nothing, since page cache on a GPU counts as free memory.
  syscall(SYS_set_mempolicy, MPOL_BIND, mask_of(nodes).data(), kMostNodes + 1);
}

std::optional<int64_t> free_on_usable_nodes(const std::filesystem::path& root) {
  const std::vector<int> nodes = usable_nodes(root);
  if (nodes.empty() || nodes == read_node_list(root / kNodeFolder / "has_memory")) return std::nullopt;
  int64_t bytes = 0;
  for (const int node : nodes) {
    const auto [free, clean] = read_node_memory(node, root);
    bytes += free + clean;
  }
  return bytes;
}

void prefer_nodes(void* data, int64_t bytes, const std::vector<int>& nodes) {
  std::vector<int> chosen = usable_nodes("/");
  const auto is_wanted = [&](int node) { return std::ranges::count(nodes, node) > 0; };
  if (std::ranges::any_of(chosen, is_wanted)) std::erase_if(chosen, std::not_fn(is_wanted));
  if (chosen.empty()) return;
  // A container may forbid this call, which leaves the pages where the kernel puts them.
  syscall(SYS_mbind, data, bytes, chosen.size() == 1 ? MPOL_PREFERRED : MPOL_INTERLEAVE,
          mask_of(chosen).data(), kMostNodes + 1, 0);
}

}  // namespace shunter::cpu
