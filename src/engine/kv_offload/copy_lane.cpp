#include "engine/kv_offload/copy_lane.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "base/check.h"

namespace shunter {
namespace {

/// A GPU's batch takes about a millisecond, which makes the pause between two of them a few percent.
constexpr int64_t kGpuStagingBytes = 64 << 20;
constexpr int64_t kCpuStagingBytes = 256 << 10;

/// A load takes as many layers at a time as give each call to the copy engine about this much.
constexpr int64_t kGpuBytesInCall = 1 << 20;

/// With smaller calls, a copy engine would spend over half of its time between them.
constexpr int64_t kLeastDirectBytes = 256 << 10;

/// A call that found the driver's queue full would block, and could keep other threads from launching.
constexpr int kMostQueuedCalls = 256;

constexpr Seconds kLanePollInterval{100e-6};

/// Calls visit(the place on the device, its offset in the piece, its bytes) for each run of a piece.
void for_runs(const CopyPiece& piece, const auto& visit) {
  const std::vector<DeviceRun>& runs = piece.region->runs;
  for (auto run = std::prev(std::ranges::upper_bound(runs, piece.begin, {}, &DeviceRun::offset));
       run != runs.end() && run->offset < piece.end; ++run) {
    const int64_t begin = std::max(piece.begin, run->offset);
    visit(run->data + piece.index * run->stride + (begin - run->offset), begin - piece.begin,
          std::min(piece.end, run->offset + run->bytes) - begin);
  }
}

/// Makes `run` one more row of `call`, if it is as long as the others and keeps their spacing.
bool add_row(RowCopy& call, const CopyRun& run) {
  if (run.bytes != call.row_bytes) return false;
  const int64_t to = run.to - call.to;
  const int64_t from = run.from - call.from;
  if (call.rows == 1 && std::min(to, from) >= run.bytes && std::max(to, from) <= RowCopy::kMostStride) {
    call.to_stride = to;
    call.from_stride = from;
  }
  if (to != call.rows * call.to_stride || from != call.rows * call.from_stride) return false;
  ++call.rows;
  return true;
}

}  // namespace

CopyLane::CopyLane(Device& device, int sharers, const HostLayout& layout, bool loads)
    : layout_(layout),
      loads_(loads),
      on_gpu_(device.kind() == DeviceKind::kCuda),
      shares_device_(sharers > 1),
      staging_bytes_(std::max(on_gpu_ ? kGpuStagingBytes / sharers : kCpuStagingBytes, layout.block_bytes)),
      staging_(shares_device_ ? Memory() : device.allocate(staging_bytes_)),
      copier_(on_gpu_ ? cuda::gpu_host_copier(device) : cpu_host_copier()) {}

std::vector<CopyBatch> CopyLane::plan(const CopyJob& job, bool by_layer) const {
  // On a shared GPU a step waits for whole jobs, so going by layer would only make the calls smaller.
  if (on_gpu_ && shares_device_) by_layer = false;
  // Pages go in the order of their blocks, since one call can take neighbours.
  std::vector<size_t> order(job.pages.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t index) { return job.page_blocks[index]; });
  int64_t calls = 1;
  for (size_t next = 1; next < order.size(); ++next)
    calls += job.page_blocks[order[next]] != job.page_blocks[order[next - 1]] + 1 ? 1 : 0;
  const auto bytes_before = [&](int64_t layer) {
    int64_t bytes = 0;
    for (const HostRegion& region : layout_.page_regions) bytes += std::ssize(order) * region.start_of(layer);
    for (const HostRegion& region : layout_.state_regions)
      bytes += job.state_blocks.empty() ? 0 : region.start_of(layer);
    return bytes;
  };

  std::vector<CopyBatch> batches;
  std::vector<CopyPiece> pieces;
  const int64_t least_bytes = on_gpu_ ? calls * kGpuBytesInCall : 0;
  for (int64_t first = 0, end = 0; first < layout_.layers; first = end) {
    end = by_layer ? first + 1 : layout_.layers;
    while (end < layout_.layers && bytes_before(end) - bytes_before(first) < least_bytes) ++end;
    pieces.clear();
    add_pieces(pieces, job, order, first, end);
    batches.push_back({.layers_done = first});
    for (const CopyPiece& piece : pieces) {
      if (batches.back().bytes + piece.end - piece.begin > staging_bytes_)
        batches.push_back({.layers_done = first});
      batches.back().pieces.push_back(piece);
      batches.back().bytes += piece.end - piece.begin;
    }
    batches.back().layers_done = end;
  }
  return batches;
}

void CopyLane::add_pieces(std::vector<CopyPiece>& pieces, const CopyJob& job,
                          std::span<const size_t> page_order, int64_t first_layer, int64_t end_layer) const {
  for (const HostRegion& region : layout_.page_regions) {
    const int64_t begin = region.start_of(first_layer);
    const int64_t end = region.start_of(end_layer);
    for (const size_t index : page_order) {
      if (const int32_t block = job.page_blocks[index]; begin < end && has_turn(region, block))
        pieces.push_back({&region, job.pages[index], block, region.offset + begin, begin, end});
    }
  }
  if (job.state_blocks.empty()) return;
  for (const HostRegion& region : layout_.state_regions) {
    const int64_t last = region.start_of(end_layer);
    for (int64_t begin = region.start_of(first_layer), end = 0; begin < last; begin = end) {
      const int32_t block = job.state_blocks.at((region.offset + begin) / layout_.block_bytes);
      const int64_t block_offset = (region.offset + begin) % layout_.block_bytes;
      end = std::min(last, begin + layout_.block_bytes - block_offset);
      if (has_turn(region, block))
        pieces.push_back({&region, job.state_row, block, block_offset, begin, end});
    }
  }
}

bool CopyLane::has_turn(const HostRegion& region, int32_t block) const {
  return loads_ || block % region.turns == region.turn;
}

void CopyLane::run(const CopyBatch& batch, const HostPool& pool, bool is_urgent, const Deadline& deadline) {
  if (batch.pieces.empty()) return;
  if (plan_direct_calls(batch, pool)) {
    for (size_t index = 0; index < calls_.size(); ++index) {
      if (index > 0 && index % kMostQueuedCalls == 0) wait(is_urgent, deadline);
      copier_->copy_rows(calls_[index]);
    }
  } else if (loads_) {
    copy_over_bus(batch, pool);
    copy_on_device(batch, deadline);
  } else {
    copy_on_device(batch, deadline);
    // Streams share the copy engines. A copy queued behind a kernel that has no SM yet would hold up a
    // transport's copies, which the kernels on those SMs may be waiting for.
    wait(is_urgent, deadline);
    copy_over_bus(batch, pool);
  }
  wait(is_urgent, deadline);
}

bool CopyLane::plan_direct_calls(const CopyBatch& batch, const HostPool& pool) {
  calls_.clear();
  for (const CopyPiece& piece : batch.pieces) {
    std::byte* host = pool.address(piece.block) + piece.block_offset;
    const size_t first = calls_.size();
    for_runs(piece, [&](std::byte* cached, int64_t offset, int64_t bytes) {
      const CopyRun run =
          loads_ ? CopyRun{cached, host + offset, bytes} : CopyRun{host + offset, cached, bytes};
      for (RowCopy& call : std::span(calls_).subspan(first)) {
        if (add_row(call, run)) return;
      }
      calls_.push_back({run.to, bytes, run.from, bytes, bytes, 1});
    });
    if (!shares_device_ && std::ssize(calls_) * kLeastDirectBytes > batch.bytes) return false;
  }
  return true;
}

void CopyLane::copy_on_device(const CopyBatch& batch, const Deadline& deadline) {
  runs_.clear();
  auto* staged = static_cast<std::byte*>(staging_.get());
  for (const CopyPiece& piece : batch.pieces) {
    for_runs(piece, [&](std::byte* cached, int64_t offset, int64_t bytes) {
      runs_.push_back(loads_ ? CopyRun{cached, staged + offset, bytes}
                             : CopyRun{staged + offset, cached, bytes});
    });
    staged += piece.end - piece.begin;
  }
  copier_->copy_runs(runs_, deadline);
}

void CopyLane::copy_over_bus(const CopyBatch& batch, const HostPool& pool) {
  auto* staged = static_cast<std::byte*>(staging_.get());
  for (size_t next = 0; next < batch.pieces.size();) {
    const CopyPiece& first = batch.pieces[next];
    const int64_t bytes = first.end - first.begin;
    int rows = 1;
    for (++next; next < batch.pieces.size(); ++next, ++rows) {
      const CopyPiece& piece = batch.pieces[next];
      if (piece.block != first.block + rows || !pool.continues_slab(piece.block) ||
          piece.block_offset != first.block_offset || piece.end - piece.begin != bytes)
        break;
    }
    std::byte* host = pool.address(first.block) + first.block_offset;
    copier_->copy_rows(loads_ ? RowCopy{staged, bytes, host, pool.block_bytes(), bytes, rows}
                              : RowCopy{host, pool.block_bytes(), staged, bytes, bytes, rows});
    staged += rows * bytes;
  }
}

void CopyLane::wait(bool is_urgent, const Deadline& deadline) {
  Event& event = copier_->event();
  event.record();
  while (!event.done()) {
    require(!deadline.passed(), "a copy ", loads_ ? "from" : "to", " the host tier did not finish within ",
            deadline.budget().count(), " s");
    is_urgent ? std::this_thread::yield() : std::this_thread::sleep_for(kLanePollInterval);
  }
}

}  // namespace shunter
