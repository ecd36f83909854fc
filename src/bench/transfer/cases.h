#pragma once

#include <cstdint>
#include <optional>
#include <string>

// Benchmarks of the TransferEngine, with both sides in this process and host memory. The engine and its
// baseline are checked before they are timed, and take turns, so that a change in the machine's load hits
// both.
namespace shunter::bench {

/// Median seconds for one operation.
struct TransferTimes {
  double engine = 0;
  std::optional<double> peer;
  /// The bare loop with FI_TRANSMIT_COMPLETE, under which a write may complete as soon as it has left.
  std::optional<double> peer_without_delivery;
};

struct WriteCase {
  std::string provider;
  int64_t bytes = 0;  ///< The size of one write or page.
  int pages = 0;      ///< The pages of a paged write. With 0 the writes are plain, each with an immediate.
  int depth = 0;      ///< How many writes or pages are in flight.
};

/// On tcp and shm the baseline, `peer`, is a bare libfabric loop. Other providers have none.
TransferTimes measure_writes(const WriteCase& shape);

/// Times scatters of `bytes` to each of `peers` engines. The baseline, `peer`, makes separate writes instead.
TransferTimes measure_scatter(const std::string& provider, int peers, int64_t bytes);

}  // namespace shunter::bench
