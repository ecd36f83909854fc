#pragma once

#include <future>
#include <map>
#include <mutex>
#include <optional>

#include "engine/common/timed_join_thread.h"
#include "engine/kv_transfer/peer_memory/map_offer.h"

namespace shunter {

/// A decoder rank's KV cache, in memory that prefillers can map: those of its NVLink fabric if it has fabric
/// handles, and otherwise those of its host.
class SharedCache {
 public:
  /// Throws if the device cannot share memory at all. `timeout` bounds each wait for the device.
  SharedCache(std::unique_ptr<PeerMemory> peer_memory, const SharedLayout& layout, Seconds timeout);

  [[nodiscard]] void* data() const { return shared_.memory.get(); }

  /// Lets a prefiller's rank write under `ticket`, or throws the reason why it cannot map the cache.
  MapOffer offer(const MapRequest& request, int32_t slot, uint64_t ticket);

  // One thread calls these three.
  /// Stops every write under the ticket that has not begun.
  void revoke(int32_t slot, uint64_t ticket);
  /// After `revoke`, whether a write by this prefiller's rank may still land.
  bool is_writing(const MapRequest& request, uint64_t ticket);
  /// Notes which prefillers have ended: their connection has closed, or their sentinel has been freed.
  void sweep();

 private:
  struct Writer {
    int64_t index = 0;
    Descriptor connection;         // It is open while a prefiller of this host has the cache's descriptor.
    std::optional<Deadline> gone;  // Once this has passed, the prefiller and its kernels have ended.
  };
  /// Asks the driver about one writer's sentinel. It has a thread because a host that is down blocks the
  /// call.
  struct SentinelCheck {
    SentinelCheck(std::shared_ptr<PeerMemory> peer_memory, const FabricHandle& sentinel);

    std::future<bool> is_freed;
    std::optional<TimedJoinThread> thread;
    Deadline next;  // The writer is not checked again before this.
  };

  std::shared_ptr<PeerMemory> peer_memory_;
  SharedLayout layout_;
  Seconds timeout_;
  uint64_t identity_;
  Shareable shared_;
  std::string fabric_obstacle_;  // It is empty if the cache has a fabric handle.
  std::mutex mutex_;
  std::map<uint64_t, Writer> writers_;
  std::map<uint64_t, SentinelCheck> checks_;  // Both maps have the same keys. Only `is_writing` adds to this.
};

}  // namespace shunter
