#pragma once

#include <map>
#include <mutex>

#include "engine/executor/request_queue.h"
#include "engine/kv_transfer/transfer_command.h"

namespace shunter {

/// Joins what the TP ranks of a DP rank report about each KV transfer into events for the engine's caller,
/// and into FinishedTransfers for the engine loop. It works on the reporters' threads, because the engine
/// loop is mostly waiting for a step.
class TransferTracker {
 public:
  TransferTracker(std::shared_ptr<RequestQueue> queue, EngineRole role, int tensor_parallel_size)
      : queue_(std::move(queue)), role_(role), ranks_(tensor_parallel_size) {}

  /// It must be called before the ranks get the command.
  void on_command(const TransferCommand& transfer_command);
  void on_output(ConnectorOutput output);

 private:
  struct Transfer {
    RequestId request = 0;
    // Only a decoder uses these two.
    PrefillRequest prefill;
    std::vector<uint64_t> page_hashes;
    int opened = 0;    // The ranks that have given their address.
    int finished = 0;  // The ranks that are done with the memory.
    bool has_snapshot = true;
    bool failed = false;
    int64_t bytes = 0;
  };

  void complete_prefill_request(Transfer& entry, ConnectorOutput output);
  void count_sent(Transfer& entry, ConnectorOutput output);

  std::shared_ptr<RequestQueue> queue_;
  EngineRole role_;
  int ranks_;
  std::mutex mutex_;
  std::map<std::pair<int32_t, TransferId>, Transfer> transfers_;  // The key starts with the DP rank.
};

}  // namespace shunter
