#pragma once

#include <bit>
#include <cstdint>

// Bit-level building blocks of the narrow float formats. They have no branches, so that the compiler
// vectorises loops over them, and are constexpr, so that kernels can call them.
namespace shunter::float_bits {

inline constexpr int32_t kMagnitude = 0x7FFFFFFF;
inline constexpr int32_t kInfinity = 0x7F800000;
inline constexpr int32_t kQuietNan = 0x7FC00000;
inline constexpr int kMxBias = 127;
/// This is half a step above the largest E2M1, so clipping anything less costs no more than rounding does.
inline constexpr float kFp4Reach = 7;

constexpr int32_t bits_of(float value) { return std::bit_cast<int32_t>(value); }
constexpr float float_of(int32_t bits) { return std::bit_cast<float>(bits); }

constexpr int32_t select(bool condition, int32_t yes, int32_t no) {
  const int32_t mask = -static_cast<int32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

constexpr int32_t at_most(int32_t magnitude, float limit) {
  return select(magnitude < bits_of(limit), magnitude, bits_of(limit));
}

/// Drops the lowest `count` bits, rounding to nearest and ties to even.
constexpr int32_t round_off(int32_t bits, int count) {
  return (bits + (1 << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

/// The finite magnitudes of a format whose exponent is narrower than float's.
template <int kFractionBits, int kBias>
struct Narrow {
  static constexpr int kShift = 23 - kFractionBits;
  static constexpr int32_t kRebias = (127 - kBias) << 23;
  static constexpr int32_t kSmallestNormal = kRebias + (1 << 23);
  /// The float whose last bit is worth one subnormal step: adding to it rounds and counts the steps.
  static constexpr int32_t kCounter = kSmallestNormal + (kShift << 23);

  static constexpr int32_t encode(int32_t magnitude) {
    const int32_t subnormal = bits_of(float_of(magnitude) + float_of(kCounter)) - kCounter;
    return select(magnitude < kSmallestNormal, subnormal, round_off(magnitude - kRebias, kShift));
  }
  /// Rounds up with a probability of the distance to the code below, in steps, if `draw` is uniform.
  static constexpr int32_t encode(int32_t magnitude, uint32_t draw) {
    // Subnormals have the same step as the smallest normals.
    const int32_t subnormal = bits_of(float_of(magnitude) + float_of(kSmallestNormal)) - kSmallestNormal;
    const int32_t exact = select(magnitude < kSmallestNormal, subnormal, magnitude - kRebias);
    return (exact + static_cast<int32_t>(draw >> (32 - kShift))) >> kShift;
  }
  static constexpr int32_t decode(int32_t code) {
    const int32_t subnormal = bits_of(float_of(kCounter + code) - float_of(kCounter));
    return select(code < (1 << kFractionBits), subnormal, (code << kShift) + kRebias);
  }
};

using E4M3 = Narrow<3, 7>;
using E2M1 = Narrow<1, 1>;

/// Returns the MX scale of the smallest power of two that brings `peak` down to `limit`.
constexpr uint8_t mx_scale(float peak, float limit) {
  return kMxBias + ((bits_of(peak) - bits_of(limit) + (1 << 23) - 1) >> 23);
}

}  // namespace shunter::float_bits
