#pragma once

#include <filesystem>

#include "transfer/placement.h"

// The overloads below read the sysfs that is mounted at `sysfs`, so that tests can describe any machine.
namespace shunter::transfer {

/// The fastest of the NICs nearest to the GPU in the PCIe tree. GPUs with the same nearest NICs divide them.
/// Every process works out the same division, because it counts all of the machine's GPUs and not only the
/// visible ones. The result is in order of PCI address, so that the n-th NICs of like machines share a rail.
/// Without a GPU, or where a sandbox hides it, the result is the first of the fastest NICs.
std::vector<Nic> nics_near(const std::string& gpu_pci_address, const std::vector<Nic>& nics,
                           const std::filesystem::path& sysfs);

/// Returns the cores near `nics`, whether or not this process may use them.
std::vector<int> cpus_near(const std::vector<Nic>& nics, const std::filesystem::path& sysfs);

}  // namespace shunter::transfer
