#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "base/numbers.h"

// Number formats, 16-byte vectors and warp reductions for kernels.
namespace shunter::cuda {

using Bf16 = __nv_bfloat16;
using Fp8 = uint8_t;  // E4M3

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;
inline constexpr float kLog2E = 1.44269504F;

__device__ inline uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline uint16_t pack_fp8(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

/// Converts two of the eight FP8 codes in `codes` to a pair of BF16. It is exact, except that NaN becomes
/// 480.
__device__ inline uint32_t bf16_pair_of(uint2 codes, int low_byte, int high_byte) {
  constexpr uint32_t kCopySigns = 0x8080;
  constexpr uint32_t kBiasGap = 0x7B807B80;  // This is a pair of BF16 values of 2^120.
  uint32_t pair;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(codes.x), "r"(codes.y), "r"(low_byte * 0x11 | high_byte * 0x1100 | kCopySigns));
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair << 4 & 0x87F087F0U), "r"(kBiasGap));
  return pair;
}

/// Converts the first or the second half of 16 FP8 codes to BF16.
__device__ inline uint4 bf16_half_of(const uint4& codes, int half) {
  const uint2 eight = half == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w};
  return {bf16_pair_of(eight, 0, 1), bf16_pair_of(eight, 2, 3), bf16_pair_of(eight, 4, 5),
          bf16_pair_of(eight, 6, 7)};
}

/// What one thread moves at a time: 16 bytes of BF16.
struct Float8 {
  static constexpr int kSize = 8;
  float at[kSize];
};

__device__ inline Float8 unpack(uint4 packed) {
  const uint32_t pairs[] = {packed.x, packed.y, packed.z, packed.w};
  Float8 values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values.at[2 * i] = __uint_as_float(pairs[i] << 16);
    values.at[2 * i + 1] = __uint_as_float(pairs[i] & 0xFFFF0000U);
  }
  return values;
}

__device__ inline uint4 pack(const Float8& v) {
  return {pack_bf16(v.at[0], v.at[1]), pack_bf16(v.at[2], v.at[3]), pack_bf16(v.at[4], v.at[5]),
          pack_bf16(v.at[6], v.at[7])};
}

__device__ inline uint4 load_16_bytes(const void* from) { return *static_cast<const uint4*>(from); }
__device__ inline void store_16_bytes(void* to, uint4 bytes) { *static_cast<uint4*>(to) = bytes; }

__device__ inline Float8 load8(const Bf16* from) { return unpack(load_16_bytes(from)); }

__device__ inline Float8 load8(const float* from) {
  const float4 low = reinterpret_cast<const float4*>(from)[0];
  const float4 high = reinterpret_cast<const float4*>(from)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ inline void store_rounded(Bf16* to, const Float8& values) { store_16_bytes(to, pack(values)); }

__device__ inline void store_rounded(Fp8* to, const Float8& values) {
  const auto four = [&](int i) -> uint32_t {
    return pack_fp8(values.at[i], values.at[i + 1]) | uint32_t{pack_fp8(values.at[i + 2], values.at[i + 3])}
                                                          << 16;
  };
  *reinterpret_cast<uint2*>(to) = {four(0), four(4)};
}

/// Loads bytes that are read once, without keeping them in L1.
__device__ inline uint4 stream_16_bytes(const void* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

__device__ inline uint4 stream_8_elements(const Bf16* from) { return stream_16_bytes(from); }

__device__ inline uint2 stream_8_elements(const Fp8* from) {
  uint2 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "l"(from));
  return v;
}

/// `bytes` and the address are multiples of 16.
__device__ inline void prefetch_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/// Sums over each aligned run of `kLanes` lanes.
template <int kLanes = kWarp>
__device__ float lanes_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes = kWarp>
__device__ float lanes_max(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// Returns the inclusive prefix sum over the warp's lanes.
__device__ inline int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (static_cast<int>(threadIdx.x % kWarp) >= distance) value += below;
  }
  return value;
}

/// Maps floats to unsigned integers that sort alike, with NaN counted as minus infinity. A key is never 0.
__device__ inline uint32_t sort_key(float value) {
  const uint32_t bits = __float_as_uint(fmaxf(value, -INFINITY) + 0.0F);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

__device__ inline float from_sort_key(uint32_t key) {
  return __uint_as_float((key >> 31) != 0 ? key & 0x7FFFFFFFU : ~key);
}

__device__ inline float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ inline float swiglu(float gate, float up) {
  return __fdividef(gate, 1 + fast_exp2(-kLog2E * gate)) * up;
}

/// Returns an RMS norm's factor. If the squares have overflowed it is NaN, where `rsqrtf` alone would make
/// the row all zeros.
__device__ inline float norm_factor(float squares) { return rsqrtf(squares) + nan_unless_finite(squares); }

__device__ inline float fp8_scale_for(float peak) { return fmaxf(peak, kSmallestPeak) / kFp8Max; }

/// A 16 x 16 by 16 x 8 product on the tensor cores. With g = lane / 4 and t = lane % 4, a lane holds rows g
/// (a.x, a.z) and g + 8 (a.y, a.w) of A, column g of B, and columns 2t and 2t + 1 of those rows of the sum.
/// Any order of k will do if A and B share it, so kernels feed it 16-byte runs straight from memory.
__device__ inline void mma_bf16(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/// Returns word `index` of a vector. The index must be known at compile time.
__device__ inline uint32_t word_of(const uint4& vector, int index) {
  return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

}  // namespace shunter::cuda
