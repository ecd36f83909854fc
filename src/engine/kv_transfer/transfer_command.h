#pragma once

#include "engine/kv_transfer/connector_messages.h"

// What a scheduler, which touches no thread, asks for and is told about hand-offs.
namespace shunter {

struct TransferCommand {
  ConnectorCommand command;  // For the ranks, unless its ticket is 0.
  RequestId request = 0;
  std::vector<int32_t> tokens;  // This and the salt are set in a decoder's opening.
  std::string cache_salt;
  std::string failure;  // For the caller, if the scheduler has ended the request.
};

/// No transfer will touch the hand-off's memory again, on any rank.
struct FinishedTransfer {
  int32_t dp_rank = 0;
  TransferId transfer_id = 0;
  bool complete = false;
};

}  // namespace shunter
