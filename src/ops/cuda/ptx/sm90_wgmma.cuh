#pragma once

#include "ops/cuda/ptx/pipeline.cuh"

// WGMMA, Hopper's asynchronous matrix instruction. A warpgroup computes 64 rows, 16 to a warp. With g = lane
// / 4 and t = lane % 4, sums[4j + i] is at row g + 8 * (i / 2) and column 8j + 2t + i % 2.
namespace shunter::cuda {

/// An operand in shared memory: a swizzled tile, as `tma_load` writes it.
class WgmmaOperand {
 public:
  /// `subtile_bytes` is for an N-major operand: the distance to its next 64 columns.
  __device__ explicit WgmmaOperand(const void* tile, uint32_t subtile_bytes = 16)
      : low_((shared_address(tile) & 0x3FFFFU) >> 4 | subtile_bytes >> 4 << 16) {}

  /// The descriptor of the part that starts `bytes` further on.
  __device__ uint64_t at(int bytes) const {
    constexpr uint64_t kEightRowsApart = 8 * kTileRowBytes >> 4;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kEightRowsApart << 32 | (low_ + (bytes >> 4));
  }

 private:
  uint32_t low_;
};

/// The bytes of K that one instruction takes from each row.
inline constexpr int kWgmmaBytes = 32;

/// Keeps the compiler from moving uses of registers across the instructions that own them.
template <int kCount>
__device__ void fence_registers(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
__device__ void fence_registers(uint32_t (&operands)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(operands[i])::"memory");
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` committed batches are unfinished.
template <int kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The accumulators of an instruction, as asm operands and as the numbers by which its text names them.
#define SHUNTER_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SHUNTER_SUMS_8(i) SHUNTER_SUMS_4(i), SHUNTER_SUMS_4(i + 4)
#define SHUNTER_SUMS_16(i) SHUNTER_SUMS_8(i), SHUNTER_SUMS_8(i + 8)
#define SHUNTER_SUMS_32(i) SHUNTER_SUMS_16(i), SHUNTER_SUMS_16(i + 16)
#define SHUNTER_SUMS_64(i) SHUNTER_SUMS_32(i), SHUNTER_SUMS_32(i + 32)
#define SHUNTER_NAMES_4 "%0, %1, %2, %3"
#define SHUNTER_NAMES_8 SHUNTER_NAMES_4 ", %4, %5, %6, %7"
#define SHUNTER_NAMES_16 SHUNTER_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SHUNTER_NAMES_32 \
  SHUNTER_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SHUNTER_NAMES_64                                                               \
  SHUNTER_NAMES_32                                                                     \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SHUNTER_WGMMA(n, k_and_types, count) \
  "wgmma.mma_async.sync.aligned.m64n" #n k_and_types " {" SHUNTER_NAMES_##count "}, "

/// sums (+)= a x b^T in BF16 or FP8, with both operands in shared memory and `n` rows of b.
#define SHUNTER_DEFINE_WGMMA_SS(n, count, a_and_b, accumulates)                                      \
  template <bool kFp8>                                                                               \
  __device__ void wgmma_ss(float(&sums)[count], uint64_t a, uint64_t b, bool accumulate) {           \
    if constexpr (kFp8) {                                                                            \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, " accumulates                                     \
                   ", 0; " SHUNTER_WGMMA(n, "k32.f32.e4m3.e4m3", count) a_and_b ", p, 1, 1; }"       \
                   : SHUNTER_SUMS_##count(0)                                                         \
                   : "l"(a), "l"(b), "r"(int{accumulate}));                                          \
    } else {                                                                                         \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, " accumulates                                     \
                   ", 0; " SHUNTER_WGMMA(n, "k16.f32.bf16.bf16", count) a_and_b ", p, 1, 1, 0, 0; }" \
                   : SHUNTER_SUMS_##count(0)                                                         \
                   : "l"(a), "l"(b), "r"(int{accumulate}));                                          \
    }                                                                                                \
  }
SHUNTER_DEFINE_WGMMA_SS(8, 4, "%4, %5", "%6")
SHUNTER_DEFINE_WGMMA_SS(32, 16, "%16, %17", "%18")
SHUNTER_DEFINE_WGMMA_SS(64, 32, "%32, %33", "%34")
SHUNTER_DEFINE_WGMMA_SS(128, 64, "%64, %65", "%66")

/// sums (+)= a x b^T in BF16, or a x b if `kNMajor`. `a` is in registers, laid out as for `mma_bf16`.
#define SHUNTER_DEFINE_WGMMA_RS(n, count, a_and_b, n_major, accumulates)                              \
  template <bool kNMajor, bool kAccumulates = true>                                                   \
  __device__ void wgmma_rs(float(&sums)[count], const uint4& a, uint64_t b) {                         \
    asm volatile(                                                                                     \
        SHUNTER_WGMMA(n, "k16.f32.bf16.bf16", count) a_and_b ", " accumulates ", 1, 1, " n_major ";"  \
        : SHUNTER_SUMS_##count(0)                                                                     \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{kNMajor}), "n"(int{kAccumulates})); \
  }
SHUNTER_DEFINE_WGMMA_RS(16, 8, "{%8, %9, %10, %11}, %12", "%13", "%14")
SHUNTER_DEFINE_WGMMA_RS(32, 16, "{%16, %17, %18, %19}, %20", "%21", "%22")
SHUNTER_DEFINE_WGMMA_RS(64, 32, "{%32, %33, %34, %35}, %36", "%37", "%38")
SHUNTER_DEFINE_WGMMA_RS(128, 64, "{%64, %65, %66, %67}, %68", "%69", "%70")

/// Passes a warp's 16 rows through shared memory, so that each is stored as one coalesced 128 bytes.
class RowStaging {
 public:
  /// This lane's place for the pair of elements in columns 8j + 2t and 8j + 2t + 1 of row g + 8 * half.
  template <typename Pair>
  __device__ Pair& pair(int half, int j) {
    const int lane = threadIdx.x % kWarp;
    return reinterpret_cast<Pair*>(rows_[lane / 4 + 8 * half])[4 * j + lane % 4];
  }

  /// Calls write(row, byte, vector) for each 16 bytes.
  __device__ void flush(auto write) {
    const int lane = threadIdx.x % kWarp;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) write(4 * i + lane / 8, lane % 8 * 16, rows_[4 * i + lane / 8][lane % 8]);
    __syncwarp();
  }

 private:
  uint4 rows_[16][8 + 1];  // The padding avoids bank conflicts.
};

}  // namespace shunter::cuda
