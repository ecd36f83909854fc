#include "ops/cpu/simd/multiply.h"
#include "ops/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/simd/add_weighted.cpp"
#include <hwy/foreach_target.h>  // Compiles this file once for each target. It must precede highway.h.

#include "ops/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace shunter::cpu::HWY_NAMESPACE {

/// Covers as many whole tiles as fit from column `k` on, and returns the column after them.
template <int kRows, int kColumns, typename Code, typename Tag>
HWY_INLINE int64_t add_weighted_tiles(Tag tag, FloatRows weights, const Panel& panel, FloatRows sums,
                                      int64_t k) {
  constexpr int64_t kStep = hn::MaxLanes(Tag());
  for (; k + kColumns * kStep <= panel.width; k += kColumns * kStep) {
    Tile<kRows, kColumns, Tag> tile;
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kColumns; ++c) tile.sums[r][c] = hn::LoadU(tag, sums[r] + k + c * kStep);
    }
    for (int64_t n = 0; n < panel.rows; ++n) {
      const Code* row = static_cast<const Code*>(panel.data) + n * panel.width + k;
      prefetch(row, panel.lookahead);
      for (int c = 0; c < kColumns; ++c) tile.elements[c] = widen(tag, row + c * kStep);
      for (int r = 0; r < kRows; ++r) tile.add(r, hn::Set(tag, weights[r][n]));
    }
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kColumns; ++c) hn::StoreU(tile.sums[r][c], tag, sums[r] + k + c * kStep);
    }
  }
  return k;
}

template <int kRows, typename Code>
HWY_NOINLINE void add_weighted_rows(FloatRows weights, int64_t count, const Panel& panel, FloatRows sums) {
  if constexpr (kRows > 1) {
    if (count < kRows) return add_weighted_rows<kRows - 1, Code>(weights, count, panel, sums);
  }
  constexpr int kColumns = kHas32Registers || kRows <= 2 ? 4 : 2;
  int64_t k = add_weighted_tiles<kRows, kColumns, Code>(kFloats, weights, panel, sums, 0);
  k = add_weighted_tiles<kRows, 1, Code>(kFloats, weights, panel, sums, k);
  add_weighted_tiles<kRows, 1, Code>(OneFloat(), weights, panel, sums, k);
}

void add_weighted(FloatRows weights, int64_t count, const Panel& panel, FloatRows sums) {
  auto* add_rows = add_weighted_rows<kTileRows, float>;
  if (panel.dtype == DType::kBF16) add_rows = add_weighted_rows<kTileRows, Bf16>;
  if (panel.dtype == DType::kFP8) add_rows = add_weighted_rows<kTileRows, UnscaledFp8>;
  for (int64_t r = 0; r < count; r += kTileRows) add_rows(weights.from(r), count - r, panel, sums.from(r));
}

}  // namespace shunter::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shunter::cpu {

HWY_EXPORT(add_weighted);

void add_weighted(FloatRows weights, int64_t count, const Panel& panel, FloatRows sums) {
  HWY_DYNAMIC_DISPATCH(add_weighted)(weights, count, panel, sums);
}

}  // namespace shunter::cpu
#endif
