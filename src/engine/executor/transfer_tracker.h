#pragma once

#include <map>
#include <mutex>

#include "engine/executor/request_queue.h"
#include "engine/kv_transfer/transfer_command.h"

namespace shunter {

/// Joins the reports of a replica's ranks on each hand-off into events for the caller, and settlements for
/// the engine's thread. It works on the reporters' threads, because the engine's is mostly waiting for a
/// step.
class TransferTracker {
 public:
  TransferTracker(std::shared_ptr<RequestQueue> queue, EngineRole role, int tensor_parallel_size)
      : queue_(std::move(queue)), role_(role), ranks_(tensor_parallel_size) {}

  /// Before the ranks get its command.
  void on_command(const TransferCommand& transfer_command);
  void on_output(ConnectorOutput output);

 private:
  struct Transfer {
    RequestId request = 0;
    PrefillRequest prefill;  // A decoder's.
    int opened = 0;
    int finished = 0;
    bool failed = false;
    int64_t bytes = 0;
  };

  void complete_prefill_request(Transfer& entry, ConnectorOutput output);
  void count_sent(Transfer& entry, ConnectorOutput output);

  std::shared_ptr<RequestQueue> queue_;
  EngineRole role_;
  int ranks_;
  std::mutex mutex_;
  std::map<std::pair<int32_t, TransferId>, Transfer> transfers_;  // By replica and ticket.
};

}  // namespace shunter
