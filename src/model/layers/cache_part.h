#pragma once

#include "base/tensor.h"
#include "model/weights/shard.h"

namespace shunter {

/// A tensor that a sequence must bring along to go on in another engine. Any run of its heads is contiguous,
/// in a page, a state or a place of a ring.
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
