#pragma once

#include <unordered_map>

#include "transfer/state.h"

namespace shunter::transfer {

class Core;

/// Who the peers are, and how they join, leave and are dropped.
class Peers {
 public:
  explicit Peers(Core& core);

  /// Needs no lock. Throws InvalidInput for a number that was never given out.
  [[nodiscard]] PeerState& at(Peer peer) const;
  [[nodiscard]] const std::vector<std::unique_ptr<PeerState>>& all() const { return peers_; }

  /// Begins the handshake, unless the peer is in use.
  PeerState& connect(const Address& address);
  /// Admits the sender of a hello. Throws InvalidInput for any other message from a stranger or a dropped
  /// peer.
  PeerState& sender_of(const Envelope& envelope);
  void note_goodbye(PeerState& peer, bool still_writing);
  /// As TransferEngine::has_stopped.
  bool has_stopped(PeerState& peer);
  /// Fails the peer's operations and cuts its links.
  void drop(PeerState& peer, Outcome outcome, const std::string& reason);
  /// Stops whatever write of a dropped peer's has half landed.
  void cut(const PeerState& peer);
  void drop_overdue(Clock::time_point now);

 private:
  PeerState& find_or_add(const Address& address);
  void link(PeerState& peer);
  void end_epoch(PeerState& peer, Outcome outcome, const std::string& reason);

  Core& core_;
  std::vector<std::unique_ptr<PeerState>> peers_;  ///< Reserved in full, so it never moves.
  const std::unique_ptr<PeerState>* table_ = nullptr;
  std::atomic<int> count_ = 0;
  std::unordered_map<uint64_t, PeerState*> by_session_;
};

}  // namespace shunter::transfer
