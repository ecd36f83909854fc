#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transfer/gpu_memory.h"
#include "transfer/provider.h"

namespace shunter::transfer {

inline constexpr int kMaxNics = 8;

/// What an engine runs on.
struct Hardware {
  std::string provider;
  std::vector<std::string> nics;
  std::unique_ptr<GpuMemory> gpu;                    ///< May be null.
  std::vector<std::unique_ptr<Endpoint>> endpoints;  ///< One for each of `nics`.
  std::vector<int> cpus;                             ///< For the polling thread. Empty: any.
};

Hardware open_hardware(const Options& options);

}  // namespace shunter::transfer
