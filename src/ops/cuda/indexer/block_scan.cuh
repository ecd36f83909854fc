#pragma once

#include "device/cuda/numbers.cuh"

namespace shunter::cuda {

/// Returns the inclusive prefix sum over a block's threads, and the sum over all in `total`. The block must
/// pass a barrier before `warp_sums` is used again.
template <int kWarps, typename T>
__device__ T block_running_sum(T value, T (&warp_sums)[kWarps], T& total) {
  const int lane = threadIdx.x % kWarp;
  const auto over_lanes = [lane](T sum, int lanes) {
#pragma unroll
    for (int distance = 1; distance < lanes; distance *= 2) {
      const T below = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += below;
    }
    return sum;
  };
  value = over_lanes(value, kWarp);
  if (lane == kWarp - 1) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  const T own = warp_sums[lane % kWarps];
  const T up_to = over_lanes(own, kWarps);
  total = __shfl_sync(kAllLanes, up_to, kWarps - 1);
  return value + __shfl_sync(kAllLanes, up_to - own, threadIdx.x / kWarp);
}

}  // namespace shunter::cuda
