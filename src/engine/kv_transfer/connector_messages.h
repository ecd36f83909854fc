#pragma once

#include <functional>

#include "engine/kv_transfer/prefill_request.h"
#include "shunter/engine.h"

// What an engine's thread and its ranks tell each other about a hand-off. Unlike steps, these do not queue
// behind the device's work.
namespace shunter {

/// For all ranks of a replica. Each answers an opening with one settlement, abandoned or not.
struct ConnectorCommand {
  int32_t dp_rank = 0;
  TransferId transfer_id = 0;
  bool abort = false;
  Reservation reservation;  // Of an opening.
};

/// What a step computes of a prefiller's hand-off.
struct KvChunk {
  TransferId transfer_id = 0;
  int32_t slot = 0;
  int32_t first_page = 0;      // Its place among the sequence's.
  std::vector<int32_t> pages;  // The prefiller's own.
  int32_t final_length = 0;    // In the last one, the tokens computed in all. Otherwise 0.
};

struct ConnectorOutput {
  int32_t rank = 0;
  TransferId transfer_id = 0;
  bool finished = false;  // No transfer will touch this rank's memory for the hand-off again.
  std::string failure;    // Of a settlement, unless everything arrived.
  // A decoder's rank first says how to reach it.
  transfer::Bytes address;
  std::vector<PartLayout> layouts;
  std::vector<std::string> settings;
  HandoffTimeline timeline;  // From a prefiller's rank.
};

/// Called on any thread.
using ConnectorListener = std::function<void(ConnectorOutput output)>;

transfer::Bytes encode(const ConnectorCommand& command);
transfer::Bytes encode(const ConnectorOutput& output);
ConnectorCommand decode_connector_command(transfer::ByteView bytes);
ConnectorOutput decode_connector_output(transfer::ByteView bytes);

}  // namespace shunter
