#include "engine/kv_transfer/resharding.h"

#include <algorithm>

#include "ops/gdn.h"

namespace shunter {
namespace {

using Kind = CachePart::Kind;

int64_t head_bytes(const CachePart& part) {
  const Tensor& tensor = part.tensor;
  const int64_t elements = part.kind == Kind::kRing ? tensor.size(2) / part.heads.count : tensor.stride(1);
  return elements * size_of(tensor.dtype());
}

/// Selects a slot's recurrent state, or the ring entries of the last kConvWidth - 1 positions before
/// `length`.
PageCopy::Side recurrent_side(Kind kind, const PartLayout& layout, int32_t slot, int32_t length) {
  if (kind == Kind::kState) return {{slot}, layout.stride, layout.offset};
  PageCopy::Side side{.stride = layout.ring_stride, .offset = layout.offset + slot * layout.stride};
  for (int32_t position = std::max(length - (kConvWidth - 1), 0); position < length; ++position)
    side.indices.push_back(static_cast<int32_t>(position % layout.ring));
  return side;
}

/// Selects the rows to copy, with each side's offset at its first head. Recurrent state goes only with the
/// last chunk.
PageCopy rows_of(Kind kind, const PartLayout& own, const PartLayout& theirs, const KvChunk& kv_chunk,
                 const Reservation& reservation) {
  if (kind != Kind::kPages) {
    if (kv_chunk.final_length == 0) return {};
    return {.from = recurrent_side(kind, own, kv_chunk.slot, kv_chunk.final_length),
            .to = recurrent_side(kind, theirs, reservation.slot, kv_chunk.final_length)};
  }
  if (kv_chunk.pages.empty()) return {};
  const auto first = reservation.pages.begin() + (kv_chunk.first_page - reservation.first_page);
  return {.from = {kv_chunk.pages, own.stride, own.offset},
          .to = {{first, first + std::ssize(kv_chunk.pages)}, theirs.stride, theirs.offset}};
}

}  // namespace

PartLayout CacheMap::layout_of(const CachePart& part) const {
  const Tensor& tensor = part.tensor;
  const int64_t element = size_of(tensor.dtype());
  const bool ring = part.kind == Kind::kRing;
  return {.offset = tensor.data<std::byte>() - data,
          .stride = tensor.stride(0) * element,
          .ring = ring ? tensor.size(1) : 1,
          .ring_stride = ring ? tensor.stride(1) * element : 0};
}

std::vector<PartLayout> CacheMap::layouts() const {
  std::vector<PartLayout> all;
  all.reserve(parts.size());
  for (const CachePart& part : parts) all.push_back(layout_of(part));
  return all;
}

std::vector<PageCopy> plan_layer_copies(const CacheMap& cache, int64_t layer, const KvChunk& kv_chunk,
                                        const Reservation& reservation) {
  const auto targets = static_cast<int>(reservation.addresses.size());
  std::vector<PageCopy> copies;
  const auto start_of = [&](int64_t wanted) {
    return std::ranges::lower_bound(cache.parts, wanted, {}, &CachePart::layer);
  };
  const auto add_copies = [&](const CachePart& part, const PageCopy& rows) {
    const int64_t holders = std::max<int64_t>(cache.shard.layout.tensor / part.heads.total, 1);
    for (int target = 0; !rows.from.indices.empty() && target < targets; ++target) {
      const Share wanted = Shard{{.tensor = targets}, target}.heads(part.heads.total);
      const int64_t first = std::max(part.heads.first, wanted.first);
      const int64_t end = std::min(part.heads.first + part.heads.count, wanted.first + wanted.count);
      if (first >= end || (layer + target) % holders != cache.shard.rank % holders) continue;
      PageCopy& copy = copies.emplace_back(rows);
      copy.target = target;
      copy.from.offset += (first - part.heads.first) * head_bytes(part);
      copy.to.offset += (first - wanted.first) * head_bytes(part);
      copy.page_bytes = (end - first) * head_bytes(part);
    }
  };
  for (const CachePart& part : std::span(start_of(layer), start_of(layer + 1))) {
    const PartLayout own = cache.layout_of(part);
    const PartLayout& theirs = reservation.layouts.at(&part - cache.parts.data());
    add_copies(part, rows_of(part.kind, own, theirs, kv_chunk, reservation));
    if (part.kind == Kind::kPages || kv_chunk.snapshot_row == 0) continue;
    const auto [row, length] = reservation.snapshot;
    add_copies(part, {.from = recurrent_side(part.kind, own, kv_chunk.snapshot_row, length),
                      .to = recurrent_side(part.kind, theirs, row, length)});
  }
  return copies;
}

}  // namespace shunter
