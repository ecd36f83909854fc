#include "ops/cpu/simd/multiply.h"

#include <algorithm>

#include "ops/cpu/simd/targets.h"
#include "ops/ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/simd/multiply.cpp"
#include <hwy/foreach_target.h>  // Compiles this file once for each target. It must precede highway.h.

#include "ops/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace shunter::cpu::HWY_NAMESPACE {

// A scale makes up for most of the 2^-120 that `widen` leaves in FP8, and the finished sum for the rest, so
// that neither leaves float's range.
constexpr float kFp8ScaleBoost = 0x1p100F;
constexpr float kFp8SumBoost = 0x1p20F;

void reorder_for(DType dtype, float* row, int64_t width) {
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
template <int kRows, int kColumns, typename Code>
class DotTile {
 public:
  /// The panel rows are `first` and every `spacing`th after it.
  HWY_INLINE DotTile(FloatRows inputs, const Panel& panel, int64_t first, int64_t spacing)
      : inputs_(inputs),
        rows_(static_cast<const Code*>(panel.data) + first * panel.width),
        stride_(spacing * panel.width),
        lookahead_(panel.lookahead) {
    if constexpr (std::is_same_v<Code, Fp8>) {
      add_scaled(panel.width, panel.scales);
    } else {
      int64_t k = 0;
      if constexpr (std::is_same_v<Code, Bf16>) k = add_pairs(panel.width);
      for (; k + kLanes <= panel.width; k += kLanes) {
        for (int c = 0; c < kColumns; ++c) {
          if constexpr (std::is_same_v<Code, UnscaledFp8>) prefetch(at(c, k), lookahead_);
          tile_.elements[c] = widen(kFloats, at(c, k));
        }
        add_inputs(k);
      }
    }
  }

  HWY_INLINE void store(FloatRows out, int64_t first, int64_t spacing) const {
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kColumns; ++c) {
        out[r][first + c * spacing] = hn::GetLane(hn::SumOfLanes(kFloats, tile_.sums[r][c]));
      }
    }
  }

 private:
  [[nodiscard]] HWY_INLINE const Code* at(int column, int64_t k) const {
    return rows_ + column * stride_ + k;
  }

  HWY_INLINE void add_inputs(int64_t k) {
    for (int r = 0; r < kRows; ++r) tile_.add(r, hn::LoadU(kFloats, inputs_[r] + k));
  }

  /// Takes the even elements of a load, then the odd: half the instructions of widening them in order.
  HWY_INLINE int64_t add_pairs(int64_t width) {
    constexpr hn::RebindToUnsigned<Floats> kWords;
    int64_t k = 0;
    for (; k + 2 * kLanes <= width; k += 2 * kLanes) {
      for (int c = 0; c < kColumns; ++c) {
        prefetch(at(c, k), lookahead_);
        const auto pairs = hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(at(c, k)));
        tile_.elements[c] = hn::BitCast(kFloats, hn::ShiftLeft<16>(pairs));
      }
      add_inputs(k);
      for (int c = 0; c < kColumns; ++c) {
        const auto pairs = hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(at(c, k)));
        tile_.elements[c] = hn::BitCast(kFloats, hn::And(pairs, hn::Set(kWords, 0xFFFF0000U)));
      }
      add_inputs(k + kLanes);
    }
    return k;
  }

  HWY_INLINE void add_scaled(int64_t width, const float* scales) {
    for (int64_t block = 0; block < width; block += kScaleBlock) {
      for (int c = 0; c < kColumns; ++c) {
        prefetch(at(c, block), lookahead_);
        prefetch(at(c, block + kScaleBlock / 2), lookahead_);
      }
      const Vector scale = hn::Set(kFloats, scales[block / kScaleBlock] * kFp8ScaleBoost);
      for (int64_t k = block; k + kLanes <= std::min(width, block + kScaleBlock); k += kLanes) {
        for (int c = 0; c < kColumns; ++c) tile_.elements[c] = hn::Mul(widen(kFloats, at(c, k)), scale);
        add_inputs(k);
      }
    }
  }

  FloatRows inputs_;
  const Code* rows_;
  int64_t stride_;
  int64_t lookahead_;
  Tile<kRows, kColumns> tile_;
};

template <int kRows, typename Code>
HWY_NOINLINE void multiply_rows(FloatRows inputs, int64_t count, const Panel& panel, FloatRows out) {
  if constexpr (kRows > 1) {
    if (count < kRows) return multiply_rows<kRows - 1, Code>(inputs, count, panel, out);
  }
  // A tile's rows lie far apart, so that each reads on through its own part of the panel in one long stream.
  constexpr int kColumns = kHas32Registers || kRows <= 2 ? 4 : (kRows == 3 ? 3 : 2);
  const int64_t spacing = panel.rows / kColumns;
  for (int64_t n = 0; n < spacing; ++n) {
    DotTile<kRows, kColumns, Code>(inputs, panel, n, spacing).store(out, n, spacing);
  }
  for (int64_t n = spacing * kColumns; n < panel.rows; ++n) {
    DotTile<kRows, 1, Code>(inputs, panel, n, 0).store(out, n, 0);
  }
}

template <typename Code>
void multiply_as(FloatRows inputs, int64_t count, const Panel& panel, FloatRows out) {
  constexpr bool kScaled = std::is_same_v<Code, Fp8>;
  // With AVX2 on Zen 3, tiles of 3 x 3 reach 80% of the FMA peak. GCC reloads the inputs of larger ones,
  // which pays only where it spares unpacking FP8.
  constexpr int kRows = kHas32Registers || sizeof(Code) == 1 ? kTileRows : kTileRows / 2;
  for (int64_t r = 0; r < count; r += kRows) {
    multiply_rows<kRows, Code>(inputs.from(r), count - r, panel, out.from(r));
  }
  // The columns past the last whole vector.
  for (int64_t k = panel.width / kLanes * kLanes; k < panel.width; ++k) {
    const float scale = kScaled ? panel.scales[k / kScaleBlock] * kFp8ScaleBoost : 1;
    for (int64_t n = 0; n < panel.rows; ++n) {
      const Code* element = static_cast<const Code*>(panel.data) + n * panel.width + k;
      const float weight = hn::GetLane(widen(OneFloat(), element)) * scale;
      for (int64_t r = 0; r < count; ++r) out[r][n] += inputs[r][k] * weight;
    }
  }
  for (int64_t r = 0; kScaled && r < count; ++r) {
    for (int64_t n = 0; n < panel.rows; ++n) out[r][n] *= kFp8SumBoost;
  }
}

void multiply(FloatRows inputs, int64_t count, const Panel& panel, FloatRows out) {
  if (panel.dtype == DType::kBF16) return multiply_as<Bf16>(inputs, count, panel, out);
  if (panel.dtype == DType::kF32) return multiply_as<float>(inputs, count, panel, out);
  if (panel.scales == nullptr) return multiply_as<UnscaledFp8>(inputs, count, panel, out);
  multiply_as<Fp8>(inputs, count, panel, out);
}

}  // namespace shunter::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shunter::cpu {

HWY_EXPORT(reorder_for);
HWY_EXPORT(multiply);

void reorder_for(DType dtype, float* row, int64_t width) {
  HWY_DYNAMIC_DISPATCH(reorder_for)(dtype, row, width);
}

void multiply(FloatRows inputs, int64_t count, const Panel& panel, FloatRows out) {
  HWY_DYNAMIC_DISPATCH(multiply)(inputs, count, panel, out);
}

}  // namespace shunter::cpu
#endif
