#pragma once

#include <mutex>
#include <optional>

#include "base/deadline.h"
#include "base/descriptor.h"
#include "engine/common/serialization.h"

namespace shunter {

enum class MessageType : uint32_t {
  // A joining node sends this after the handshake, with the protocol version, its node rank and its settings.
  // The value spells "SHUN".
  kHello = 0x4E554853,
  kHeartbeat,        // Has no body. Node 0's first heartbeat also tells a node that it has joined.
  kAllGatherInput,   // One rank's input to a start-up all-gather.
  kAllGatherOutput,  // Every rank's input, from node 0.
  kSchedulerOutput,
  kRunnerOutput,
  kConnectorCommand,
  kConnectorOutput,
  kFailure,  // The body comes from pack_failure().
  kGoodbye,  // Node 0 sends it on a clean shutdown.
  // The handshake precedes the version check, so its two messages must never change their numbers or bodies.
  kChallenge,
  kProof,
  kLateMasks,
  kCopyCommand,
  kCopyReport,
};

/// Upper bound on a message's body until the node has joined.
inline constexpr size_t kMaxHandshakeMessageBytes = 64 << 10;
/// The time limit for connecting, and again for the handshake and the kHello.
inline constexpr Seconds kHandshakeTimeout{5};

struct Message {
  MessageType type;
  Bytes body;
};

/// A TCP connection that carries length-prefixed messages. Its error messages are predicates, such as "closed
/// its connection", to which the catcher adds the peer's name.
class Link {
 public:
  explicit Link(Descriptor socket);

  /// Thread-safe. Throws if the peer has closed the link, or does not take the message within `timeout`.
  void send(MessageType type, ByteView body, Seconds timeout);
  /// Sends a message without a body, unless that would block.
  void try_send(MessageType type);
  /// Returns nullopt if no byte arrives for `timeout`, and keeps a partial message for the next call. Only
  /// one thread may receive at a time.
  std::optional<Message> receive(Seconds timeout, size_t max_bytes);
  /// Half-closes the socket: the peer reads what was sent, and then end-of-file.
  void shutdown_write();
  [[nodiscard]] const Descriptor& socket() const { return socket_; }

 private:
  struct Header {
    MessageType type;
    uint32_t bytes;
  };

  [[nodiscard]] bool is_ready(short event, Seconds timeout) const;
  void write(MessageType type, ByteView body, const Deadline& deadline);
  /// Fills `to`, starting at offset `received_`. Returns false if the rest has not arrived.
  bool read(std::span<std::byte> to, Seconds timeout);

  Descriptor socket_;
  std::mutex sending_;
  Header header_{};
  std::optional<Bytes> body_;  // Set once the whole header has arrived.
  size_t received_ = 0;
};

/// Sends a short message during the rendezvous, and ignores errors. A closed link shows at the next read.
void send_best_effort(Link& link, MessageType type, ByteView body);

}  // namespace shunter
