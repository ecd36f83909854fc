#pragma once

#include <map>

#include "engine/common/settings.h"
#include "engine/kv_offload/cache_copier.h"
#include "engine/kv_offload/copy_messages.h"
#include "shunter/group.h"

namespace shunter {

/// This process's memory of the host tier. The DP ranks of a node share one pool. A DP rank that spans nodes
/// has a pool to itself, of which each node holds the heads of its own TP ranks.
class HostPools {
 public:
  /// What one rank brings.
  struct Member {
    Device& device;
    std::optional<int> gpu;
    int sharers;
    Shard shard;
    std::vector<CachePart> parts;
    int pages;
  };

  struct Joined {
    HostTierShape shape;
    std::unique_ptr<CacheCopier> copier;  // It is null if there is no tier.
  };

  /// `shutdown` must outlive it, and it must outlive the copiers.
  HostPools(CopyListener listener, ShutdownState& shutdown)
      : listener_(std::move(listener)), shutdown_(shutdown) {}

  /// All ranks call it together, and get the same shape. A tier that cannot be had is logged and left out.
  Joined join(const EngineSettings& settings, const Member& member, const comm::AllGather& all_gather);
  /// Starts a rank's copier and the pinning of its pool, and reports the pool's size. No rank may be
  /// capturing a graph.
  void start(int rank, CacheCopier& copier);

 private:
  const CopyListener listener_;
  ShutdownState& shutdown_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<HostPool>> pool_of_rank_;
};

}  // namespace shunter
