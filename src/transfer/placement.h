#pragma once

#include <string>
#include <vector>

#include "transfer/provider.h"

// Which NICs and cores an engine uses, from the PCIe topology.
namespace shunter::transfer {

/// Returns this GPU's share of `nics`, which must not be empty. The share has at least one NIC.
/// `gpu_pci_address` is empty without a GPU.
std::vector<Nic> nics_near(const std::string& gpu_pci_address, const std::vector<Nic>& nics);

/// The cores near `nics` that this process may use. Empty if that is unknown.
std::vector<int> cpus_near(const std::vector<Nic>& nics);

/// Confines the calling thread to `cpus`, which is not empty. Throws InvalidInput if that is refused.
void pin_this_thread(const std::vector<int>& cpus);

}  // namespace shunter::transfer
