#pragma once

#include "transfer/verbs/handshake.h"
#include "transfer/verbs/queue_pair.h"

namespace shunter::transfer::verbs {

/// An endpoint's address: its datagram queue pair. It travels as it lies in memory.
struct Address {
  static constexpr uint32_t kFormat = 0x31425653;  // "SVB1"

  uint32_t format = kFormat;
  PortAddress port;
  uint64_t identity = 0;  ///< Random, since a restarted peer may get the same queue pair number.
  uint64_t pair_number = 0;
};

struct Datagram {
  Address from;
  uint64_t to = 0;  ///< The receiver's identity.
  Handshake::Greeting greeting;
  PairAddress messages;
  PairAddress writes;
  uint32_t unused = 0;
};
static_assert(std::has_unique_object_representations_v<Datagram>, "padding would go on the wire");

/// The unreliable datagram queue pair, over which reliable ones are joined.
class Greeter {
 public:
  static constexpr int kReceives = 256;  // A whole cluster may greet at once. What is lost is sent again.
  static constexpr int kSends = 64;

  Greeter(const Port& port, ibv_cq* completions);

  [[nodiscard]] const Address& address() const { return address_; }
  /// Why `remote` cannot be reached from here. Empty if it may be.
  [[nodiscard]] std::string fault_in(const Address& remote) const;

  /// Drops the datagram if too many are under way. `route` must outlive this object's queue pair.
  void send(const Datagram& datagram, ibv_ah* route, const Address& to);
  /// Takes any completion of this queue pair. Returns what it brought, if that is well formed and for us.
  std::optional<Datagram> complete(const ibv_wc& completion);

 private:
  struct Slot {
    ibv_grh header;  // Written by the NIC in front of what it receives.
    Datagram datagram;
    Ticket ticket;
  };

  void post_receive(Slot& slot);

  std::vector<Slot> slots_;  // The receives, then a ring of sends.
  Owned<ibv_mr> region_;
  Owned<ibv_qp> pair_;
  Address address_;
  size_t sends_posted_ = 0;
  size_t sends_completed_ = 0;
};

}  // namespace shunter::transfer::verbs
