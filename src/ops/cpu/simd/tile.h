// Highway includes this once for each target, flipping HWY_TARGET_TOGGLE in between.
#if defined(SHUNTER_TILE_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHUNTER_TILE_TOGGLE
#undef SHUNTER_TILE_TOGGLE
#else
#define SHUNTER_TILE_TOGGLE
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

// The register tile that both products accumulate in, and the loads that feed it.
HWY_BEFORE_NAMESPACE();
namespace shunter::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using OneFloat = hn::CappedTag<float, 1>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats kFloats;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);

// A panel's elements, by their bits.
using Bf16 = uint16_t;
using Fp8 = int8_t;
using UnscaledFp8 = uint8_t;

/// This is exact, but for NaN. Small codes are common without a scale, so it avoids slow subnormal floats.
template <typename Tag, typename Words>
HWY_INLINE hn::Vec<Tag> from_fp8(Tag tag, Words codes) {
  const hn::RebindToSigned<Tag> words;
  const auto magnitude = hn::ShiftLeft<20>(hn::And(codes, hn::Set(words, 0x7F)));
  const auto if_normal = hn::BitCast(tag, hn::Add(magnitude, hn::Set(words, 120 << 23)));
  // This is the smaller of the two just where the code is subnormal.
  const auto if_subnormal = hn::MulAdd(if_normal, hn::Set(tag, 2), hn::Set(tag, -0x1p-6F));
  return hn::CopySignToAbs(hn::Min(if_normal, if_subnormal), hn::BitCast(tag, hn::ShiftLeft<24>(codes)));
}

/// Loads a vector of elements as floats. `Fp8` comes out as 2^-120 times its value, and its NaN as a number.
template <typename Tag, typename Code>
HWY_INLINE hn::Vec<Tag> widen(Tag tag, const Code* from) {
  if constexpr (std::is_same_v<Code, float>) {
    return hn::LoadU(tag, from);
  } else {
    const hn::RebindToSigned<Tag> words;
    const auto codes = hn::PromoteTo(words, hn::LoadU(hn::Rebind<Code, Tag>(), from));
    if constexpr (std::is_same_v<Code, Bf16>) return hn::BitCast(tag, hn::ShiftLeft<16>(codes));
    if constexpr (std::is_same_v<Code, UnscaledFp8>) return from_fp8(tag, codes);
    const auto without_sign_copies = hn::Set(words, static_cast<int32_t>(0x87F00000));
    return hn::BitCast(tag, hn::And(hn::ShiftLeft<20>(codes), without_sign_copies));
  }
}

inline constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;

/// Its loops have constant bounds. The compiler unrolls them, and keeps the arrays in registers.
template <int kRows, int kColumns, typename Tag = Floats>
struct Tile {
  // NEON's vectors need constructors compiled for the target, which std::array's and implicit ones are not.
  hn::Vec<Tag> sums[kRows][kColumns];  // NOLINT(modernize-avoid-c-arrays)
  hn::Vec<Tag> elements[kColumns];     // NOLINT(modernize-avoid-c-arrays): the panel's.

  HWY_INLINE Tile() {
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kColumns; ++c) sums[r][c] = hn::Zero(Tag());
    }
  }

  HWY_INLINE void add(int row, hn::Vec<Tag> factor) {
    for (int c = 0; c < kColumns; ++c) sums[row][c] = hn::MulAdd(factor, elements[c], sums[row][c]);
  }
};

}  // namespace shunter::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
