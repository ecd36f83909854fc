#include "transfer/topology/topology.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <tuple>

#include "base/check.h"

namespace shunter::transfer {
namespace {

using Path = std::filesystem::path;

/// A GPU or a NIC.
struct PciDevice {
  Path path;  // Its folder under /sys/devices, below one for each bridge. It is empty off the PCI bus.
  int numa_node = -1;
  double gigabits = 0;
};

template <typename Value>
Value read(const Path& path, const Value& otherwise) {
  Value value{};
  return std::ifstream(path) >> value ? value : otherwise;
}

/// Returns a folder's entries in order, or none if the folder is missing.
std::set<Path> children_of(const Path& folder) {
  std::error_code missing;
  const std::filesystem::directory_iterator entries(folder, missing);
  return {begin(entries), end(entries)};
}

PciDevice device_at(const std::string& address, const Path& sysfs) {
  std::error_code missing;
  const Path path = canonical(sysfs / "bus/pci/devices" / address, missing);
  if (address.empty() || missing) return {};
  PciDevice card{.path = path, .numa_node = read(path / "numa_node", -1)};
  for (const Path& device : children_of(path / "infiniband")) {
    for (const Path& port : children_of(device / "ports")) {
      card.gigabits = std::max(card.gigabits, read(port / "rate", 0.0));
    }
  }
  return card;
}

std::vector<PciDevice> find_gpus(const Path& sysfs) {
  std::vector<PciDevice> gpus;
  for (const Path& link : children_of(sysfs / "bus/pci/devices")) {
    // The class leaves out NVSwitches, and the vendor leaves out the board's own display adapter.
    if (read<std::string>(link / "vendor", "") == "0x10de" &&
        read<std::string>(link / "class", "").starts_with("0x03")) {
      gpus.push_back(device_at(link.filename(), sysfs));
    }
  }
  return gpus;
}

/// Ranks a NIC for a GPU, greatest best: by the bridges that they share, then a shared NUMA node, then speed.
auto affinity(const PciDevice& gpu, const PciDevice& nic) {
  const auto parting = std::mismatch(gpu.path.begin(), gpu.path.end(), nic.path.begin(), nic.path.end());
  const bool same_node = gpu.numa_node >= 0 && gpu.numa_node == nic.numa_node;
  return std::tuple(std::distance(gpu.path.begin(), parting.first), same_node, nic.gigabits);
}

/// Returns the positions in `nics` of those that tie for best.
std::vector<size_t> best_for(const PciDevice& gpu, const std::vector<PciDevice>& nics) {
  std::vector<size_t> best{0};
  for (size_t nic = 1; nic < nics.size(); ++nic) {
    const auto order = affinity(gpu, nics[nic]) <=> affinity(gpu, nics[best.front()]);
    if (std::is_gt(order)) best.clear();
    if (std::is_gteq(order)) best.push_back(nic);
  }
  return best;
}

}  // namespace

std::vector<Nic> nics_near(const std::string& gpu_pci_address, const std::vector<Nic>& nics,
                           const Path& sysfs) {
  std::vector<Nic> sorted = nics;
  std::stable_sort(sorted.begin(), sorted.end(),
                   [](const Nic& a, const Nic& b) { return a.pci_address < b.pci_address; });
  std::vector<PciDevice> cards;
  cards.reserve(sorted.size());
  for (const Nic& nic : sorted) cards.push_back(device_at(nic.pci_address, sysfs));

  const PciDevice gpu = device_at(gpu_pci_address, sysfs);
  const std::vector<size_t> best = best_for(gpu, cards);
  if (gpu.path.empty() || cards[best.front()].path.empty()) return {sorted[best.front()]};

  size_t position = 0;
  size_t sharers = 1;
  for (const PciDevice& other : find_gpus(sysfs)) {
    if (other.path == gpu.path || best_for(other, cards) != best) continue;
    ++sharers;
    if (other.path.filename() < gpu.path.filename()) ++position;
  }
  // Peers pair their NICs off, so the GPUs get equal shares even if that leaves some NICs unused.
  std::vector<Nic> share(std::clamp<size_t>(best.size() / sharers, 1, kMaxNics));
  size_t next = position * best.size() / sharers;
  for (Nic& nic : share) nic = sorted[best[next++]];
  return share;
}

std::vector<int> cpus_near(const std::vector<Nic>& nics, const Path& sysfs) {
  std::set<int> cpus;
  for (const Nic& nic : nics) {
    // For example "0-47,96-143".
    std::ifstream list(sysfs / "bus/pci/devices" / nic.pci_address / "local_cpulist");
    for (int first = 0; list >> first; list.ignore()) {
      int last = first;
      if (list.peek() == '-') list.ignore() >> last;
      for (int cpu = first; cpu <= last; ++cpu) cpus.insert(cpu);
    }
  }
  return {cpus.begin(), cpus.end()};
}

std::vector<Nic> nics_near(const std::string& gpu_pci_address, const std::vector<Nic>& nics) {
  return nics_near(gpu_pci_address, nics, "/sys");
}

std::vector<int> cpus_near(const std::vector<Nic>& nics) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return {};
  std::vector<int> cpus = cpus_near(nics, "/sys");
  std::erase_if(cpus, [&](int cpu) { return !CPU_ISSET(cpu, &allowed); });
  return cpus;
}

void pin_this_thread(const std::vector<int>& cpus) {
  cpu_set_t chosen;
  CPU_ZERO(&chosen);
  std::string list;
  for (const int cpu : cpus) {
    require<InvalidInput>(cpu >= 0 && cpu < CPU_SETSIZE, "there is no core ", cpu);
    CPU_SET(cpu, &chosen);
    list += text(list.empty() ? "" : ", ", cpu);
  }
  require<InvalidInput>(sched_setaffinity(0, sizeof(chosen), &chosen) == 0,
                        "this process may use none of the cores ", list);
}

}  // namespace shunter::transfer
