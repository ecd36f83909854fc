#pragma once

#include <cstdint>
#include <optional>
#include <string>

// Benchmarks of the TransferEngine, with both sides in this process and host memory. Each contender's bytes
// are checked before it is timed, and contenders take turns, so that a change in the machine's load hits them
// all.
namespace shunter::bench {

/// Median seconds for one operation.
struct TransferTimes {
  double engine = 0;
  std::optional<double> peer;
  /// The bare loop again, when a write may complete as soon as it has left, which tells the sender less.
  std::optional<double> peer_without_delivery;
};

struct WriteCase {
  std::string provider;
  int64_t bytes = 0;  ///< Of one write or page.
  int pages = 0;      ///< In one paged write. 0: plain writes, each with an immediate.
  int depth = 0;      ///< Writes or pages in flight.
};

/// On tcp and shm the peer is a bare libfabric loop. Other providers have none.
TransferTimes measure_writes(const WriteCase& shape);

/// Scatters of `bytes` to each of `peers` engines. The peer makes each one of as many separate writes.
TransferTimes measure_scatter(const std::string& provider, int peers, int64_t bytes);

}  // namespace shunter::bench
