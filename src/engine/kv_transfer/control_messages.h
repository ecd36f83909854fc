#pragma once

#include <variant>

#include "engine/kv_transfer/peer_memory/map_offer.h"
#include "engine/kv_transfer/prefill_request.h"

// The control messages between each rank of a prefiller and each rank of a decoder, in the order in which a
// KV transfer sends them.
namespace shunter {

/// A prefiller's rank asks for permission to write the pages of the decoder's `transfer_id`.
struct Claim {
  TransferId transfer_id = 0;
  TransferId sender_transfer_id = 0;  // The prefiller's id for the same transfer.
  int32_t sender = 0;                 // The sender's TP rank.
  int32_t senders = 0;                // The sender's TP size.
  MapRequest map;
};

/// The decoder grants or refuses a claim. A refusal that follows a grant asks the sender to stop writing.
struct ClaimReply {
  Claim claim;
  transfer::Bytes descriptor;  // Describes the decoder rank's cache. Empty in a refusal.
  // A grant has one of these two, if the claim asked to map the cache.
  std::optional<MapOffer> offer;
  std::string map_obstacle;
};

/// The sender releases its grant. It sends this only when all the writes that it posted have succeeded.
struct CompletionMessage {
  TransferId transfer_id = 0;
  int32_t writes = 0;    // The number of writes to this rank. Each carries `transfer_id` as its immediate.
  int32_t complete = 0;  // 0 if the sender stopped before it had written everything.
  int32_t cached_tokens = 0;  // The tokens that came from the prefiller's prefix cache.
  int32_t has_snapshot = 0;   // 1 if the writes include `Reservation::snapshot`.
};

/// The sender answers a refusal, once no write under the claim is in flight and none will be posted. Unlike a
/// completion message, this can follow failed writes.
struct WritesStopped {
  Claim claim;
};

/// Needs no answer. Its delivery shows a prefiller that a decoder whose cache it maps is alive.
struct Ping {
  int32_t unused = 0;
};

/// Any message that a decoder receives.
using ControlMessage = std::variant<Claim, CompletionMessage, WritesStopped, Ping>;

transfer::Bytes encode(const ControlMessage& control);
transfer::Bytes encode(const ClaimReply& reply);
// The decode functions throw if the message is truncated.
ControlMessage decode_control_message(transfer::ByteView bytes);
ClaimReply decode_claim_reply(transfer::ByteView bytes);

}  // namespace shunter
