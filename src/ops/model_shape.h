#pragma once

#include <cstdint>

#include "base/tensor.h"

namespace shunter {

/// The sizes that decide whether a back end can run a model.
struct ModelShape {
  DType activations = DType::kBF16;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t experts = 0;
  int64_t top_k = 0;
  int64_t vocabulary = 0;
  int64_t latent = 0;  // MLA's latent rank. Its `head_dim` is then its rope channels.
  int64_t query_rank = 0;
  int64_t rotated = 0;  // The channels of a head that RoPE turns.
  int64_t indexer_heads = 0;
  int64_t indexer_dim = 0;
  int64_t indexer_top_k = 0;
  int64_t gdn_key_dim = 0;  // Gated DeltaNet's head sizes, if the model has such layers.
  int64_t gdn_value_dim = 0;
  int64_t window = 0;   // The sliding window of compressed attention, if the model has that.
  int64_t streams = 1;  // The residual streams of hyper-connections.
};

}  // namespace shunter
