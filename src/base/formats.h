#pragma once

#include <cstdint>

#include "base/integers.h"

// The formats that a weight is kept in, for host and device code. docs/operators/formats.md describes them.
namespace shunter {

enum class Format : uint8_t {
  kPlain,     // Unquantised values, with no scales.
  kBlockFp8,  // E4M3, with an F32 scale for each 128 x 128.
  // The microscaled formats have a one-byte scale for each group of a row's values.
  kMxFp8,  // E4M3, times 2^(scale - 127).
  kMxFp4,  // E2M1, likewise.
  kNvFp4,  // E2M1, times an E4M3 scale that is not negative, times an F32 for the whole stored tensor.
};

SHUNTER_HOST_DEVICE constexpr bool is_microscaled(Format format) { return format >= Format::kMxFp8; }
SHUNTER_HOST_DEVICE constexpr bool is_fp4(Format format) { return format >= Format::kMxFp4; }
/// How many values share a scale in a microscaled format.
SHUNTER_HOST_DEVICE constexpr int group_size(Format format) { return format == Format::kNvFp4 ? 16 : 32; }

inline constexpr float kFp4Max = 6;

/// Ops take microscaled weights whose rows have a multiple of this many values.
inline constexpr int kMicroscaledWidth = 32;
/// Ops take no larger MX scale. It means 2^33, which no trained weight comes near.
inline constexpr int kLargestMxScale = 160;

// In memory, a matrix's scales lie as Blackwell's tensor cores read them, on every back end: in tiles of 128
// rows by 4 groups, which follow each other along a row. Tiles are filled up with zero bytes.
inline constexpr int kScaleTileRows = 128;
inline constexpr int kScaleTileGroups = 4;
inline constexpr int kScaleTileBytes = kScaleTileRows * kScaleTileGroups;

/// How many scale tiles span a row of `columns` values.
SHUNTER_HOST_DEVICE constexpr int64_t scale_tiles_across(Format format, int64_t columns) {
  return ceil_div(columns, group_size(format) * kScaleTileGroups);
}

SHUNTER_HOST_DEVICE constexpr int64_t scale_offset(int64_t row, int64_t group, int64_t tiles_across) {
  const int64_t tile = row / kScaleTileRows * tiles_across + group / kScaleTileGroups;
  return tile * kScaleTileBytes + row % 32 * 16 + row % kScaleTileRows / 32 * 4 + group % kScaleTileGroups;
}

}  // namespace shunter
