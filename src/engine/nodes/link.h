#pragma once

#include <mutex>
#include <optional>

#include "base/deadline.h"
#include "base/descriptor.h"
#include "engine/common/serialization.h"

namespace shunter {

enum class MessageType : uint32_t {
  // "SHUN". From a node that joins, after the handshake: the protocol's version, its number and its settings.
  kHello = 0x4E554853,
  kHeartbeat,        // Nothing. It shows that a node is alive, and first that it was let in.
  kAllGatherInput,   // A rank's part of an all-gather.
  kAllGatherOutput,  // All the parts.
  kSchedulerOutput,
  kRunnerOutput,
  kConnectorCommand,
  kConnectorOutput,
  kFailure,  // Whether it was bad input, and the cause.
  kGoodbye,  // From node 0, when it shuts down.
  // The handshake. It comes before versions are compared, so these two keep their numbers and their bodies.
  kChallenge,
  kProof,
};

/// Upper bound on a message that comes before a node is let in.
inline constexpr size_t kMaxHandshakeMessageBytes = 64 << 10;
/// For a connection to open, and to say what it is.
inline constexpr Seconds kHandshakeTimeout{5};

struct Message {
  MessageType type;
  Bytes body;
};

/// A TCP connection that carries whole messages. Its errors complete a sentence about the other end.
class Link {
 public:
  explicit Link(Descriptor socket);

  /// Any thread may call it.
  void send(MessageType type, ByteView body, Seconds timeout);
  /// Sends an empty message if that takes no waiting.
  void try_send(MessageType type);
  /// Nothing if no whole message came in time. One thread at a time.
  std::optional<Message> receive(Seconds timeout, size_t max_bytes);
  /// Lets the other end read what was sent, and then see the end.
  void shutdown_write();
  [[nodiscard]] const Descriptor& socket() const { return socket_; }

 private:
  struct Header {
    MessageType type;
    uint32_t bytes;
  };

  [[nodiscard]] bool is_ready(short event, Seconds timeout) const;
  void write(MessageType type, ByteView body, const Deadline& deadline);
  /// Fills `to` from `received_` on. False if the rest has not come.
  bool read(std::span<std::byte> to, Seconds timeout);

  Descriptor socket_;
  std::mutex sending_;
  Header header_{};
  std::optional<Bytes> body_;  // Once the header is whole.
  size_t received_ = 0;
};

/// Sends a short message during the rendezvous. If the other end has gone, that shows at the next read.
void send_best_effort(Link& link, MessageType type, ByteView body);

}  // namespace shunter
