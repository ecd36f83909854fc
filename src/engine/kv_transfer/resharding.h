#pragma once

#include "engine/kv_transfer/connector_messages.h"
#include "model/layers/cache_part.h"

// Maps the bytes of a prefiller rank's cache to the ranks of a decoder of any TP size. It only computes
// offsets, and touches no memory.
namespace shunter {

/// Describes where the parts of one rank's cache lie.
struct CacheMap {
  std::byte* data = nullptr;
  int64_t bytes = 0;
  Shard shard;
  int64_t layers = 0;
  std::vector<CachePart> parts;  // Sorted by layer.

  [[nodiscard]] PartLayout layout_of(const CachePart& part) const;
  [[nodiscard]] std::vector<PartLayout> layouts() const;
};

/// A transfer::PagedWrite that owns its index lists.
struct PageCopy {
  struct Side {
    std::vector<int32_t> indices;
    int64_t stride = 0;
    int64_t offset = 0;

    [[nodiscard]] transfer::Pages pages() const { return {indices, stride, offset}; }
  };

  int target = 0;  // A TP rank of the decoder.
  Side from;
  Side to;
  int64_t page_bytes = 0;
};

/// Returns this rank's writes for one layer of `kv_chunk`. Together, the prefiller's TP ranks write each byte
/// that a rank of the decoder lacks exactly once. Ranks that hold the same head take turns to send it.
std::vector<PageCopy> plan_layer_copies(const CacheMap& cache, int64_t layer, const KvChunk& kv_chunk,
                                        const Reservation& reservation);

}  // namespace shunter
