#pragma once

#include <map>

#include "transfer/core/state.h"

namespace shunter::transfer {

class Core;

/// Moves jobs whose source or target is GPU memory that the NICs cannot reach.
///
/// The writer packs segments into a slot of host memory and writes it to a slot that the peer keeps for it.
/// It then tells the peer where they belong, and the reply frees the slot. Copies to and from the GPU pass
/// through one pinned buffer made at registration, because pinning memory later could wait for a spinning
/// kernel.
class Staging {
 public:
  explicit Staging(Core& core) : core_(core) {}

  /// Allocates the pinned buffer. It is called when GPU memory is registered.
  void prepare();
  /// Posts up to one slot of the job. Returns false if the job must wait.
  bool post_next(Job& job);
  void slot_written(const WorkRequest& work);
  void serve_open(PeerState& peer, const ControlMessage& request);
  void serve_unpack(PeerState& peer, const ControlMessage& request);
  /// Releases the peer's slots, at the end of its epoch.
  void forget(PeerState& peer);

 private:
  static constexpr int kSlots = 4;
  struct Slot {
    Job* job = nullptr;  ///< Null while the slot is free.
    Bytes unpack;        ///< The request that follows the write.
  };
  struct PeerSlots {
    RegionState* inbound = nullptr;
    RegionState* outbound = nullptr;
    std::optional<Descriptor> remote;  ///< The peer's inbound slots.
    std::array<Slot, kSlots> slots;
  };

  void open(PeerState& peer, PeerSlots& slots_of_peer);
  int64_t pack(const Job& job, std::byte* slot, Encoder& unpack);

  Core& core_;
  Memory pinned_;
  std::map<Peer, PeerSlots> peer_slots_;
};

}  // namespace shunter::transfer
