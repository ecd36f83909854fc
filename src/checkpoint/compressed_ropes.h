#pragma once

#include "checkpoint/rope.h"

namespace shunter {

/// DeepSeek-V4 has one RoPE for the layers with only a window, and another for those that also compress.
struct CompressedRopes {
  Rope window;
  Rope compressed;
};

/// As published, `rope_scaling` applies to the compressed layers alone, and leaves the amplitude at 1.
/// transformers saves both, as `main` and `compress` in `rope_parameters`.
CompressedRopes read_compressed_ropes(const Json& config, int64_t head_dim);

}  // namespace shunter
