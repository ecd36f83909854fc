#pragma once

#include <cstdint>

#include "base/integers.h"

// The formats that a weight is kept in, for host and device code. docs/operators/formats.md describes them.
namespace shunter {

enum class Format : uint8_t {
  kPlain,     // Unquantised values, with no scales.
  kBlockFp8,  // E4M3, with an F32 scale for each 128 x 128. Per-channel FP8 has one for each row too.
  // The microscaled formats have a scale for each group of a row's values.
  kMxFp8,  // E4M3, times 2^(scale - 127).
  kMxFp4,  // E2M1, likewise.
  kNvFp4,  // E2M1, times an E4M3 scale that is not negative, times an F32 for the whole stored tensor.
  kInt4,   // A 4-bit code minus kInt4Offset, times a BF16 scale. Activations are never in this format.
};

SHUNTER_HOST_DEVICE constexpr bool is_microscaled(Format format) { return format >= Format::kMxFp8; }
/// Whether two values share a byte.
SHUNTER_HOST_DEVICE constexpr bool is_4bit(Format format) { return format >= Format::kMxFp4; }
SHUNTER_HOST_DEVICE constexpr bool is_fp4(Format format) {
  return is_4bit(format) && format != Format::kInt4;
}
/// How many values share a scale in a microscaled format.
SHUNTER_HOST_DEVICE constexpr int group_size(Format format) { return format == Format::kNvFp4 ? 16 : 32; }
/// The size of a group's scale in a microscaled format.
SHUNTER_HOST_DEVICE constexpr int scale_size(Format format) { return format == Format::kInt4 ? 2 : 1; }
/// Where the scale of a row's value `column` starts among the bytes of that row's scales.
template <typename Index>
SHUNTER_HOST_DEVICE constexpr Index scale_byte(Format format, Index column) {
  return column / group_size(format) * scale_size(format);
}

inline constexpr float kFp4Max = 6;
inline constexpr int kInt4Offset = 8;

/// Ops take microscaled weights whose rows have a multiple of this many values.
inline constexpr int kMicroscaledWidth = 32;
/// Ops take no larger MX scale. It means 2^33, which no trained weight comes near.
inline constexpr int kLargestMxScale = 160;
inline constexpr float kLargestInt4Scale = 0x1p33F;  // In magnitude, since these scales may be negative.

// In memory, a matrix's scales lie as Blackwell's tensor cores read them, on every back end: in tiles of 128
// rows by 4 bytes, which follow each other along a row. Tiles are filled up with zero bytes.
inline constexpr int kScaleTileRows = 128;
inline constexpr int kScaleTileWidth = 4;
inline constexpr int kScaleTileBytes = kScaleTileRows * kScaleTileWidth;

/// How many of a row's values have their scales in one tile.
SHUNTER_HOST_DEVICE constexpr int scale_tile_values(Format format) {
  return kScaleTileWidth / scale_size(format) * group_size(format);
}

/// How many scale tiles span a row of `columns` values.
SHUNTER_HOST_DEVICE constexpr int64_t scale_tiles_across(Format format, int64_t columns) {
  return ceil_div(columns, scale_tile_values(format));
}

/// `byte` counts within the row's scales.
SHUNTER_HOST_DEVICE constexpr int64_t scale_offset(int64_t row, int64_t byte, int64_t tiles_across) {
  const int64_t tile = row / kScaleTileRows * tiles_across + byte / kScaleTileWidth;
  return tile * kScaleTileBytes + row % 32 * 16 + row % kScaleTileRows / 32 * 4 + byte % kScaleTileWidth;
}

}  // namespace shunter
