#pragma once

// The architectures that SHUNTER_CUDA_ARCHITECTURES chose. The `sm90_*` or `sm100_*` files of one that it
// left out are not linked, so every call into them stands under `if constexpr`.
namespace shunter::cuda {

#ifdef SHUNTER_SM90
inline constexpr bool kBuiltForHopper = true;
#else
inline constexpr bool kBuiltForHopper = false;
#endif

#ifdef SHUNTER_SM100
inline constexpr bool kBuiltForBlackwell = true;
#else
inline constexpr bool kBuiltForBlackwell = false;
#endif

}  // namespace shunter::cuda
