#pragma once

#include <cstdint>

#include "base/formats.h"
#include "ops/cpu/simd/multiply.h"

// `multiply` for microscaled weights, with the same fixed order of sums.
namespace shunter::cpu {

/// An input row needs room for a multiple of this many floats.
inline constexpr int64_t kLongestUnpackedRun = 128;

/// Rows [first_row, first_row + rows) of one matrix. The pointers are to the whole of it.
struct MicroscaledPanel {
  Format format = Format::kMxFp8;
  const uint8_t* values = nullptr;
  const uint8_t* scales = nullptr;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t width = 0;
};

/// Pads an input row with zeros, and reorders it in place into the order in which `format` is unpacked.
void reorder_for_microscaled(Format format, float* row, int64_t width);

/// It leaves NVFP4's row scales to the caller.
void multiply_microscaled(FloatRows inputs, int64_t count, const MicroscaledPanel& panel, FloatRows out);

}  // namespace shunter::cpu
