#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "bench/cases.h"

// Benchmarks of dispatch and combine, with all ranks in this process. Every token has K different experts,
// drawn evenly, and goes out in FP8 and comes back in BF16.
namespace shunter::bench {

struct ExchangeCase {
  int ranks = 0;
  int ranks_per_node = 0;
  std::string transport;
  int tokens = 0;  ///< Of each rank.
  int hidden = 0;
  int experts = 0;
  int top_k = 0;
  bool prefill = false;
};

/// A whole step of all ranks, which share `device`.
Measurement measure_exchange(const std::string& device, const ExchangeCase& shape);

/// One rank's four halves, each with the whole of `device` and with its input already there. The wire buffers
/// are on the device, and the ranks of other nodes run on the CPU. Decode mode only.
std::array<double, 4> measure_halves(const std::string& device, const ExchangeCase& shape);

/// From a store to the doorbell until the last write of a dispatch reaches a provider that only counts.
double measure_proxy(const ExchangeCase& shape);

struct Traffic {
  double writes =
      0;  ///< Of one rank in one step, as its TransferEngine counted them, averaged over the ranks.
  double bytes = 0;
  int64_t wire_buffer_bytes = 0;
  double error = 0;  ///< Of combine's output against double precision, relative to its size.
};

/// Runs one step on the CPU.
Traffic count_traffic(const ExchangeCase& shape);

}  // namespace shunter::bench
