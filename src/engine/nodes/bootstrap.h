#pragma once

#include <condition_variable>

#include "engine/nodes/nodes.h"

namespace shunter {

/// The all-gather of start-up, between the threads of all nodes. Node 0 collects the blobs.
class Bootstrap {
 public:
  Bootstrap(Nodes& nodes, ShutdownState& shutdown, Seconds timeout);

  /// On the rank's own thread. Throws if the engine ends meanwhile, or names the ranks that are late.
  std::vector<Bytes> gather(int rank, const Bytes& mine);
  /// Takes a kAllGatherInput or a kAllGatherOutput.
  void on_message(const Message& message);

 private:
  void contribute(int rank, Bytes blob);
  [[nodiscard]] std::string missing_ranks() const;

  Nodes& nodes_;
  ShutdownState& shutdown_;
  Seconds timeout_;
  std::mutex mutex_;
  std::condition_variable round_ended_;
  std::vector<std::optional<Bytes>> contributions_;  // On node 0, by rank.
  std::vector<Bytes> result_;
  int64_t rounds_ = 0;
};

}  // namespace shunter
