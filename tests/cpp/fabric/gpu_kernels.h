#pragma once

#include <cstdint>

#include "base/integers.h"
#include "device/device.h"

namespace shunter::transfer {

SHUNTER_HOST_DEVICE constexpr uint32_t word_of(uint32_t layer, uint32_t index) {
  return (layer + 1) * 0x9e3779b9U + index;
}

/// Fills layer number `*progress` of `cache` with `word_of`, and then adds one to `*progress`.
void compute_next_layer(Stream& stream, uint32_t* cache, int layer_words, uint32_t* progress);

enum WaitState : uint32_t { kWaiting = 1, kReleased, kGaveUp };

struct Wait {
  const uint32_t* flag;
  double seconds;
  uint32_t* state;  ///< The kernel writes a WaitState here.
  const uint32_t* from;
  uint32_t* to;
  int words;
};

/// One kernel that spins until `*flag` is set, and then copies what it sees at `from`.
void copy_once_released(Stream& stream, const Wait& wait);

}  // namespace shunter::transfer
