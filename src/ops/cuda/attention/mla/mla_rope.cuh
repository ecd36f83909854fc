#pragma once

#include "device/cuda/numbers.cuh"
#include "ops/cuda_limits.h"
#include "ops/mla.h"

namespace shunter::cuda {

/// Rotates the four pairs of neighbours that start at `channel`. `rotary` is a token's row of the table.
__device__ inline uint4 rotate_pairs(uint4 packed, const float* rotary, int channel, float factor = 1) {
  const float4 cosines = *reinterpret_cast<const float4*>(rotary + channel / 2);
  const float4 sines = *reinterpret_cast<const float4*>(rotary + (kMlaRopeDim + channel) / 2);
  const auto rotate = [=](uint32_t pair, float cosine, float sine) {
    const float x = factor * __uint_as_float(pair << 16);
    const float y = factor * __uint_as_float(pair & 0xFFFF0000U);
    return pack_bf16(x * cosine - y * sine, y * cosine + x * sine);
  };
  return {rotate(packed.x, cosines.x, sines.x), rotate(packed.y, cosines.y, sines.y),
          rotate(packed.z, cosines.z, sines.z), rotate(packed.w, cosines.w, sines.w)};
}

}  // namespace shunter::cuda
