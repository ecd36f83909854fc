#pragma once

#include <vector>

#include "checkpoint/compressed_ropes.h"
#include "checkpoint/config.h"

namespace shunter {

struct V4Config {
  DecoderConfig decoder;
  std::vector<int> ratios;  // Each layer's ratio of tokens to compressed entries, and then the MTP layer's.
  CompressedRopes ropes;
};

/// Reads DeepSeek-V4's config.json, as its publisher or transformers writes it.
V4Config read_v4_config(const Json& json);

}  // namespace shunter
