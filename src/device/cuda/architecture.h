#pragma once

#include <cstdint>

namespace shunter::cuda {

/// The values are those of __CUDA_ARCH__.
enum class Architecture : uint16_t { kHopper = 900, kBlackwell = 1000 };

}  // namespace shunter::cuda
