#pragma once

#include "base/tensor.h"

namespace shunter::cpu {

/// Pair i is channels 2i and 2i + 1 if `kInterleaved`, and otherwise i and i + half of the rope channels.
template <bool kInterleaved>
void rotate(float* values, const Tensor& rotary, int64_t token) {
  const int64_t pairs = rotary.size(1) / 2;
  const float* cosines = rotary.data<float>() + token * rotary.size(1);
  const float* sines = cosines + pairs;
  for (int64_t i = 0; i < pairs; ++i) {
    float* const pair = values + (kInterleaved ? 2 * i : i);
    const int64_t second = kInterleaved ? 1 : pairs;
    const float x = pair[0];
    const float y = pair[second];
    pair[0] = x * cosines[i] - y * sines[i];
    pair[second] = y * cosines[i] + x * sines[i];
  }
}

}  // namespace shunter::cpu
