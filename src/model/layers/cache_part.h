#pragma once

#include "base/tensor.h"
#include "model/weights/shard.h"

namespace shunter {

/// A tensor that a KV transfer copies for a sequence. Within one page, state or ring entry, any run of its
/// heads is contiguous.
struct CachePart {
  enum class Kind : uint8_t {
    kPages,  // [pages, heads, ...]
    kState,  // [slots, heads, ...]
    kRing,   // [slots, ring, heads * channels]: the last kConvWidth - 1 positions, with p at p % ring
  };

  Kind kind;
  Tensor tensor;
  Share heads;
  int64_t layer = 0;  // The stack fills it in.
};

}  // namespace shunter
