#pragma once

#include "model/layers/decoder.h"

// DeepSeek-V4's layers but for their attention: the hyper-connections, the experts and the MTP layer.
namespace shunter {

/// Fills in the config's `experts`, `hyper` and `names`.
void read_v4_feed_forward(const Json& json, DecoderConfig& config);

/// V4's tensor names have no `model.` prefix, and its MTP layers are `mtp.N`. The first makes every draft.
Tree v4_tree(Tree tree, const Json& json);

std::unique_ptr<Block> v4_feed_forward(const Module& ffn, const DecoderConfig& config, int64_t index);

}  // namespace shunter
