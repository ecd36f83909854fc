#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shunter::transfer {

using Seconds = std::chrono::duration<double>;

/// Misbehaviour for tests. Only the "local" provider reads it.
struct Faults {
  uint64_t seed = 0;
  /// Each write and message is held for a random time up to this, so they land in any order.
  Seconds max_delay{0};
  Seconds latency{0};  ///< And for this long in any case.
  /// Like a killed process: after this many writes to it, the NIC goes silent in both directions.
  std::optional<int64_t> drop_after_writes;
  /// Fails what EFA would: an empty write without a valid address and key, or one from an unknown writer.
  bool efa_rules = false;
};

struct Options {
  /// "efa", "efa-direct", "verbs", "verbs;ofi_rxm", "tcp", "shm", "local" (within this process), or "auto":
  /// the first of efa, verbs and tcp that has a NIC.
  std::string provider = "auto";
  /// One endpoint is opened for each name, and a name may repeat. Empty: the NICs nearest the GPU, and
  /// for tcp the loopback interface.
  std::vector<std::string> nics;
  /// What peers' errors call this engine, such as "rank 5". At most 100 bytes. Empty: the process id.
  std::string name;
  /// The CUDA device whose memory can be registered and whose kernels can use flags. Unset: host only.
  std::optional<int> gpu;
  /// Stages GPU memory through pinned memory even where the provider could register it.
  bool stage_gpu_memory = false;

  Seconds timeout{30};                 ///< For operations that give none.
  int max_operations = 4096;           ///< Unfinished at once. Beyond this, posting throws Overloaded.
  int max_operations_per_peer = 1024;  ///< The same for one peer, so that a stalled one leaves room.
  int max_pieces_per_peer = 64;        ///< Work requests that one NIC holds for one peer.

  /// The cores of the polling thread. Unset: those nearest the NICs. Empty: it is not pinned.
  std::optional<std::vector<int>> cpus;
  Seconds spin{1e-3};       ///< How long the polling thread goes on polling, and yielding, after any work.
  Seconds max_sleep{2e-3};  ///< After that it sleeps between polls, longer and longer up to this.

  std::optional<int> verbs_port;       ///< Unset: the first active one.
  std::optional<int> verbs_gid_index;  ///< Unset: discovered.
  Faults faults;
};

}  // namespace shunter::transfer
