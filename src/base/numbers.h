#pragma once

#include <cstdint>

#include "base/integers.h"
#include "base/tensor.h"

// Conversions between the floating-point formats, on the host. All of them round to nearest, ties to even.
namespace shunter {

/// The largest finite E4M3 value. Larger magnitudes saturate to it.
inline constexpr float kFp8Max = 448.0F;
/// FP8 values share a scale for each run of this many columns. The last run may be shorter.
inline constexpr int kScaleBlock = 128;
/// A run's scale is never less than this over kFp8Max, so a run of zeros has one too.
inline constexpr float kSmallestPeak = 1e-10F;

/// Returns 0 for a finite value, and NaN for any other. Where arithmetic would turn a NaN or an overflow into
/// a plausible number, a kernel adds this to its result. The fault then reaches the logits, and its request
/// fails.
SHUNTER_HOST_DEVICE constexpr float nan_unless_finite(float value) { return value * 0; }

/// Converts `count` elements between any two of F32, BF16, F16 and FP8. Neither side need be aligned.
/// It also converts E8M0 to F32.
void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count);

}  // namespace shunter
