#pragma once

#include <span>
#include <vector>

#include "device/host_copier.h"
#include "engine/kv_offload/host_layout.h"
#include "engine/kv_offload/host_pool.h"

namespace shunter {

/// Bytes [begin, end) of a region, for one page or row of state. They lie within one block.
struct CopyPiece {
  const HostRegion* region;
  int32_t index;  // The page or the row.
  int32_t block;
  int64_t block_offset;  // Where `begin` lies in the block.
  int64_t begin;
  int64_t end;
};

/// Pieces that cross the bus together, and that fit in a lane's staging buffer.
struct CopyBatch {
  std::vector<CopyPiece> pieces;
  int64_t bytes = 0;
  int64_t layers_done = 0;  // A load has filled this many leading layers once the batch has ended.
};

/// One rank's copies in one direction. One thread at a time may call it.
///
/// A page's layers are mostly evenly spaced on the device, so one call can copy them all. Where calls would
/// be too small for that to be quick, a batch passes through a buffer on the device, in which it is
/// contiguous. That takes a kernel, so ranks that share a device never do it: while that kernel waited for an
/// SM, it could hold up another rank's stream in the same hardware queue, for which those SMs wait.
class CopyLane {
 public:
  /// `device` and `layout` must outlive it. `sharers` is the number of ranks on the device.
  CopyLane(Device& device, int sharers, const HostLayout& layout, bool loads);

  /// Cuts this rank's part of a job into batches. With `by_layer` they go from the first layer to the last.
  [[nodiscard]] std::vector<CopyBatch> plan(const CopyJob& job, bool by_layer) const;
  /// Returns once the batch has landed. Unless `is_urgent`, it sleeps while it waits.
  void run(const CopyBatch& batch, const HostPool& pool, bool is_urgent, const Deadline& deadline);

 private:
  void add_pieces(std::vector<CopyPiece>& pieces, const CopyJob& job, std::span<const size_t> page_order,
                  int64_t first_layer, int64_t end_layer) const;
  [[nodiscard]] bool has_turn(const HostRegion& region, int32_t block) const;
  /// Fills `calls_`. Returns false if the batch had better pass through the staging buffer.
  bool plan_direct_calls(const CopyBatch& batch, const HostPool& pool);
  void copy_on_device(const CopyBatch& batch, const Deadline& deadline);
  void copy_over_bus(const CopyBatch& batch, const HostPool& pool);
  void wait(bool is_urgent, const Deadline& deadline);

  const HostLayout& layout_;
  bool loads_;
  bool on_gpu_;
  bool shares_device_;
  int64_t staging_bytes_;
  Memory staging_;
  std::unique_ptr<HostCopier> copier_;
  std::vector<CopyRun> runs_;
  std::vector<RowCopy> calls_;
};

}  // namespace shunter
