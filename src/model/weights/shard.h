#pragma once

#include <cstdint>

#include "checkpoint/config.h"

namespace shunter {

/// The tensor-parallel (TP) and data-parallel (DP) sizes. A DP rank is `tensor` consecutive TP ranks that
/// hold the same requests. The experts are split over all ranks.
struct Layout {
  int tensor = 1;
  int data = 1;

  [[nodiscard]] int ranks() const { return tensor * data; }
};

/// Positions [first, first + count) of an axis that has `total`.
struct Share {
  int64_t first = 0;
  int64_t count = 0;
  int64_t total = 0;

  static Share all(int64_t total) { return {0, total, total}; }
  /// Converts a share of heads to a share of their channels.
  Share operator*(int64_t width) const { return {first * width, count * width, total * width}; }
  [[nodiscard]] bool holds(int64_t position) const { return position >= first && position < first + count; }
};

/// One rank's part of a model.
struct Shard {
  Layout layout;
  int rank = 0;

  /// With more TP ranks than heads, several ranks hold the same head.
  [[nodiscard]] Share heads(int64_t total) const;
  /// This rank's channels of a dense MLP. Shares differ in width if that keeps FP8 blocks whole.
  [[nodiscard]] Share channels(int64_t total) const;
  /// Every rank has room for the same count. The last ranks' shares may reach past the total.
  [[nodiscard]] Share experts(int64_t total) const;
};

/// Throws InvalidInput, with the sizes that would work, unless the model can be split by `layout`.
void require_fit(const Layout& layout, const DecoderConfig& config);

}  // namespace shunter
