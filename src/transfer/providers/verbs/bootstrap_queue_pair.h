#pragma once

#include "transfer/providers/verbs/handshake.h"
#include "transfer/providers/verbs/queue_pair.h"

namespace shunter::transfer::verbs {

/// An endpoint's address, which names its UD queue pair. It is sent as raw bytes.
struct Address {
  static constexpr uint32_t kFormat = 0x31425653;  // These bytes spell "SVB1".

  uint32_t format = kFormat;
  PortAddress port;
  uint64_t identity = 0;  ///< It is random, since a restarted peer may get the same queue pair number.
  uint64_t qp_number = 0;
};

struct Datagram {
  Address from;
  uint64_t to = 0;  ///< The receiver's identity.
  Handshake::Hello hello;
  QueuePairAddress messages;
  QueuePairAddress writes;
  uint32_t unused = 0;
};
static_assert(std::has_unique_object_representations_v<Datagram>, "padding would go on the wire");

/// The unreliable datagram (UD) queue pair that carries the handshakes of the reliable (RC) ones.
class BootstrapQueuePair {
 public:
  // A whole cluster may connect at once. A lost datagram is sent again.
  static constexpr int kReceives = 256;
  static constexpr int kSends = 64;

  BootstrapQueuePair(const Port& port, ibv_cq* completion_queue);

  [[nodiscard]] const Address& address() const { return address_; }
  /// Returns why `remote` cannot be reached from here, or an empty string if nothing rules it out.
  [[nodiscard]] std::string why_unreachable(const Address& remote) const;

  /// Drops the datagram if the send queue is full. `address_handle` must outlive this object's queue pair.
  void send(const Datagram& datagram, ibv_ah* address_handle, const Address& to);
  /// Handles any completion of this queue pair. Returns a received datagram that is well formed and for us.
  std::optional<Datagram> complete(const ibv_wc& completion);

 private:
  struct Slot {
    ibv_grh header;  // The NIC writes this in front of every datagram that it receives.
    Datagram datagram;
    WorkTag tag;
  };

  void post_receive(Slot& slot);

  std::vector<Slot> slots_;  // The receive slots come first, then a ring of send slots.
  Owned<ibv_mr> region_;
  Owned<ibv_qp> pair_;
  Address address_;
  size_t sends_posted_ = 0;
  size_t sends_completed_ = 0;
};

}  // namespace shunter::transfer::verbs
