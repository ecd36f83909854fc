#pragma once

#include "ops/cuda/attention/sm90_attention.cuh"

// What the Hopper kernels for dense and for sparse attention to latents share: a ring of stages, each with 64
// rows of 512 + 64 channels, and the WGMMA operands in them.
namespace shunter::cuda::latent_tiles {

inline constexpr int kStageRows = 64;
inline constexpr int kSubtileBytes = kStageRows * kTileRowBytes;  // 64 channels of each row.
inline constexpr int kSubtileSteps = kTileRowBytes / kWgmmaBytes;
inline constexpr int kLatentSubtiles = kMlaLatentDim / 64;
inline constexpr int kLatentBytes = kLatentSubtiles * kSubtileBytes;
inline constexpr int kStages = 3;

/// A task's queries, and then each tile of its keys, go through the stages.
struct Stage {
  uint8_t latent[kLatentBytes];
  uint8_t rope[kSubtileBytes];  // Once the keys have been scored, this holds their probabilities.
};

/// A warp's place in the ring of stages.
struct Cursor {
  uint32_t stage = 0;
  uint32_t parity = 0;

  /// It alternates from one stage to the next.
  __device__ uint32_t turn() const { return (stage + parity) % 2; }
  __device__ uint32_t last_stage() const { return stage == 0 ? kStages - 1 : stage - 1; }
  __device__ uint32_t next_stage() const { return stage == kStages - 1 ? 0 : stage + 1; }
  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
  __device__ void wait(Mbarrier (&barriers)[kStages], const auto& arguments) const {
    barriers[stage].wait(parity, arguments.abort_flag);
  }
};

/// The thread's number in its warpgroup. Each call reads it afresh, or the compiler would compute every
/// address that depends on it ahead of the loops, and spill them.
__device__ inline int thread() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index % kWarpgroup;
}
__device__ inline int lane() { return thread() % kWarp; }
/// One of a thread's two rows of accumulators.
__device__ inline int row_of(int which) { return thread() / kWarp * 16 + lane() / 4 + 8 * which; }

/// Where a lane points `ldmatrix` or `stmatrix` for 16 channels of its warp's 16 rows of a subtile.
__device__ inline uint32_t operand_address(const uint8_t* subtile, int step) {
  return shared_address(subtile) + (swizzled(thread() / kWarp * 16 + lane() % 16, lane() / 16) ^ step * 32);
}

__device__ inline void stmatrix(uint32_t row_address, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

/// The WGMMA descriptor of 16 channels that are not swizzled: each eight are a column of vectors.
__device__ inline uint64_t descriptor_of(const uint4 (&columns)[2][kStageRows]) {
  constexpr uint64_t kEightRowsApart = 8;  // Distances are in vectors.
  return kEightRowsApart << 32 | kStageRows << 16 | (shared_address(columns) & 0x3FFFFU) >> 4;
}

/// sums += a x b for 256 columns, with both operands in shared memory.
__device__ inline void wgmma_ss_n_major(float (&sums)[128], uint64_t a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" SHUNTER_NAMES_64
      ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
      ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
      ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
      ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
      "}, %128, %129, 1, 1, 1, 0, 1;"
      : SHUNTER_SUMS_64(0), SHUNTER_SUMS_64(64)
      : "l"(a), "l"(b));
}

}  // namespace shunter::cuda::latent_tiles
