#include "ops/cpu/simd/multiply.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "ops/cpu/simd/targets.h"
#include "ops/ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/simd/multiply.cpp"
#include <hwy/foreach_target.h>  // Compiles this file once for each target. It must precede highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

// Sums stay in registers only if the loops over a tile are unrolled.
#define SHUNTER_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace shunter::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using OneFloat = hn::CappedTag<float, 1>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

// A panel's elements, by their bits.
using Bf16 = uint16_t;
using Fp8 = int8_t;

// FP8 bits moved to their places in a float are worth 2^-120 of their value. The scale makes up for most of
// that and the finished sum for the rest, so that neither leaves float's range.
constexpr float kFp8ScaleBoost = 0x1p100F;
constexpr float kFp8SumBoost = 0x1p20F;

template <typename Tag>
HWY_INLINE hn::Vec<Tag> widen(Tag tag, const float* from) {
  return hn::LoadU(tag, from);
}

template <typename Tag, typename Code>
HWY_INLINE hn::Vec<Tag> widen(Tag tag, const Code* from) {
  const hn::RebindToSigned<Tag> words;
  const auto codes = hn::PromoteTo(words, hn::LoadU(hn::Rebind<Code, Tag>(), from));
  if constexpr (std::is_same_v<Code, Bf16>) {
    return hn::BitCast(tag, hn::ShiftLeft<16>(codes));
  } else {
    return hn::BitCast(tag,
                       hn::And(hn::ShiftLeft<20>(codes), hn::Set(words, static_cast<int32_t>(0x87F00000))));
  }
}

/// The even or the odd ones of two vectors' worth of BF16: half the instructions of widening them in order.
template <bool kOdd>
HWY_INLINE Vector widen_alternate(const Bf16* from) {
  const hn::RebindToUnsigned<Floats> words;
  const auto pairs = hn::LoadU(words, reinterpret_cast<const uint32_t*>(from));
  return hn::BitCast(kFloats, kOdd ? hn::And(pairs, hn::Set(words, 0xFFFF0000U)) : hn::ShiftLeft<16>(pairs));
}

void arrange_for(DType dtype, float* row, int64_t width) {
  if (dtype != DType::kBF16) return;
  for (int64_t k = 0; k + 2 * kLanes <= width; k += 2 * kLanes) {
    Vector even;
    Vector odd;
    hn::LoadInterleaved2(kFloats, row + k, even, odd);
    hn::StoreU(even, kFloats, row + k);
    hn::StoreU(odd, kFloats, row + k + kLanes);
  }
}

/// The dot products of kRows inputs with kColumns panel rows, each as a vector of partial sums.
template <int kRows, int kColumns, typename Tag = Floats>
struct Tile {
  std::array<std::array<hn::Vec<Tag>, kColumns>, kRows> sums;
  std::array<hn::Vec<Tag>, kColumns> weights;

  HWY_INLINE void clear() {
    SHUNTER_UNROLL for (int i = 0; i < kRows * kColumns; ++i) sums[i / kColumns][i % kColumns] =
        hn::Zero(Tag());
  }
  HWY_INLINE void add(int row, hn::Vec<Tag> input) {
    SHUNTER_UNROLL for (int c = 0; c < kColumns; ++c) sums[row][c] =
        hn::MulAdd(input, weights[c], sums[row][c]);
  }
  HWY_INLINE void add(FloatRows inputs, int64_t k) {
    SHUNTER_UNROLL for (int r = 0; r < kRows; ++r) add(r, hn::LoadU(Tag(), inputs[r] + k));
  }
};

template <typename Tag, typename Code>
HWY_INLINE hn::Vec<Tag> scaled_weight(Tag tag, const Code* row, const float* scales, int64_t k) {
  if constexpr (std::is_same_v<Code, Fp8>) {
    return hn::Mul(widen(tag, row + k), hn::Set(tag, scales[k / kScaleBlock] * kFp8ScaleBoost));
  } else {
    return widen(tag, row + k);
  }
}

template <int kRows, int kColumns, typename Code>
HWY_INLINE void multiply_tile(FloatRows inputs, const Code* rows, const Panel& panel, FloatRows out) {
  const int64_t width = panel.width;
  const Code* next_tile = rows + kColumns * width;
  Tile<kRows, kColumns> tile;
  tile.clear();
  int64_t k = 0;
  if constexpr (std::is_same_v<Code, Bf16>) {
    for (; k + 2 * kLanes <= width; k += 2 * kLanes) {
      hwy::Prefetch(next_tile + k * kColumns);
      hwy::Prefetch(next_tile + k * kColumns + 32);
      SHUNTER_UNROLL for (int c = 0; c < kColumns; ++c) tile.weights[c] =
          widen_alternate<false>(rows + c * width + k);
      tile.add(inputs, k);
      SHUNTER_UNROLL for (int c = 0; c < kColumns; ++c) tile.weights[c] =
          widen_alternate<true>(rows + c * width + k);
      tile.add(inputs, k + kLanes);
    }
  }
  for (; k + kLanes <= width; k += kLanes) {
    SHUNTER_UNROLL for (int c = 0; c < kColumns; ++c) {
      tile.weights[c] = scaled_weight(kFloats, rows + c * width, panel.scales, k);
    }
    tile.add(inputs, k);
  }
  SHUNTER_UNROLL for (int i = 0; i < kRows * kColumns; ++i) {
    out[i / kColumns][i % kColumns] =
        hn::GetLane(hn::SumOfLanes(kFloats, tile.sums[i / kColumns][i % kColumns]));
  }
}

template <int kRows, typename Code>
void multiply_rows(FloatRows inputs, const Panel& panel, FloatRows out) {
  constexpr int kColumns = kRows == kTileRows && HWY_TARGET == HWY_AVX2 ? 3 : 4;
  const auto* rows = static_cast<const Code*>(panel.data);
  int64_t n = 0;
  for (; n + kColumns <= panel.rows; n += kColumns) {
    multiply_tile<kRows, kColumns>(inputs, rows + n * panel.width, panel, {out.data + n, out.stride});
  }
  for (; n < panel.rows; ++n) {
    multiply_tile<kRows, 1>(inputs, rows + n * panel.width, panel, {out.data + n, out.stride});
  }
}

template <typename Code>
void multiply_as(FloatRows inputs, int64_t count, const Panel& panel, FloatRows out) {
  constexpr std::array kByRows{multiply_rows<1, Code>, multiply_rows<2, Code>, multiply_rows<3, Code>,
                               multiply_rows<4, Code>};
  for (int64_t r = 0; r < count; r += kTileRows) {
    kByRows[std::min<int64_t>(kTileRows, count - r) - 1]({inputs[r], inputs.stride}, panel,
                                                         {out[r], out.stride});
  }
  for (int64_t k = panel.width / kLanes * kLanes; k < panel.width; ++k) {
    for (int64_t n = 0; n < panel.rows; ++n) {
      const Code* row = static_cast<const Code*>(panel.data) + n * panel.width;
      const float weight = hn::GetLane(scaled_weight(OneFloat(), row, panel.scales, k));
      for (int64_t r = 0; r < count; ++r) out[r][n] += inputs[r][k] * weight;
    }
  }
  if constexpr (std::is_same_v<Code, Fp8>) {
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t n = 0; n < panel.rows; ++n) out[r][n] *= kFp8SumBoost;
    }
  }
}

void multiply(FloatRows inputs, int64_t count, const Panel& panel, FloatRows out) {
  if (panel.dtype == DType::kBF16) return multiply_as<Bf16>(inputs, count, panel, out);
  if (panel.dtype == DType::kFP8) return multiply_as<Fp8>(inputs, count, panel, out);
  multiply_as<float>(inputs, count, panel, out);
}

/// Covers as many whole tiles as fit from column `k` on, and returns the column after them.
template <int kRows, int kVectors, typename Code, typename Tag>
HWY_INLINE int64_t add_weighted_tiles(Tag tag, FloatRows weights, const Panel& panel, FloatRows sums,
                                      int64_t k) {
  constexpr int64_t kStep = hn::MaxLanes(Tag());
  for (; k + kVectors * kStep <= panel.width; k += kVectors * kStep) {
    Tile<kRows, kVectors, Tag> tile;
    SHUNTER_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      tile.sums[i / kVectors][i % kVectors] = hn::LoadU(tag, sums[i / kVectors] + k + i % kVectors * kStep);
    }
    for (int64_t n = 0; n < panel.rows; ++n) {
      const Code* row = static_cast<const Code*>(panel.data) + n * panel.width + k;
      SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) tile.weights[v] = widen(tag, row + v * kStep);
      SHUNTER_UNROLL for (int r = 0; r < kRows; ++r) tile.add(r, hn::Set(tag, weights[r][n]));
    }
    SHUNTER_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      hn::StoreU(tile.sums[i / kVectors][i % kVectors], tag, sums[i / kVectors] + k + i % kVectors * kStep);
    }
  }
  return k;
}

template <int kRows, typename Code>
void add_weighted_rows(FloatRows weights, const Panel& panel, FloatRows sums) {
  constexpr int kVectors = kRows > 2 && HWY_TARGET == HWY_AVX2 ? 2 : 4;
  int64_t k = add_weighted_tiles<kRows, kVectors, Code>(kFloats, weights, panel, sums, 0);
  k = add_weighted_tiles<kRows, 1, Code>(kFloats, weights, panel, sums, k);
  add_weighted_tiles<kRows, 1, Code>(OneFloat(), weights, panel, sums, k);
}

template <typename Code>
void add_weighted_as(FloatRows weights, int64_t count, const Panel& panel, FloatRows sums) {
  constexpr std::array kByRows{add_weighted_rows<1, Code>, add_weighted_rows<2, Code>,
                               add_weighted_rows<3, Code>, add_weighted_rows<4, Code>};
  for (int64_t r = 0; r < count; r += kTileRows) {
    kByRows[std::min<int64_t>(kTileRows, count - r) - 1]({weights[r], weights.stride}, panel,
                                                         {sums[r], sums.stride});
  }
}

void add_weighted(FloatRows weights, int64_t count, const Panel& panel, FloatRows sums) {
  if (panel.dtype == DType::kBF16) return add_weighted_as<Bf16>(weights, count, panel, sums);
  add_weighted_as<float>(weights, count, panel, sums);
}

}  // namespace shunter::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shunter::cpu {

HWY_EXPORT(arrange_for);
HWY_EXPORT(multiply);
HWY_EXPORT(add_weighted);

void arrange_for(DType dtype, float* row, int64_t width) {
  HWY_DYNAMIC_DISPATCH(arrange_for)(dtype, row, width);
}

void multiply(FloatRows inputs, int64_t count, const Panel& panel, FloatRows out) {
  HWY_DYNAMIC_DISPATCH(multiply)(inputs, count, panel, out);
}

void add_weighted(FloatRows weights, int64_t count, const Panel& panel, FloatRows sums) {
  HWY_DYNAMIC_DISPATCH(add_weighted)(weights, count, panel, sums);
}

}  // namespace shunter::cpu
#endif
