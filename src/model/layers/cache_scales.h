#pragma once

#include "checkpoint/config.h"
#include "model/weights/module.h"

// An FP8 KV cache holds each value divided by its layer's scale. The scale comes from a bound on what the
// layer's weights can produce, so no input saturates the cache. The bound covers all heads, so every rank and
// every layout finds the same scale. All of these return 1 unless the model is loading for an FP8 cache.
namespace shunter {

struct KvScales {
  float keys = 1;
  float values = 1;
};

/// `self_attn` is a grouped-query attention module.
KvScales gqa_cache_scales(const Module& self_attn, const DecoderConfig& config);

/// The largest magnitude in the result of this RMS norm, or 0 if the model is not loading for an FP8 cache.
double norm_bound(const Module& norm, int64_t size, float offset = 0);
/// The scale of a cache whose keys are also its values, and are at most `bound` in magnitude.
float latent_cache_scale(const Module& self_attn, double bound);

}  // namespace shunter
