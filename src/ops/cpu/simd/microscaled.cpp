#include "ops/cpu/simd/microscaled.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "ops/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/simd/microscaled.cpp"
#include <hwy/foreach_target.h>  // Compiles this file once for each target. It must precede highway.h.

#include "ops/cpu/simd/tile.h"

// A run is one vector of packed values. Each 32-bit lane of it lies inside one group, so one vector of scales
// serves the whole run, and its values are unpacked within their lanes.
HWY_BEFORE_NAMESPACE();
namespace shunter::cpu::HWY_NAMESPACE {

using Words = hn::RebindToSigned<Floats>;
using WordVector = hn::Vec<Words>;
constexpr Words kWords;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kRunBytes = 4 * kLanes;

constexpr int values_per_byte(Format format) { return is_4bit(format) ? 2 : 1; }
constexpr int64_t run_values(Format format) { return kRunBytes * values_per_byte(format); }
static_assert(kLongestUnpackedRun % run_values(Format::kNvFp4) == 0);

/// Added to an MX scale's exponent. It makes up for most of the 2^-120 in unpacked FP8, and keeps every
/// scale from 0 to kLargestMxScale a normal float.
constexpr int exponent_boost(Format format) { return is_fp4(format) ? 1 : 254 - kLargestMxScale; }

/// What unpacking leaves for the finished sum to be multiplied by. FP4 unpacks to twice its value, and INT4
/// to 16 times.
constexpr float sum_factor(Format format) {
  if (format == Format::kInt4) return 0x1p-4F;
  if (format == Format::kNvFp4) return 0.5F;
  return is_fp4(format) ? 0.25F : static_cast<float>(1 << (120 - exponent_boost(Format::kMxFp8)));
}

HWY_INLINE void split_in_four(const float* from, float* to) {
  Vector first;
  Vector second;
  Vector third;
  Vector fourth;
  hn::LoadInterleaved4(kFloats, from, first, second, third, fourth);
  hn::StoreU(first, kFloats, to);
  hn::StoreU(second, kFloats, to + kLanes);
  hn::StoreU(third, kFloats, to + 2 * kLanes);
  hn::StoreU(fourth, kFloats, to + 3 * kLanes);
}

void reorder_for_microscaled(Format format, float* row, int64_t width) {
  std::fill(row + width, row + round_up(width, run_values(format)), 0.0F);
  for (float* run = row; run < row + width; run += run_values(format)) {
    if (!is_4bit(format)) {
      split_in_four(run, run);
      continue;
    }
    std::array<float, 2 * kRunBytes> halves;
    for (int64_t i = 0; i < kRunBytes; i += kLanes) {
      Vector low;
      Vector high;
      hn::LoadInterleaved2(kFloats, run + 2 * i, low, high);
      hn::StoreU(low, kFloats, halves.data() + i);
      hn::StoreU(high, kFloats, halves.data() + kRunBytes + i);
    }
    split_in_four(halves.data(), run);
    split_in_four(halves.data() + kRunBytes, run + kRunBytes);
  }
}

/// The E2M1 code in each byte's low half becomes a signed byte of twice its value.
HWY_INLINE WordVector doubled_fp4(WordVector packed) {
  alignas(16) static constexpr std::array<int8_t, 16> kDoubled{0, 1,  2,  3,  4,  6,  8,  12,
                                                               0, -1, -2, -3, -4, -6, -8, -12};
  const WordVector codes = hn::And(packed, hn::Set(kWords, 0x0F0F0F0F));
#if HWY_TARGET == HWY_SCALAR  // Its vectors are too short to hold the table.
  uint32_t word = 0;
  for (int shift = 0; shift < 32; shift += 8)
    word |= static_cast<uint32_t>(static_cast<uint8_t>(kDoubled[(hn::GetLane(codes) >> shift) & 15]))
            << shift;
  return hn::Set(kWords, static_cast<int32_t>(word));
#else
  const hn::Repartition<int8_t, Words> bytes;
  return hn::BitCast(kWords,
                     hn::TableLookupBytes(hn::LoadDup128(bytes, kDoubled.data()), hn::BitCast(bytes, codes)));
#endif
}

/// The INT4 code in each byte's low half becomes a signed byte of 16 times its value.
HWY_INLINE WordVector int4_on_top(WordVector packed) {
  return hn::ShiftLeft<4>(hn::And(hn::Xor(packed, hn::Set(kWords, 0x08080808)), hn::Set(kWords, 0x0F0F0F0F)));
}

/// The dot products of kRows inputs with kColumns panel rows, each as a vector of partial sums.
template <int kRows, int kColumns, Format kFormat>
class MicroscaledTile {
 public:
  /// The panel rows are `first` and every `spacing`th after it.
  HWY_INLINE MicroscaledTile(FloatRows inputs, const MicroscaledPanel& panel, int64_t first, int64_t spacing)
      : inputs_(inputs), tiles_across_(scale_tiles_across(kFormat, panel.width)) {
    const int64_t row_bytes = panel.width / values_per_byte(kFormat);
    for (int c = 0; c < kColumns; ++c) {
      const int64_t row = panel.first_row + first + c * spacing;
      values_[c] = panel.values + row * row_bytes;
      scale_bytes_[c] = panel.scales + scale_offset(row, 0, tiles_across_);
    }
    for (int64_t byte = 0; byte < row_bytes; byte += kRunBytes) {
      for (int c = 0; c < kColumns; ++c) {
        prefetch(values_[c] + byte, kStreamLookahead);
        packed_[c] = load_run(values_[c] + byte, row_bytes - byte);
      }
      add_run(byte * values_per_byte(kFormat));
    }
  }

  HWY_INLINE void store(FloatRows out, int64_t first, int64_t spacing) const {
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kColumns; ++c)
        out[r][first + c * spacing] = hn::GetLane(hn::SumOfLanes(kFloats, tile_.sums[r][c]));
    }
  }

 private:
  static constexpr int kGroup = group_size(kFormat);
  static constexpr int kTileValues = scale_tile_values(kFormat);
  static constexpr int kLaneValues = 4 * values_per_byte(kFormat);

  static HWY_INLINE WordVector load_run(const uint8_t* from, int64_t bytes_left) {
    if constexpr (run_values(kFormat) > kMicroscaledWidth) {
      if (HWY_UNLIKELY(bytes_left < kRunBytes)) {
        std::array<int32_t, kLanes> padded{};
        for (int64_t i = 0; i < bytes_left; i += 16) std::memcpy(&padded[i / 4], from + i, 16);
        return hn::LoadU(kWords, padded.data());
      }
    }
    return hn::LoadU(kWords, reinterpret_cast<const int32_t*>(from));
  }

  static HWY_INLINE WordVector word_at(const uint8_t* from) {
    int32_t word = 0;
    std::memcpy(&word, from, sizeof(word));
    return hn::Set(kWords, word);
  }

  /// Each lane's scale, for the run that starts at value `k`.
  HWY_INLINE Vector scales_of(int column, int64_t k) const {
    const int64_t tile = k / kTileValues;
    prefetch(scale_bytes_[column] + tile * kScaleTileBytes, kCacheLine);  // Those of the next four rows.
    WordVector four = word_at(scale_bytes_[column] + tile * kScaleTileBytes);
    if constexpr (run_values(kFormat) > kTileValues) {
      const int64_t next = std::min(tile + 1, tiles_across_ - 1);
      four = hn::IfThenElse(hn::FirstN(kWords, kLanes / 2), four,
                            word_at(scale_bytes_[column] + next * kScaleTileBytes));
    }
    const WordVector lanes = hn::Iota(kWords, static_cast<int32_t>(k % kTileValues / kLaneValues));
    const WordVector groups = hn::ShiftRight<std::countr_zero(unsigned{kGroup / kLaneValues})>(lanes);
    if constexpr (kFormat == Format::kInt4) {
      const WordVector halves = hn::ShiftLeft<4>(hn::And(groups, hn::Set(kWords, 1)));
      return hn::BitCast(kFloats, hn::ShiftLeft<16>(four >> halves));
    }
    const WordVector shifts = hn::ShiftLeft<3>(hn::And(groups, hn::Set(kWords, kScaleTileWidth - 1)));
    const WordVector codes = hn::And(four >> shifts, hn::Set(kWords, 0xFF));
    if constexpr (kFormat == Format::kNvFp4) return from_fp8(kFloats, codes);
    return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::Add(codes, hn::Set(kWords, exponent_boost(kFormat)))));
  }

  HWY_INLINE void add_run(int64_t k) {
    for (int c = 0; c < kColumns; ++c) scales_[c] = scales_of(c, k);
    for (int half = 0; half < values_per_byte(kFormat); ++half) {
      for (int c = 0; c < kColumns; ++c) {
        bytes_[c] = is_fp4(kFormat)    ? doubled_fp4(packed_[c])
                    : is_4bit(kFormat) ? int4_on_top(packed_[c])
                                       : packed_[c];
        packed_[c] = hn::ShiftRight<4>(packed_[c]);
      }
      add_byte<0>(k + half * kRunBytes);
      add_byte<1>(k + half * kRunBytes);
      add_byte<2>(k + half * kRunBytes);
      add_byte<3>(k + half * kRunBytes);
    }
  }

  template <int kByte>
  HWY_INLINE void add_byte(int64_t k) {
    for (int c = 0; c < kColumns; ++c) {
      const WordVector on_top = hn::ShiftLeft<24 - 8 * kByte>(bytes_[c]);
      const auto without_sign_copies = hn::Set(kWords, static_cast<int32_t>(0x87F00000));
      const Vector values =
          is_4bit(kFormat) ? hn::ConvertTo(kFloats, hn::ShiftRight<24>(on_top))
                           : hn::BitCast(kFloats, hn::And(hn::ShiftRight<4>(on_top), without_sign_copies));
      tile_.elements[c] = hn::Mul(values, scales_[c]);
    }
    for (int r = 0; r < kRows; ++r) tile_.add(r, hn::LoadU(kFloats, inputs_[r] + k + kByte * kLanes));
  }

  FloatRows inputs_;
  int64_t tiles_across_;
  std::array<const uint8_t*, kColumns> values_;
  std::array<const uint8_t*, kColumns> scale_bytes_;
  // NOLINTBEGIN(modernize-avoid-c-arrays): as in Tile.
  WordVector packed_[kColumns];
  WordVector bytes_[kColumns];
  Vector scales_[kColumns];
  // NOLINTEND(modernize-avoid-c-arrays)
  Tile<kRows, kColumns> tile_;
};

template <int kRows, Format kFormat>
HWY_NOINLINE void multiply_microscaled_rows(FloatRows inputs, int64_t count, const MicroscaledPanel& panel,
                                            FloatRows out) {
  if constexpr (kRows > 1) {
    if (count < kRows) return multiply_microscaled_rows<kRows - 1, kFormat>(inputs, count, panel, out);
  }
  constexpr int kColumns = kHas32Registers ? 4 : 2;
  const int64_t spacing = panel.rows / kColumns;
  for (int64_t n = 0; n < spacing; ++n)
    MicroscaledTile<kRows, kColumns, kFormat>(inputs, panel, n, spacing).store(out, n, spacing);
  for (int64_t n = spacing * kColumns; n < panel.rows; ++n) {
    for (int r = 0; r < kRows; ++r)
      MicroscaledTile<1, 1, kFormat>(inputs.from(r), panel, n, 0).store(out.from(r), n, 0);
  }
}

template <Format kFormat>
void multiply_in(FloatRows inputs, int64_t count, const MicroscaledPanel& panel, FloatRows out) {
  for (int64_t r = 0; r < count; r += kTileRows)
    multiply_microscaled_rows<kTileRows, kFormat>(inputs.from(r), count - r, panel, out.from(r));
  for (int64_t r = 0; r < count; ++r) {
    for (int64_t n = 0; n < panel.rows; ++n) out[r][n] *= sum_factor(kFormat);
  }
}

void multiply_microscaled(FloatRows inputs, int64_t count, const MicroscaledPanel& panel, FloatRows out) {
  if (panel.format == Format::kMxFp8) return multiply_in<Format::kMxFp8>(inputs, count, panel, out);
  if (panel.format == Format::kMxFp4) return multiply_in<Format::kMxFp4>(inputs, count, panel, out);
  if (panel.format == Format::kInt4) return multiply_in<Format::kInt4>(inputs, count, panel, out);
  multiply_in<Format::kNvFp4>(inputs, count, panel, out);
}

}  // namespace shunter::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shunter::cpu {

HWY_EXPORT(reorder_for_microscaled);
HWY_EXPORT(multiply_microscaled);

void reorder_for_microscaled(Format format, float* row, int64_t width) {
  HWY_DYNAMIC_DISPATCH(reorder_for_microscaled)(format, row, width);
}

void multiply_microscaled(FloatRows inputs, int64_t count, const MicroscaledPanel& panel, FloatRows out) {
  HWY_DYNAMIC_DISPATCH(multiply_microscaled)(inputs, count, panel, out);
}

}  // namespace shunter::cpu
#endif
