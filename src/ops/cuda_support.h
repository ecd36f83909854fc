#pragma once

#include "base/check.h"
#include "ops/cuda_limits.h"
#include "ops/model_shape.h"

// Whether the CUDA kernels can run a model. The planner asks too, also in a build without CUDA.
namespace shunter::cuda {

inline void require_at_most(const char* what, int64_t value, int64_t limit) {
  require<InvalidInput>(value <= limit, "the CUDA back end takes ", what, " of at most ", limit,
                        ", but this model has ", value, "; use --device cpu");
}

inline void require_within_limits(const ModelShape& shape) {
  require<InvalidInput>(shape.activations == DType::kBF16, "the CUDA back end computes in BF16, not ",
                        shape.activations, "; use --dtype bfloat16 or --device cpu");
  require<InvalidInput>(shape.latent == 0 || (shape.latent == kMlaLatentDim && shape.head_dim == kMlaRopeDim),
                        "the CUDA back end takes latents of ", kMlaLatentDim, " + ", kMlaRopeDim,
                        " channels, but this model has ", shape.latent, " + ", shape.head_dim,
                        "; use --device cpu");
  const bool has_window = shape.window > 0;
  require<InvalidInput>(!has_window || (shape.head_dim == kWindowHeadDim && shape.rotated == kMlaRopeDim),
                        "the CUDA back end takes compressed attention with a head_dim of ", kWindowHeadDim,
                        " and a qk_rope_head_dim of ", kMlaRopeDim, ", but this model has ", shape.head_dim,
                        " and ", shape.rotated, "; use --device cpu");
  require<InvalidInput>(has_window || shape.head_dim == 64 || shape.head_dim == 128 || shape.head_dim == 256,
                        "the CUDA back end takes a head_dim of 64, 128 or 256, but this model has ",
                        shape.head_dim, "; use --device cpu");
  require<InvalidInput>(shape.rotated % 16 == 0,
                        "the CUDA back end rotates a multiple of 16 channels, but this model rotates ",
                        shape.rotated, "; use --device cpu");
  for (const int64_t size : {shape.gdn_key_dim, shape.gdn_value_dim}) {
    require<InvalidInput>(size == 0 || size == kGdnHeadDim,
                          "the CUDA back end takes linear-attention heads of ", kGdnHeadDim,
                          " channels, but this model has ", size, "; use --device cpu");
  }
  require<InvalidInput>(shape.streams == 1 || shape.streams == kHyperStreams,
                        "the CUDA back end takes an hc_mult of ", kHyperStreams, ", but this model has ",
                        shape.streams, "; use --device cpu");
  require<InvalidInput>(shape.hidden % 16 == 0, "the hidden size must be a multiple of 16, but is ",
                        shape.hidden);
  require_at_most("a hidden size", shape.hidden, kMaxHidden);
  if (shape.latent == 0 && !has_window) {
    require_at_most("a ratio of heads to KV heads", shape.heads / shape.kv_heads, kMaxHeadsPerKvHead);
  } else {
    require_at_most("a number of heads", shape.heads, kMaxExperts);
    require_at_most("a q_lora_rank", shape.query_rank, kMaxQueryRank);
  }
  require<InvalidInput>(
      shape.indexer_top_k == 0 ||
          (shape.indexer_dim == kIndexerDim && (shape.indexer_heads == 32 || shape.indexer_heads == 64)),
      "the CUDA back end takes an index_n_heads of 32 or 64 and an index_head_dim of ", kIndexerDim,
      ", but this model has ", shape.indexer_heads, " and ", shape.indexer_dim, "; use --device cpu");
  require_at_most("an index_topk", shape.indexer_top_k, kMaxIndexerTopK);
  require_at_most("an expert count", shape.experts, kMaxExperts);
  require_at_most("a top-k", shape.top_k, kMaxTopK);
  require_at_most("a vocabulary", shape.vocabulary, kMaxVocabulary);
}

}  // namespace shunter::cuda
