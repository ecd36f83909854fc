#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shunter/transfer_types.h"

namespace shunter::comm {

using transfer::Bytes;
using transfer::Seconds;

/// A cudaStream_t. The CPU ignores it, and does the work before the call returns.
using StreamHandle = void*;

/// The bootstrap all-gather. It returns every rank's blob, by rank, once all have called it. Blobs differ in
/// length. It is called only while a Group, an Exchange or an AllReduce is constructed, on the constructing
/// thread.
using AllGather = std::function<std::vector<Bytes>(const Bytes& mine)>;

/// Returns one AllGather for each of `ranks` threads of this process. After `timeout` they throw, naming the
/// ranks that are late.
std::vector<AllGather> gather_between_threads(int ranks, Seconds timeout = Seconds(600));

inline constexpr int kMaxRanks = 1024;

struct GroupOptions {
  int rank = 0;
  int ranks = 1;
  AllGather all_gather;  ///< A group of one rank needs none.

  /// The CUDA device. If it is unset, the group runs on the CPU.
  std::optional<int> gpu;
  /// The most SMs that a kernel occupies. 0 means all.
  int sms = 0;

  /// This many consecutive ranks make a node: they map each other's memory, and reach all others through the
  /// TransferEngine. 0 means as many as can, which is a host or an NVLink rack.
  int ranks_per_node = 0;
  /// These are read only if there are several nodes. Their `name` and `gpu` are replaced.
  transfer::Options transfer;
  /// Keeps the buffers that travel between nodes on the GPU, even if the TransferEngine must stage them.
  bool wire_buffers_on_gpu = false;
  /// Ranks with the same value can pass file descriptors to each other. If it is empty, it is detected.
  std::string host;

  /// The limit on every wait until the end of an exchange's first step. The AllGather has its own.
  Seconds startup_timeout{600};
};

class GroupState;

/// A communicator: the ranks that work together, and the ways in which they reach each other. Copies refer to
/// the same group.
class Group {
 public:
  /// Every rank constructs it together. If one fails, all throw its error.
  explicit Group(const GroupOptions& options);
  explicit Group(std::shared_ptr<GroupState> state) : state_(std::move(state)) {}

  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;
  [[nodiscard]] int ranks_per_node() const;
  /// How this node shares memory: "pointers", "shared memory", "cuMem descriptors" or "fabric handles".
  [[nodiscard]] std::string peer_memory() const;
  /// The provider between nodes. It is empty if there is one node, and so no TransferEngine and no proxy.
  [[nodiscard]] std::string transport() const;
  /// What this rank has written to other nodes.
  [[nodiscard]] transfer::Statistics statistics() const;

 private:
  friend class AllReduce;
  friend class Exchange;
  std::shared_ptr<GroupState> state_;
};

}  // namespace shunter::comm
