#pragma once

#include <unordered_map>

#include "transfer/core/state.h"

namespace shunter::transfer {

class Core;

/// The table of peers, and their connection state: handshake, goodbye and drop.
class Peers {
 public:
  explicit Peers(Core& core);

  /// This needs no lock. It throws InvalidInput for a number that was never given out.
  [[nodiscard]] PeerState& at(Peer peer) const;
  [[nodiscard]] const std::vector<std::unique_ptr<PeerState>>& all() const { return peers_; }

  /// Begins the handshake, unless the peer is connected or connecting already.
  PeerState& connect(const Address& address);
  /// Finds a message's sender, and admits it if the message is a hello. Throws InvalidInput for any other
  /// message from an unknown or dropped peer.
  PeerState& sender_of(const ControlMessage& message);
  void note_goodbye(PeerState& peer, bool still_writing);
  /// Implements TransferEngine::has_stopped.
  bool has_stopped(PeerState& peer);
  /// Fails the peer's operations and disconnects it on every NIC.
  void drop(PeerState& peer, Outcome outcome, const std::string& reason);
  /// Disconnects a dropped peer on every NIC, which stops any of its writes that has half landed.
  void cut(const PeerState& peer);
  void drop_overdue(Clock::time_point now);

 private:
  PeerState& find_or_add(const Address& address);
  void link(PeerState& peer);
  void end_epoch(PeerState& peer, Outcome outcome, const std::string& reason);

  Core& core_;
  std::vector<std::unique_ptr<PeerState>> peers_;  ///< This is reserved in full, so that `at` needs no lock.
  const std::unique_ptr<PeerState>* table_ = nullptr;
  std::atomic<int> count_ = 0;
  std::unordered_map<uint64_t, PeerState*> by_session_;
};

}  // namespace shunter::transfer
