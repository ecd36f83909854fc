#pragma once

#include <functional>

#include "engine/kv_transfer/prefill_request.h"
#include "shunter/engine.h"

// The messages between the engine loop and the ranks' KV connectors. Unlike steps, they do not queue behind
// the device's work.
namespace shunter {

/// Opens or aborts a KV transfer on every TP rank of `dp_rank`. Each rank answers an opening command with
/// exactly one `finished` output, even if the transfer is aborted.
struct ConnectorCommand {
  int32_t dp_rank = 0;
  TransferId transfer_id = 0;
  bool abort = false;
  Reservation reservation;  // Set only when the command opens a transfer.
};

/// The part of an outgoing transfer that one step of a prefiller computes.
struct KvChunk {
  TransferId transfer_id = 0;
  int32_t slot = 0;
  int32_t first_page = 0;      // The index of pages[0] in the sequence's page table.
  std::vector<int32_t> pages;  // Page numbers in the prefiller's cache.
  int32_t final_length = 0;    // The total of computed tokens in the last chunk, and 0 in the others.
  int32_t cached_tokens = 0;   // The tokens that came from the prefiller's prefix cache.
  int32_t snapshot_row = 0;    // In the last chunk, the row that has `Reservation::snapshot`, if any.
};

/// One rank's report on a transfer.
struct ConnectorOutput {
  int32_t rank = 0;
  TransferId transfer_id = 0;
  bool finished = false;  // The transfer will not touch this rank's memory again.
  std::string failure;    // Why a finished transfer is incomplete. Empty on success.
  // A decoder's rank answers the opening command with these three, which go into the prefill request.
  transfer::Bytes address;
  std::vector<PartLayout> layouts;
  std::vector<std::string> settings;
  HandoffTimeline timeline;   // Set by a prefiller's rank when it finishes.
  int32_t cached_tokens = 0;  // Set by a decoder's rank when it finishes, from the completion messages.
  bool has_snapshot = false;  // So is this.
};

/// Receives a connector's outputs, on any thread.
using ConnectorListener = std::function<void(ConnectorOutput output)>;

transfer::Bytes encode(const ConnectorCommand& command);
transfer::Bytes encode(const ConnectorOutput& output);
ConnectorCommand decode_connector_command(transfer::ByteView bytes);
ConnectorOutput decode_connector_output(transfer::ByteView bytes);

}  // namespace shunter
