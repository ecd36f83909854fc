#pragma once

#include <cstdint>

#include "base/float_bits.h"
#include "base/formats.h"
#include "base/numbers.h"

// Activations in a weight's format, for host and device code. A row has its values, and apart from them some
// 32-bit words of scales:
//
//   block FP8      an F32 for each 128 values
//   MXFP8, MXFP4   a byte for each group
//   NVFP4          a byte for each group, and then one F32 that multiplies the whole row
//
// A row depends on no other, so its bytes are the same in any batch.
namespace shunter {

/// Rows that are kept or sent in a microscaled format have a multiple of this many values.
inline constexpr int kQuantizedRowWidth = 128;

SHUNTER_HOST_DEVICE constexpr int64_t row_value_bytes(Format format, int64_t columns) {
  return format == Format::kPlain ? 2 * columns : is_4bit(format) ? columns / 2 : columns;
}

SHUNTER_HOST_DEVICE constexpr int64_t row_scale_words(Format format, int64_t columns) {
  if (!is_microscaled(format)) return format == Format::kPlain ? 0 : ceil_div(columns, kScaleBlock);
  return scale_tiles_across(format, columns) + (format == Format::kNvFp4 ? 1 : 0);
}

/// Returns NVFP4's per-row F32 scale, which gives the row's largest group the largest E4M3 scale.
SHUNTER_HOST_DEVICE constexpr float whole_row_scale(float peak) {
  return (peak < kSmallestPeak ? kSmallestPeak : peak) / (kFp4Max * kFp8Max);
}

struct GroupScale {
  uint8_t code;
  float inverse;  // What the group's values are multiplied by.
};

/// Returns the scale of a group whose largest magnitude is `peak`. Only NVFP4 reads `row_scale`. FP4 has no
/// NaN, so a `peak` that is not finite makes the scale NaN.
SHUNTER_HOST_DEVICE constexpr GroupScale group_scale(Format format, float peak, float row_scale) {
  using namespace float_bits;  // NOLINT(google-build-using-namespace)
  if ((bits_of(peak) & kMagnitude) >= kInfinity)
    return {static_cast<uint8_t>(format == Format::kNvFp4 ? 0x7F : 0xFF), 0};
  peak = peak > kSmallestPeak ? peak : kSmallestPeak;
  if (format == Format::kNvFp4) {
    const int32_t nearest = E4M3::encode(at_most(bits_of(peak / kFp4Max / row_scale), kFp8Max));
    const int32_t code = nearest > 0 ? nearest : 1;
    return {static_cast<uint8_t>(code), 1 / (float_of(E4M3::decode(code)) * row_scale)};
  }
  const uint8_t code = mx_scale(peak, is_fp4(format) ? kFp4Reach : kFp8Max);
  return {code, float_of((2 * kMxBias - code) << 23)};
}

/// Rounds to nearest, ties to even. Anything too large, and NaN, becomes 6 with its sign.
SHUNTER_HOST_DEVICE constexpr uint32_t fp4_code(float value) {
  using namespace float_bits;  // NOLINT(google-build-using-namespace)
  return (bits_of(value) >> 31 & 8) | E2M1::encode(at_most(bits_of(value) & kMagnitude, kFp4Max));
}

}  // namespace shunter
