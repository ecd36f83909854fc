#pragma once

#include <variant>

#include "engine/kv_transfer/prefill_request.h"

// What each rank of a prefiller and each rank of a decoder send each other about a hand-off, in this order.
namespace shunter {

/// Asks for leave to write.
struct Claim {
  TransferId transfer_id = 0;
  TransferId sender_transfer_id = 0;  // The prefiller's own ticket.
  int32_t sender = 0;                 // Its rank within its replica.
  int32_t senders = 0;
};

/// A refusal may also follow a grant, and then takes it back.
struct ClaimReply {
  Claim claim;
  transfer::Bytes descriptor;  // Of the rank's cache if the claim is granted, and otherwise empty.
};

/// Gives a grant back, once all the sender's writes have succeeded.
struct CompletionMessage {
  TransferId transfer_id = 0;
  int32_t writes = 0;    // To this rank, each with the ticket as its immediate.
  int32_t complete = 0;  // 0 if the hand-off was abandoned halfway.
};

/// Answers a refusal, once no write under the claim is in flight and none will be posted. Unlike a receipt,
/// it can follow writes that failed.
struct WritesStopped {
  Claim claim;
};

/// For a decoder.
using ControlMessage = std::variant<Claim, CompletionMessage, WritesStopped>;

transfer::Bytes encode(const ControlMessage& control);
transfer::Bytes encode(const ClaimReply& reply);
// These throw if the message is cut short.
ControlMessage decode_control_message(transfer::ByteView bytes);
ClaimReply decode_claim_reply(transfer::ByteView bytes);

}  // namespace shunter
