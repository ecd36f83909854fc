#pragma once

#include "engine/kv_transfer/connector_messages.h"
#include "model/layers/cache_part.h"

// Which bytes of a prefiller's rank go where in a decoder of any layout. It touches no memory.
namespace shunter {

/// One rank's cache.
struct CacheMap {
  std::byte* data = nullptr;
  int64_t bytes = 0;
  Shard shard;
  int64_t layers = 0;
  std::vector<CachePart> parts;  // In order of their layers.

  [[nodiscard]] PartLayout layout_of(const CachePart& part) const;
  [[nodiscard]] std::vector<PartLayout> layouts() const;
};

/// A PagedWrite that owns its lists.
struct PageCopy {
  struct Side {
    std::vector<int32_t> indices;
    int64_t stride = 0;
    int64_t offset = 0;

    [[nodiscard]] transfer::Pages pages() const { return {indices, stride, offset}; }
  };

  int target = 0;  // A rank of the decoder's replica.
  Side from;
  Side to;
  int64_t page_bytes = 0;
};

/// This rank's writes for one layer of a shipment. Over all ranks of its replica, each byte that a rank of
/// the decoder lacks is written once. Ranks that hold the same head take turns to send it.
std::vector<PageCopy> plan_layer_copies(const CacheMap& cache, int64_t layer, const KvChunk& kv_chunk,
                                        const Reservation& reservation);

}  // namespace shunter
