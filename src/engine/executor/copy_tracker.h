#pragma once

#include <map>

#include "engine/common/shutdown_state.h"
#include "engine/executor/request_queue.h"
#include "engine/kv_offload/copy_messages.h"
#include "model/weights/shard.h"

namespace shunter {

/// Joins the CopyReports of each DP rank's TP ranks, for the engine loop. It is thread-safe.
class CopyTracker {
 public:
  CopyTracker(std::shared_ptr<RequestQueue> queue, const Layout& layout);

  void on_command(const CopyCommand& command);
  void on_report(const CopyReport& report);
  /// Returns once every rank has finished `jobs`. Throws if the engine shuts down, or after `timeout`.
  void await(int dp_rank, std::span<const CopyId> jobs, const ShutdownState& shutdown, Seconds timeout);

 private:
  const std::shared_ptr<RequestQueue> queue_;
  const int tensor_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::vector<PoolSize> pools_;                       // As each rank sees its own.
  std::map<std::pair<int, CopyId>, int> ranks_left_;  // By DP rank and job.
};

}  // namespace shunter
