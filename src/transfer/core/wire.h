#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "transfer/common/encoding.h"
#include "transfer/providers/provider.h"

// What engines tell each other. Integers are little-endian. Every record begins with its kind and the
// protocol's version, and ends with a checksum. Decoding throws InvalidInput, with the reason.
namespace shunter::transfer {

inline constexpr uint32_t kWireVersion = 2;
inline constexpr size_t kMaxNameBytes = 100;

struct Address {
  uint64_t session = 0;  ///< It is random, so an engine that restarts is another peer.
  std::string provider;
  std::string name;
  std::vector<Bytes> endpoints;  ///< One address for each NIC.
  /// Whether all its NICs revoke writes. EFA emulates a write if either side must, so both sides count.
  bool revokes_writes = true;
};

struct Descriptor {
  Address owner;
  uint64_t region = 0;  ///< The region's number, which a session never reuses.
  int64_t bytes = 0;
  std::vector<RemoteKey> keys;  ///< One for each NIC, or none if the region is staged.
};

/// The comments give each message's body. All but kReply and kGoodbye are answered with a kReply.
enum class MessageType : uint8_t {
  kHello,        ///< The sender's address.
  kGoodbye,      ///< A byte, which is 1 if the sender has writes to the receiver in flight.
  kReply,        ///< The descriptor of the slots for kOpenStaging, otherwise nothing.
  kUser,         ///< The caller's bytes.
  kAttach,       ///< A descriptor, which its owner confirms.
  kRevoke,       ///< A region's number. It is answered once the writes queued before it have ended.
  kFence,        ///< Nothing. It is answered like kRevoke.
  kCount,        ///< The immediate of a write that took several NICs, or was staged.
  kOpenStaging,  ///< Nothing.
  kUnpack,       ///< The numbers of the slots' region, the slot and the target; then offsets and sizes.
};

struct ControlMessage {
  MessageType type = MessageType::kGoodbye;
  uint64_t from = 0;  ///< This and `to` are the two engines' sessions.
  uint64_t to = 0;
  uint32_t generation = 0;  ///< How often the sender has dropped the receiver.
  uint64_t token = 0;       ///< This pairs a reply with its request.
  /// The message goes over this many NICs and takes effect with the last copy, when each of those NICs has
  /// put its earlier writes in memory.
  int copies = 1;
  bool accepted = true;  ///< Only a reply uses this.
  ByteView body;
};

Bytes encode(const Address& address);
Bytes encode(const Descriptor& descriptor);
void encode(const ControlMessage& message, Bytes& out);

Address decode_address(ByteView bytes);
Descriptor decode_descriptor(ByteView bytes);
/// The body points into `bytes`.
ControlMessage decode_message(ByteView bytes);

}  // namespace shunter::transfer
