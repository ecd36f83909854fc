#pragma once

#include <type_traits>

#include "device/cuda/numbers.cuh"
#include "ops/batch.h"

// Kernels that touch a cache are compiled for each size of head and each type of element.
namespace shunter::cuda {

template <typename Element>
inline constexpr bool kIsFp8 = std::is_same_v<Element, Fp8>;

/// Calls body<kHeadDim, Element>().
template <typename Body>
void with_format_of(const KvCache& cache, Body body) {
  const auto with_head_dim = [&]<int kHeadDim>() {
    if (cache.keys.dtype() == DType::kFP8) return body.template operator()<kHeadDim, Fp8>();
    body.template operator()<kHeadDim, Bf16>();
  };
  if (cache.keys.size(3) == 64) return with_head_dim.template operator()<64>();
  if (cache.keys.size(3) == 128) return with_head_dim.template operator()<128>();
  with_head_dim.template operator()<256>();
}

}  // namespace shunter::cuda
