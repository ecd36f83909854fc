#pragma once

#include <type_traits>

#include "base/formats.h"
#include "device/cuda/numbers.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

// Dequantises weights to BF16 pairs in registers. Moving a code's fields into BF16's is exact, subnormals
// too, but leaves E4M3 2^120 and E2M1 2^126 times too small, and an INT4 code 2^133. A scale and a final gain
// make up for that.
namespace shunter::cuda {

/// Converts the low (`pair` 0) or the high two E4M3 bytes of `codes`.
__device__ inline uint32_t dequantize_fp8_pair(uint32_t codes, int pair) {
  uint32_t sign_extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(codes), "r"(pair == 0 ? 0x9180 : 0xB3A2));
  return (sign_extended << 4) & 0x87F087F0U;
}

/// Copies 16 bytes of scales to shared memory. Like the weights, they are read once.
__device__ inline void cp_async_once(uint32_t to, const uint4* from) {
  // The minimum changes nothing. It keeps CUDA 13.0's ptxas from taking a part of the address from a uniform
  // register, which together with a cache hint it encodes as an illegal instruction.
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(min(to, 0x7FFFFFF0U)),
               "l"(from), "l"(evict_first())
               : "memory");
}

/// The inverse of `shared_address`.
__device__ inline const uint8_t* shared_pointer(uint32_t address) {
  return static_cast<const uint8_t*>(__cvta_shared_to_generic(address));
}

/// Dequantisation bounds these formats' speed, so on Hopper `Ops::repack` has moved the bits of each 16
/// bytes. Word t has pairs t, t + 4 and so on, which is what lane t of a quad gives the tensor cores. A pair
/// has a value in each half of the word, with its bits as near as can be to their places in BF16.
template <Format kFormat>
struct Microscaled {
  static constexpr int kValuesInByte = is_4bit(kFormat) ? 2 : 1;
  static constexpr int kPairsInWord = 2 * kValuesInByte;
  static constexpr int kChunkScaleBytes =
      ceil_div(16 * kValuesInByte, group_size(kFormat)) * scale_size(kFormat);
  /// A sum of products with `pair`'s results must still be multiplied by this.
  static constexpr float kGain = kFormat == Format::kInt4    ? 0x1p39F
                                 : kFormat == Format::kNvFp4 ? 0x1p119F
                                 : kFormat == Format::kMxFp4 ? 0x1p32F
                                                             : 0x1p26F;

  /// The bits of a word that stand for `code` as the low (`half` 0) or the high value of its `slot`th pair.
  __device__ static uint32_t repacked(uint32_t code, int slot, int half) {
    if constexpr (kFormat == Format::kInt4) {
      return code << (4 * slot + 16 * half);
    } else if constexpr (is_fp4(kFormat)) {
      if (slot == 3) return ((code >> 1 & 3) | (code & 8) | (code & 1) << 4) << 16 * half;
      const uint32_t wide = ((code & 8) << 12 | (code & 7) << 6) << 16 * half;
      return __funnelshift_l(wide, wide, 3 * slot);
    } else {
      const uint32_t wide = (code & 0x80) << 8 | (code & 0x7F) << 4;
      return (slot == 0 ? wide : (wide & 0x80F0) >> 4 | (wide & 0x0700) << 4) << 16 * half;
    }
  }

  /// Clears the signs of NVFP4's scales, which may be -0. `factor` needs that, and repacking has done it.
  __device__ static uint32_t without_signs(uint32_t scales) {
    return kFormat == Format::kNvFp4 ? scales & 0x7F7F7F7FU : scales;
  }

  /// What INT4's codes are multiplied by, in the low and the high half of a byte, and what is then added.
  struct Int4Factor {
    __nv_bfloat162 low;
    __nv_bfloat162 high;
    __nv_bfloat162 offset;
  };
  using Factor = std::conditional_t<kFormat == Format::kInt4, Int4Factor, __nv_bfloat162>;

  /// The scale that starts at byte `index` of `scales`, in BF16, times a power of two that makes up for most
  /// of the codes' deficit.
  __device__ static Factor factor(uint32_t scales, int index) {
    if constexpr (kFormat == Format::kInt4) {
      const auto times = [&](float power) {
        const uint32_t upper = __float_as_uint(power) >> 16;
        const __nv_bfloat162 both = __hmul2(as_pair(scales), as_pair(upper * 0x10001U));
        return index == 0 ? __low2bfloat162(both) : __high2bfloat162(both);
      };
      static_assert(kLargestInt4Scale * 0x1p94F <= 0x1p127F);
      return {times(0x1p94F), times(0x1p90F), times(-kInt4Offset / kGain)};
    } else if constexpr (kFormat == Format::kNvFp4) {
      const uint32_t both = __byte_perm(scales, 0, index < 2 ? 0x4140 : 0x4342) << 4;
      const __nv_bfloat162 large = __hmul2(as_pair(both), as_pair(0x7F007F00U));  // 2^127
      return index % 2 == 0 ? __low2bfloat162(large) : __high2bfloat162(large);
    } else {
      constexpr uint32_t kBoost = 254 - kLargestMxScale;
      return as_pair(__byte_perm(scales, 0, 0x4040 + index * 0x0101) * 128 + kBoost * 128 * 0x10001U);
    }
  }

  /// A code times its scale has at most 6 significant bits, so the product in BF16 is exact.
  __device__ static uint32_t pair(uint32_t word, int slot, __nv_bfloat162 factor) {
    uint32_t small;
    if constexpr (is_fp4(kFormat)) {
      // Three pairs are a rotation away. They leave bits 0, 1, 3 and 4 of each half, and one multiplication
      // copies those 2, 7 and 12 places up without a carry, which puts each where it belongs.
      // The second pair comes by a multiplication too, because the pipe for shifts and masks is the busier.
      const uint32_t rotated = __funnelshift_r(word, word, 6);
      small = slot == 0   ? word
              : slot == 1 ? rotated * 8
              : slot == 2 ? rotated
                          : (word & 0x001B001BU) * 0x1084U;
      small &= 0x81C081C0U;
    } else {
      small = slot == 0 ? word & 0x87F087F0U : merge(word >> 4, 0x07000700U, word << 4 & 0x80F080F0U);
    }
    const __nv_bfloat162 scaled = __hmul2(as_pair(small), factor);
    return reinterpret_cast<const uint32_t&>(scaled);
  }

  /// The low eight bits of a BF16 count in equal steps, so either half of a byte needs only a mask. The fused
  /// multiply-add rounds once, which gives the BF16 nearest to the weight, as compressed-tensors does.
  __device__ static uint32_t pair(uint32_t word, int slot, const Int4Factor& factor) {
    const uint32_t codes = (slot < 2 ? word : word >> 8) & (slot % 2 == 0 ? 0x000F000FU : 0x00F000F0U);
    const __nv_bfloat162 scaled =
        __hfma2(as_pair(codes), slot % 2 == 0 ? factor.low : factor.high, factor.offset);
    return reinterpret_cast<const uint32_t&>(scaled);
  }

  /// 16 bytes of a weight row, and their scales from the lowest byte up.
  struct Chunk {
    uint4 words;
    uint32_t scales;

    /// Takes addresses in shared memory.
    __device__ static Chunk load(uint32_t words, uint32_t scales) {
      const uint8_t* first = shared_pointer(scales);
      return {load_16_bytes(shared_pointer(words)),
              kChunkScaleBytes == 2 ? uint32_t{*reinterpret_cast<const uint16_t*>(first)} : *first};
    }
  };

  /// The A operand of `mma_bf16` for a lane that holds a chunk of each of its two rows. It has the first
  /// (`half` 0) or the last four of the chunks' values from 8 * `slot`.
  __device__ static uint4 operand(const Chunk& lower, const Chunk& upper, int slot, int half) {
    const auto of = [&](const Chunk& chunk, int word) {
      return pair(word_of(chunk.words, word), slot, factor(chunk.scales, scale_byte(kFormat, 8 * slot)));
    };
    return {of(lower, 2 * half), of(upper, 2 * half), of(lower, 2 * half + 1), of(upper, 2 * half + 1)};
  }

  /// As `pair`, for 16 bytes that were not repacked. It gives values 8 * slot + 2 * word and the next.
  __device__ static uint32_t stored_pair(const uint4& bytes, int word, int slot, const Factor& factor) {
    if constexpr (is_4bit(kFormat)) {
      const uint32_t byte = __byte_perm(word_of(bytes, slot), 0, 0x4440 + word);
      const uint32_t apart = (byte | byte << 12) & 0x000F000FU;
      return pair(is_fp4(kFormat) ? apart << 12 & 0x80008000U | apart << 6 & 0x01C001C0U : apart, 0, factor);
    } else {
      return pair(dequantize_fp8_pair(word_of(bytes, 2 * slot + word / 2), word % 2), 0, factor);
    }
  }

 private:
  __device__ static uint32_t merge(uint32_t bits, uint32_t mask, uint32_t into) {
    return (bits & mask) | into;
  }
  __device__ static __nv_bfloat162 as_pair(uint32_t bits) {
    return reinterpret_cast<const __nv_bfloat162&>(bits);
  }
};

}  // namespace shunter::cuda
