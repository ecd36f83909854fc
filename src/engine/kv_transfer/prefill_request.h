#pragma once

#include <string>
#include <vector>

#include "shunter/transfer_types.h"

// What a decoder asks of a prefiller. It does not depend on which prefiller gets it.
namespace shunter {

/// Numbers a replica's hand-offs, from 1. A decoder's is also the immediate of their writes.
using TransferId = uint32_t;

/// Where a CachePart lies in a rank's cache, in bytes. It is the same on all ranks of an engine.
struct PartLayout {
  int64_t offset = 0;
  int64_t stride = 0;  // Between pages, or slots.
  int64_t ring = 1;
  int64_t ring_stride = 0;
};

/// The memory that a decoder has reserved.
struct Reservation {
  TransferId transfer_id = 0;
  int32_t slot = 0;
  int32_t first_page = 0;      // The decoder has the pages before it.
  std::vector<int32_t> pages;  // From there on.
  std::vector<PartLayout> layouts;
  std::vector<transfer::Bytes> addresses;  // Of each rank of the replica.
};

struct PrefillRequest {
  std::vector<std::string> settings;  // As in EngineInfo.
  std::vector<int32_t> tokens;        // All but the last are to be computed.
  std::string cache_salt;
  Reservation reservation;
};

/// Lists the fields once, for a Writer or a Reader.
void visit_reservation(auto& fields, auto& reservation) {
  fields(reservation.transfer_id, reservation.slot, reservation.first_page, reservation.pages,
         reservation.layouts);
  fields.each(reservation.addresses, [&](auto& address) { fields(address); });
}

transfer::Bytes encode(const PrefillRequest& request);
/// Throws InvalidInput if it is malformed, or if its decoder's settings are not `settings`.
PrefillRequest decode_prefill_request(transfer::ByteView bytes, const std::vector<std::string>& settings);

/// The first of an engine's hand-off settings.
inline constexpr const char* kHandoffProtocol = "hand-off protocol 3";

}  // namespace shunter
