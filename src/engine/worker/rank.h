#pragma once

#include <memory>

#include "engine/common/capacity.h"
#include "engine/common/shutdown_state.h"
#include "engine/kv_offload/host_pools.h"
#include "engine/kv_transfer/kv_connector.h"
#include "engine/kv_transfer/peer_memory/shared_cache.h"
#include "engine/worker/device_placement.h"
#include "model/group_collectives.h"
#include "model/next_tokens.h"

namespace shunter {

/// One device with its shard of the model, its KV cache and working memory, and its collectives.
class Rank {
 public:
  /// All ranks construct it together, and get the same capacity. Everything is checked and
  /// allocated before the first weight is copied. `progress` reaches its total once all are on the device.
  Rank(const EngineSettings& settings, ModelPlan& plan, WeightLoader& loader,
       const comm::AllGather& all_gather, const Progress& progress);

  /// Opens the cache to KV transfers, if the engine has a role.
  void open_connector(const EngineSettings& settings, const ModelPlan& plan, ConnectorListener listener,
                      ShutdownState& shutdown);
  /// It is null in an engine without a role.
  [[nodiscard]] KvConnector* connector() const { return connector_.get(); }

  /// All ranks call it together. `pools` must outlive the rank.
  void join_host_tier(const EngineSettings& settings, HostPools& pools, const comm::AllGather& all_gather);
  /// It is null without a host tier.
  [[nodiscard]] CacheCopier* copier() const { return host_tier_.copier.get(); }
  [[nodiscard]] const HostTierShape& host_tier() const { return host_tier_.shape; }

  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] Stream& stream() const { return *stream_; }
  [[nodiscard]] Ops& ops() const { return *ops_; }
  [[nodiscard]] const Shard& shard() const { return shard_; }
  [[nodiscard]] const Capacity& capacity() const { return capacity_; }
  [[nodiscard]] std::vector<CachePart> cache_parts() const;
  [[nodiscard]] const EngineInfo& info() const { return info_; }

  /// Waits until the host tier's `copies` are done with the cache of the first `layers` layers.
  void await_copies(std::span<const CopyId> copies, int64_t layers = INT64_MAX) const;
  /// Starts a step that is queued layer by layer, and returns its `on_cached`. That sends a layer's part of
  /// `kv_chunks`, and then waits for the next layer's part of `copies`, which must outlive it.
  [[nodiscard]] std::function<void(int64_t)> begin_layers(const std::vector<KvChunk>& kv_chunks,
                                                          std::span<const CopyId> copies) const;
  /// Queues the model and the sampler on the stream. `on_cached` follows each layer's cache write.
  void queue_step(const Batch& batch, const DpMetadata& dp_metadata, const ExpertLoad& load,
                  const Sampler& sampler, const std::function<void(int64_t)>& on_cached) const;
  /// Throws if the work that has run so far gave up on another rank.
  void check_peers() const;
  /// I64 [1] on the device: the nanoseconds spent waiting for other ranks. It is null if there are none.
  [[nodiscard]] void* wait_counter() const { return wait_counter_.get(); }

 private:
  void join_peers(const EngineSettings& settings, const ModelPlan& plan, const comm::AllGather& all_gather);
  void agree_on_capacity(const MemoryUse& memory, const comm::AllGather& all_gather);
  /// A decoder's cache is one that prefillers can map, if it can be.
  void allocate_cache(const KvTransferSettings& settings);
  [[nodiscard]] std::unique_ptr<PeerMemory> open_peer_memory() const;
  /// Compares what the nodes have loaded, and sets `weights_checksum_`.
  void agree_on_weights(const NodeSettings& nodes, const ModelFiles& files,
                        const comm::AllGather& all_gather);

  Shard shard_;
  DType activations_;
  bool overlaps_shared_experts_;
  DevicePlacement placement_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Ops> ops_;
  Capacity capacity_;
  EngineInfo info_;
  std::optional<Model> model_;
  uint64_t weights_checksum_ = 0;  // It covers every tensor, and is the same in every layout.
  ScratchBytes scratch_bytes_;
  Memory scratch_;
  int64_t cache_bytes_ = 0;
  std::unique_ptr<SharedCache> shared_cache_;
  std::string map_obstacle_;  // Why a decoder has no `shared_cache_`.
  Memory cache_;
  std::unique_ptr<KvConnector> connector_;
  HostPools::Joined host_tier_;
  Memory wait_counter_;
  // It is declared last, because its destructor waits for the kernels.
  std::unique_ptr<GroupCollectives> collectives_;
};

}  // namespace shunter
