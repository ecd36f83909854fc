#pragma once

#include <cstdint>

namespace shunter::cuda {

/// A stage and its phase. It avoids `Pipeline`'s division, for loops that are one warp's serial chain.
template <int kStages>
struct PipelineState {
  uint32_t stage = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    parity ^= stage == kStages - 1;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
};

}  // namespace shunter::cuda
