#pragma once

#include "device/cuda/numbers.cuh"

namespace shunter::cuda {

/// Word j of lane t becomes word t of lane j, in each four lanes.
__device__ inline uint4 transpose_in_quad(uint4 v) {
  const auto trade = [](uint32_t& first, uint32_t& second, int apart) {
    const bool is_second = (threadIdx.x & apart) != 0;
    const uint32_t got = __shfl_xor_sync(kAllLanes, is_second ? first : second, apart);
    first = is_second ? got : first;
    second = is_second ? second : got;
  };
  trade(v.x, v.y, 1), trade(v.z, v.w, 1);
  trade(v.x, v.z, 2), trade(v.y, v.w, 2);
  return v;
}

}  // namespace shunter::cuda
