#include "engine/kv_offload/host_layout.h"

#include <algorithm>
#include <map>

#include "base/integers.h"

namespace shunter {
namespace {

constexpr int64_t kRunAlignment = 16;  // It lets a GPU copy with its widest loads.
constexpr int64_t kBlockAlignment = 256;
/// A model with next to no pages gets blocks that are larger than they, so that a snapshot's list stays
/// short.
constexpr int64_t kMostStateBlocks = 1024;

/// Appends a run for each contiguous stretch of `row`, which is one index of `part`'s first axis or less.
void add_runs(HostRegion& region, const CachePart& part, const Tensor& row) {
  if (!row.is_dense()) {
    for (int64_t index = 0; index < row.size(0); ++index) add_runs(region, part, row[index]);
    return;
  }
  const int64_t stride = part.tensor.stride(0) * size_of(row.dtype());
  region.runs.push_back({row.data<std::byte>(), stride, row.bytes(), part.layer, region.bytes});
  region.bytes += round_up(row.bytes(), kRunAlignment);
}

/// Fills `regions` with the parts that are pages, or with the others. Returns the bytes of all local ranks.
int64_t lay_out(std::vector<HostRegion>& regions, std::span<const CachePart> parts, bool pages, int tp_rank,
                Share local) {
  std::map<int64_t, HostRegion> by_holders;
  for (const CachePart& part : parts) {
    if ((part.kind == CachePart::Kind::kPages) != pages || part.tensor.bytes() == 0) continue;
    add_runs(by_holders[local.total * part.heads.count / part.heads.total], part, part.tensor[0]);
  }
  const int64_t local_end = local.first + local.count;
  int64_t bytes = 0;
  for (auto& [holders, region] : by_holders) {
    // Consecutive ranks hold the same heads, and make a group.
    const int64_t group = tp_rank / holders;
    const int64_t first_group = local.first / holders;
    const int64_t first_holder = std::max(group * holders, local.first);
    region.turn = static_cast<int>(tp_rank - first_holder);
    region.turns = static_cast<int>(std::min((group + 1) * holders, local_end) - first_holder);
    region.offset = bytes + (group - first_group) * region.bytes;
    bytes += (ceil_div(local_end, holders) - first_group) * region.bytes;
    regions.push_back(std::move(region));
  }
  return bytes;
}

}  // namespace

int64_t HostRegion::start_of(int64_t layer) const {
  const auto found = std::ranges::lower_bound(runs, layer, {}, &DeviceRun::layer);
  return found == runs.end() ? bytes : found->offset;
}

HostLayout::HostLayout(std::span<const CachePart> parts, int tp_rank, Share local)
    : layers(parts.empty() ? 0 : parts.back().layer + 1) {
  const int64_t page_bytes = lay_out(page_regions, parts, /*pages=*/true, tp_rank, local);
  const int64_t state_bytes = lay_out(state_regions, parts, /*pages=*/false, tp_rank, local);
  block_bytes = round_up(std::max({page_bytes, state_bytes / kMostStateBlocks, int64_t{1}}), kBlockAlignment);
  state_blocks = static_cast<int>(ceil_div(state_bytes, block_bytes));
}

}  // namespace shunter
