#pragma once

#include <map>
#include <mutex>

#include "engine/kv_transfer/peer_memory/descriptor_inbox.h"
#include "engine/kv_transfer/peer_memory/map_offer.h"
#include "shunter/transfer_types.h"

namespace shunter {

/// One transfer's right to write into a decoder rank's cache. It keeps the cache mapped.
struct MappedCache {
  std::shared_ptr<void> memory;
  MapOffer offer;
};

/// A prefiller rank's mappings of decoders' caches, and its writes into them. A cache is mapped once. A
/// mapping keeps a dead decoder's memory from its successor, so it is dropped as soon as the decoder has
/// gone.
class PeerWriter {
 public:
  /// `timeout` bounds each wait for the device.
  PeerWriter(std::unique_ptr<PeerMemory> peer_memory, Seconds timeout);

  [[nodiscard]] MapRequest request() const;
  /// Throws the reason if the cache cannot be mapped. One thread at a time may call it.
  MappedCache map(transfer::Peer decoder, const MapOffer& offer);

  /// Queues a write on `stream()`. Throws, and queues nothing, if a page lies outside its cache.
  void write(std::span<const std::byte> from, const transfer::Pages& from_pages, const MappedCache& to,
             const transfer::Pages& to_pages, int64_t page_bytes);
  [[nodiscard]] Stream& stream() const { return peer_memory_->stream(); }

  /// Unmaps the caches of this host's decoders that have gone.
  void sweep();
  /// The decoders that are mapped by fabric handle and that no transfer uses. Only a message can tell whether
  /// they are alive.
  std::vector<transfer::Peer> idle_fabric_decoders();
  void unmap(transfer::Peer decoder);

 private:
  struct Mapping {
    transfer::Peer decoder{};
    Descriptor connection;  // A fabric handle comes with none.
    std::shared_ptr<void> memory;
    std::string failure;  // It is set in place of `memory`, and is not tried again.
  };

  Mapping open(transfer::Peer decoder, const MapOffer& offer);

  std::unique_ptr<PeerMemory> peer_memory_;
  Seconds timeout_;
  Shareable sentinel_;  // See MapRequest::sentinel.
  std::mutex mutex_;
  DescriptorInbox inbox_;
  std::map<uint64_t, Mapping> mappings_;  // The key is the cache's identity.
};

}  // namespace shunter
