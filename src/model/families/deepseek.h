#pragma once

#include "model/families/families.h"

// What DeepSeek-V3 shares with the families that add sparse attention to it.
namespace shunter {

/// Reads all but which layers are dense. `defaults` needs no head size.
DecoderConfig read_deepseek_config(const Json& json, Defaults defaults = {});

/// What sets a layer apart, by its index. The MTP layer's is the number of ordinary layers.
struct DeepseekLayers {
  std::function<bool(int64_t index)> is_dense;
  std::function<bool(int64_t index)> has_indexer = [](int64_t /*index*/) { return false; };
};

Decoder deepseek_decoder(const Json& json, const Tree& tree, DecoderConfig config,
                         const DeepseekLayers& layers);

}  // namespace shunter
