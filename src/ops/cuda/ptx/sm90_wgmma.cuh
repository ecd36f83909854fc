#pragma once

#include "ops/cuda/ptx/pipeline.cuh"

// Hopper's asynchronous matrix instructions. A warpgroup computes 64 rows, 16 to a warp. With g = lane / 4
// and t = lane % 4, sums[4j + i] is at row g + 8 * (i / 2) and column 8j + 2t + i % 2.
namespace shunter::cuda {

/// An operand in shared memory: a swizzled tile, as `load_tile` writes it.
class TileOperand {
 public:
  /// `panel_bytes` is for an operand whose rows run along K: the distance to its next 64 columns.
  __device__ explicit TileOperand(const void* tile, uint32_t panel_bytes = 16)
      : low_((shared_address(tile) & 0x3FFFFU) >> 4 | panel_bytes >> 4 << 16) {}

  /// The descriptor of the part that starts `bytes` further on.
  __device__ uint64_t at(int bytes) const {
    constexpr uint64_t kEightRowsApart = 8 * kTileRowBytes >> 4;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kEightRowsApart << 32 | (low_ + (bytes >> 4));
  }

 private:
  uint32_t low_;
};

/// One instruction takes this much of K from each row.
inline constexpr int kWgmmaBytes = 32;

/// Keeps the compiler from moving uses of registers across the instructions that own them.
template <int kCount>
__device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
__device__ void pin(uint32_t (&operands)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(operands[i])::"memory");
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` committed batches are unfinished.
template <int kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define SHUNTER_SUMS_4(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define SHUNTER_SUMS_16(s, i) \
  SHUNTER_SUMS_4(s, i), SHUNTER_SUMS_4(s, i + 4), SHUNTER_SUMS_4(s, i + 8), SHUNTER_SUMS_4(s, i + 12)
#define SHUNTER_SUMS_32(s, i) SHUNTER_SUMS_16(s, i), SHUNTER_SUMS_16(s, i + 16)
#define SHUNTER_SUMS_64(s) SHUNTER_SUMS_32(s, 0), SHUNTER_SUMS_32(s, 32)
#define SHUNTER_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SHUNTER_NAMES_32 \
  SHUNTER_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SHUNTER_NAMES_64                                                               \
  SHUNTER_NAMES_32                                                                     \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

/// sums (+)= a x b^T, for 128 rows of b.
template <bool kFp8>
__device__ void wgmma(float (&sums)[64], uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (kFp8) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
        "{" SHUNTER_NAMES_64 "}, %64, %65, p, 1, 1; }"
        : SHUNTER_SUMS_64(sums)
        : "l"(a), "l"(b), "r"(int{accumulate}));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
        "{" SHUNTER_NAMES_64 "}, %64, %65, p, 1, 1, 0, 0; }"
        : SHUNTER_SUMS_64(sums)
        : "l"(a), "l"(b), "r"(int{accumulate}));
  }
}

/// For 32 rows of b.
template <bool kFp8>
__device__ void wgmma(float (&sums)[16], uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (kFp8) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %18, 0; wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 "
        "{" SHUNTER_NAMES_16 "}, %16, %17, p, 1, 1; }"
        : SHUNTER_SUMS_16(sums, 0)
        : "l"(a), "l"(b), "r"(int{accumulate}));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %18, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
        "{" SHUNTER_NAMES_16 "}, %16, %17, p, 1, 1, 0, 0; }"
        : SHUNTER_SUMS_16(sums, 0)
        : "l"(a), "l"(b), "r"(int{accumulate}));
  }
}

/// For 8 rows of b.
template <bool kFp8>
__device__ void wgmma(float (&sums)[4], uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (kFp8) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %6, 0; wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, "
        "%2, %3}, %4, %5, p, 1, 1; }"
        : SHUNTER_SUMS_4(sums, 0)
        : "l"(a), "l"(b), "r"(int{accumulate}));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %6, 0; wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, "
        "%2, %3}, %4, %5, p, 1, 1, 0, 0; }"
        : SHUNTER_SUMS_4(sums, 0)
        : "l"(a), "l"(b), "r"(int{accumulate}));
  }
}

/// In BF16, for 64 rows of b.
__device__ inline void wgmma(float (&sums)[32], uint64_t a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{" SHUNTER_NAMES_32 "}, %32, %33, p, 1, 1, 0, 0; }"
      : SHUNTER_SUMS_32(sums, 0)
      : "l"(a), "l"(b), "r"(int{accumulate}));
}

/// sums += a x b in BF16, for 16 rows of b. `a` is in registers, laid out as for `mma_bf16`.
__device__ inline void wgmma_from_registers(float (&sums)[64], const uint4& a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" SHUNTER_NAMES_64
               "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
               : SHUNTER_SUMS_64(sums)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

__device__ inline void wgmma_from_registers(float (&sums)[32], const uint4& a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" SHUNTER_NAMES_32
               "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : SHUNTER_SUMS_32(sums, 0)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

/// sums += a x b^T in BF16, for 16, 32, 64 or 128 rows of b. `a` is in registers, laid out as for `mma_bf16`.
template <int kCount>
__device__ void wgmma_by_rows(float (&sums)[kCount], const uint4& a, uint64_t b) {
  if constexpr (kCount == 8) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, "
        "%10, %11}, "
        "%12, 1, 1, 1, 0;"
        : SHUNTER_SUMS_4(sums, 0), SHUNTER_SUMS_4(sums, 4)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  } else if constexpr (kCount == 16) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" SHUNTER_NAMES_16
                 "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
                 : SHUNTER_SUMS_16(sums, 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  } else if constexpr (kCount == 32) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" SHUNTER_NAMES_32
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : SHUNTER_SUMS_32(sums, 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" SHUNTER_NAMES_64
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                 : SHUNTER_SUMS_64(sums)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  }
}

/// Passes a warp's 16 rows through shared memory, so that each leaves as one line of 128 bytes.
class RowStaging {
 public:
  /// This lane's place for the pair of elements in columns 8j + 2t and 8j + 2t + 1 of row g + 8 * half.
  template <typename Pair>
  __device__ Pair& pair(int half, int j) {
    const int lane = threadIdx.x % kWarp;
    return reinterpret_cast<Pair*>(rows_[lane / 4 + 8 * half])[4 * j + lane % 4];
  }

  /// Calls write(row, byte, vector) for each 16 bytes.
  template <typename Write>
  __device__ void flush(Write write) {
    const int lane = threadIdx.x % kWarp;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) write(4 * i + lane / 8, lane % 8 * 16, rows_[4 * i + lane / 8][lane % 8]);
    __syncwarp();
  }

 private:
  uint4 rows_[16][8 + 1];  // The spare vector spreads the rows over the banks.
};

}  // namespace shunter::cuda
