#pragma once

#include <string>
#include <vector>

#include "ops/batch.h"
#include "shunter/transfer_types.h"

// A decoder's request for a prompt's KV cache. Any prefiller with the same settings can serve it.
namespace shunter {

/// Identifies a KV transfer within a DP rank, counting from 1. The decoder's id is also the immediate of the
/// transfer's writes.
using TransferId = uint32_t;

/// Where a CachePart lies in a rank's cache, in bytes. It is the same on all ranks of an engine.
struct PartLayout {
  int64_t offset = 0;
  int64_t stride = 0;  // The distance between pages, or between slots.
  int64_t ring = 1;
  int64_t ring_stride = 0;
};

/// The slot and the pages that a decoder has reserved for a transfer.
struct Reservation {
  TransferId transfer_id = 0;
  int32_t slot = 0;
  int32_t first_page = 0;      // The decoder's prefix cache has the sequence's pages before this index.
  std::vector<int32_t> pages;  // The decoder's page numbers, from `first_page` on.
  // A row for the recurrent state at a page boundary, from which the decoder could go on in a later turn.
  SnapshotTarget snapshot{};
  std::vector<PartLayout> layouts;
  std::vector<transfer::Bytes> addresses;  // The TransferEngine address of each of the decoder's TP ranks.
};

struct PrefillRequest {
  std::vector<std::string> settings;  // The decoder's EngineInfo::handoff_settings.
  std::vector<int32_t> tokens;        // The prefiller computes all but the last.
  std::string cache_salt;
  int32_t priority = 0;
  Reservation reservation;
};

/// Lists the fields once, for a Writer or a Reader.
void visit_reservation(auto& fields, auto& reservation) {
  fields(reservation.transfer_id, reservation.slot, reservation.first_page, reservation.pages,
         reservation.snapshot, reservation.layouts);
  fields.each(reservation.addresses, [&](auto& address) { fields(address); });
}

transfer::Bytes encode(const PrefillRequest& request);
/// Throws InvalidInput if `bytes` is malformed, or if the decoder's settings differ from `settings`.
PrefillRequest decode_prefill_request(transfer::ByteView bytes, const std::vector<std::string>& settings);

/// The protocol's version, which is the first entry of EngineInfo::handoff_settings.
inline constexpr const char* kHandoffProtocol = "hand-off protocol 7";

}  // namespace shunter
