#pragma once

#include <span>
#include <vector>

#include "model/layers/cache_part.h"

// Where the bytes of one rank's pages and recurrent state lie in a pool's blocks. It only computes offsets,
// and knows of the model nothing but its CacheParts.
namespace shunter {

/// Bytes of a page, or of a row of state, that are contiguous on the device.
struct DeviceRun {
  std::byte* data;  // Those of page 0, or of row 0.
  int64_t stride;   // From one page or row to the next.
  int64_t bytes;
  int64_t layer;
  int64_t offset;  // In its HostRegion.
};

/// One rank's parts that have the same number of holders, one after another by layer. The TP ranks that hold
/// the same heads have the same region, so those are stored once.
struct HostRegion {
  std::vector<DeviceRun> runs;
  int64_t offset = 0;  // In a page's block, or in the blocks of a snapshot laid end to end.
  int64_t bytes = 0;
  // The holders in this process take turns to store, and this rank has this turn of so many.
  int turn = 0;
  int turns = 1;

  /// Where the first run of `layer`, or of a later one, starts.
  [[nodiscard]] int64_t start_of(int64_t layer) const;
};

struct HostLayout {
  /// `parts` are those of TP rank `tp_rank`, sorted by layer. The pool holds the heads of the TP ranks in
  /// `local`, whose total is the TP size.
  HostLayout(std::span<const CachePart> parts, int tp_rank, Share local);

  std::vector<HostRegion> page_regions;
  std::vector<HostRegion> state_regions;
  int64_t layers = 0;
  // These two are the same for all ranks in `local`.
  int64_t block_bytes = 0;
  int state_blocks = 0;
};

}  // namespace shunter
