#pragma once

#include <variant>

#include "engine/handoff/order.h"

// What each rank of a prefiller and each rank of a decoder send each other about a hand-off, in this order.
namespace shunter {

/// Asks for leave to write.
struct Claim {
  Ticket ticket = 0;
  Ticket buffer = 0;   // The prefiller's own ticket.
  int32_t sender = 0;  // Its rank within its replica.
  int32_t senders = 0;
};

/// A refusal may also follow a grant, and then takes it back.
struct Verdict {
  Claim claim;
  transfer::Bytes descriptor;  // Of the rank's cache if the claim is granted, and otherwise empty.
};

/// Gives a grant back, once all the sender's writes have succeeded.
struct Receipt {
  Ticket ticket = 0;
  int32_t writes = 0;    // To this rank, each with the ticket as its immediate.
  int32_t complete = 0;  // 0 if the hand-off was abandoned halfway.
};

/// Answers a refusal, once no write under the claim is in flight and none will be posted. Unlike a receipt,
/// it can follow writes that failed.
struct Stopped {
  Claim claim;
};

/// For a decoder.
using Note = std::variant<Claim, Receipt, Stopped>;

transfer::Bytes encode(const Note& note);
transfer::Bytes encode(const Verdict& verdict);
// These throw if the message is cut short.
Note decode_note(transfer::ByteView bytes);
Verdict decode_verdict(transfer::ByteView bytes);

}  // namespace shunter
