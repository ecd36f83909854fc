#pragma once

#include "device/cuda/numbers.cuh"
#include "ops/cuda/ptx/tma_descriptor.h"

// TMA and cp.async loads into shared memory, and the mbarriers between producer and consumer warps.
namespace shunter::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Whole warps call it. ptxas cannot see through the shuffle, so it keeps the value in a register. It would
/// otherwise recompute addresses in each iteration of a loop, from special registers that are slow to read.
__device__ inline uint32_t keep_in_register(uint32_t value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % kWarp);
}

/// Broadcasts lane 0's value, so that the compiler knows it to be uniform in the warp.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int warpgroup_index() { return uniform(threadIdx.x / kWarpgroup); }

/// True in one lane of the warp, which calls it together.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Synchronises `kThreads` threads on a named barrier. Barrier 0 is that of `__syncthreads`.
template <int kThreads>
__device__ void named_barrier_sync(uint32_t id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Orders this thread's ordinary shared-memory accesses with those of TMA and WGMMA.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

class Mbarrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  /// Arrives, and holds the phase open until `tma_load` has delivered this many bytes.
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's `cp_async` calls so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  /// Gives up at the deadline and sets `abort_flag`, after which every wait that has to spin gives up too.
  __device__ void wait(uint32_t parity, volatile int* abort_flag) {
    constexpr uint32_t kDeadlineMs = 20'000;  // This allows for a debugger's or a sanitizer's slowdown.
    if (has_passed(parity)) return;
    const uint32_t start = milliseconds();
    while (!has_passed(parity)) {
      const uint32_t waited = milliseconds() - start;
      if (waited < 2) continue;  // The flag is in host memory: too slow to read on an ordinary wait.
      if (waited > kDeadlineMs) *abort_flag = 1;
      if (*abort_flag != 0) return;
    }
  }

  /// Whether the first phase has completed. It does not wait.
  __device__ bool has_completed() {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(shared_address(this))
        : "memory");
    return passed != 0;
  }

 private:
  __device__ bool has_passed(uint32_t parity) {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return passed != 0;
  }

  __device__ static uint32_t milliseconds() {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return static_cast<uint32_t>(nanoseconds >> 20);
  }

  uint64_t state_;
};

/// The mbarriers of a multi-stage pipeline. Producers and consumers each count their iterations from 0.
template <int kStages>
class Pipeline {
 public:
  __device__ void init(int producer_arrivals, int consumer_warps) {
    for (Mbarrier& barrier : full_) barrier.init(producer_arrivals);
    for (Mbarrier& barrier : empty_) barrier.init(consumer_warps * kWarp);
    fence_proxy_async();
  }

  __device__ static uint32_t stage(uint32_t iter) { return iter % kStages; }

  /// Waits until the iteration's stage is empty, and returns the mbarrier that its loads must signal.
  __device__ Mbarrier& producer_acquire(uint32_t iter, volatile int* abort_flag) {
    empty_[stage(iter)].wait((iter / kStages & 1) ^ 1, abort_flag);
    return full_[stage(iter)];
  }

  __device__ void consumer_wait(uint32_t iter, volatile int* abort_flag) {
    full_[stage(iter)].wait(iter / kStages & 1, abort_flag);
  }

  /// Every consumer thread arrives. One lane a warp is a little faster, but racecheck cannot follow that.
  __device__ void consumer_release(uint32_t iter) { empty_[stage(iter)].arrive(); }

 private:
  Mbarrier full_[kStages];
  Mbarrier empty_[kStages];
};

/// An L2 policy for what is read once. Long runs of weights then arrive up to 20% faster.
__device__ inline uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline uint64_t evict_normally() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

struct TileOrigin {
  int byte;
  int row;
  int matrix;
};

/// `map` is a __grid_constant__ parameter, and `tile` is aligned to 1,024 bytes.
__device__ inline void tma_load(void* tile, const CUtensorMap& map, TileOrigin from, Mbarrier& barrier,
                                uint64_t policy = evict_normally()) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(tile)),
      "l"(&map), "r"(from.byte), "r"(from.row), "r"(from.matrix), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

__device__ inline void prefetch_tma_descriptor(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// The addresses and the size are multiples of 16.
__device__ inline void tma_load_1d(void* to, const void* from, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Loads four 8 x 8 matrices, one a word. Lanes 8m to 8m + 7 give the addresses of matrix m's rows. A lane
// gets columns 2t and 2t + 1 of row lane / 4, where t = lane % 4, of each matrix or of its transpose.
template <bool kTransposed = false>
__device__ uint4 ldmatrix(uint32_t row_address) {
  uint4 v;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row_address)
                 : "memory");
  }
  return v;
}

/// Where the 16-byte chunk of a row lies in a tile.
__device__ inline int swizzled(int row, int chunk) { return row * kTileRowBytes + (chunk ^ (row % 8)) * 16; }

/// Copies from[index], or writes zeros if `valid` is false. The address is formed here, in one instruction,
/// because the compiler would rather keep a 64-bit pointer for each call than a 32-bit index.
__device__ inline void cp_async(uint32_t to, const uint4* from, uint32_t index, bool valid) {
  asm volatile(
      "{ .reg .u64 at; mad.wide.u32 at, %2, 16, %1; cp.async.cg.shared.global [%0], [at], 16, %3; }" ::"r"(
          to),
      "l"(from), "r"(index), "r"(valid ? 16 : 0)
      : "memory");
}

__device__ inline void cp_async(uint32_t to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace shunter::cuda
