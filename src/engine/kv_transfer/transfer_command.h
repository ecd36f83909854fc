#pragma once

#include "engine/kv_transfer/connector_messages.h"

// The scheduler's interface to KV transfers. It is plain data, so the scheduler needs no threads or locks.
namespace shunter {

struct TransferCommand {
  ConnectorCommand command;  // The ranks get it unless its transfer_id is 0.
  RequestId request = 0;
  std::vector<int32_t> tokens;  // This and the next two are set when a decoder opens a transfer.
  std::string cache_salt;
  int32_t priority = 0;
  std::vector<uint64_t> page_hashes;  // They go with `tokens`, and tell a router which prefixes it has.
  std::string failure;  // The cause to report to the caller, if the scheduler has failed the request.
};

/// Tells the scheduler that a transfer will not touch its memory again, on any rank.
struct FinishedTransfer {
  int32_t dp_rank = 0;
  TransferId transfer_id = 0;
  bool complete = false;
  int32_t cached_tokens = 0;  // On a decoder: what the prefiller found in its prefix cache.
  bool has_snapshot = false;  // On a decoder: the prefiller has written `Reservation::snapshot`.
};

}  // namespace shunter
