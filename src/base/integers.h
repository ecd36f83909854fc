#pragma once

#include <cstdint>

// Marks code that is written once and compiled for both the host and the GPU.
#ifdef __CUDACC__
#define SHUNTER_HOST_DEVICE __host__ __device__
#else
#define SHUNTER_HOST_DEVICE
#endif

namespace shunter {

template <typename A, typename B>
SHUNTER_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename A, typename B>
SHUNTER_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace shunter
