#pragma once

#include "base/quantized_rows.h"
#include "device/cuda/numbers.cuh"

// Quantises activations to a microscaled format. Whole warps call these functions.
namespace shunter::cuda {

/// Returns the largest magnitude. NaN counts as infinity, since `fmaxf` would ignore it.
__device__ inline float peak_of(const Float8& values) {
  float peak = 0;
#pragma unroll
  for (const float value : values.at) peak = fmaxf(peak, fminf(fabsf(value), INFINITY));
  return peak;
}

/// Returns a row's F32 scale in NVFP4, and 1 in the other formats.
__device__ inline float row_scale_of(Format format, const Bf16* row, int columns) {
  if (format != Format::kNvFp4) return 1;
  float peak = 0;
#pragma unroll 4
  for (int column = threadIdx.x % kWarp * Float8::kSize; column < columns; column += kWarp * Float8::kSize)
    peak = fmaxf(peak, peak_of(load8(row + column)));
  return whole_row_scale(lanes_max(peak));
}

/// Eight values' codes, and their group's scale. Neighbouring lanes have the rest of the group.
struct MicroscaledEight {
  MicroscaledEight() = default;
  __device__ MicroscaledEight(Format format, const Float8& values, float row_scale) {
    const float of_sixteen = lanes_max<2>(peak_of(values));
    const float of_others = __shfl_xor_sync(kAllLanes, of_sixteen, 2);
    const GroupScale group =
        group_scale(format, group_size(format) == 16 ? of_sixteen : fmaxf(of_sixteen, of_others), row_scale);
    scale = group.code;
    const auto scaled = [&](int i) { return values.at[i] * group.inverse; };
    if (is_fp4(format)) {
#pragma unroll
      for (int i = 0; i < Float8::kSize; ++i) codes.x |= fp4_code(scaled(i)) << 4 * i;
    } else {
      codes = {pack_fp8(scaled(0), scaled(1)) | uint32_t{pack_fp8(scaled(2), scaled(3))} << 16,
               pack_fp8(scaled(4), scaled(5)) | uint32_t{pack_fp8(scaled(6), scaled(7))} << 16};
    }
  }

  __device__ void store_codes(Format format, void* row, int column) const {
    if (is_fp4(format)) {
      static_cast<uint32_t*>(row)[column / Float8::kSize] = codes.x;
    } else {
      static_cast<uint2*>(row)[column / Float8::kSize] = codes;
    }
  }

  uint2 codes{};
  uint8_t scale = 0;
};

}  // namespace shunter::cuda
