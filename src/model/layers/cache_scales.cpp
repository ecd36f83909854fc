#include "model/layers/cache_scales.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace shunter {
namespace {

/// Covers the rounding of weights and activations to 4 or 8 bits, which the bounds leave out.
constexpr double kRoundingMargin = 1.25;

double peak(const std::vector<float>& values, float offset = 0) {
  double largest = 0;
  for (const float value : values) largest = std::max<double>(largest, std::abs(value + offset));
  return largest;
}

/// Before its gains, a norm's result is a vector of length sqrt(hidden) at most. By Cauchy-Schwarz, no row of
/// the projection then gives more than that times the row's own length.
double projection_bound(const Module& projection, int64_t rows, const Module& norm,
                        const DecoderConfig& config) {
  const std::vector<float> gains = norm["weight"].peek(Shape{config.hidden});
  const std::vector<float> weight = projection["weight"].peek(Shape{rows, config.hidden});
  double largest = 0;
  for (size_t first = 0; first < weight.size(); first += gains.size()) {
    double squares = 0;
    for (size_t i = 0; i < gains.size(); ++i) {
      const double product = weight[first + i] * (double{gains[i]} + config.norm_offset);
      squares += product * product;
    }
    largest = std::max(largest, squares);
  }
  return std::sqrt(largest * static_cast<double>(config.hidden));
}

/// The checkpoint's calibrated scale of the keys ("k") or values ("v"), or 1 if it has none. ModelOpt stores
/// it in the projection and compressed-tensors beside it, sometimes one for each head.
double calibrated_scale(const Module& self_attn, const std::string& kind) {
  for (const Module& scale : {self_attn[kind + "_scale"], self_attn[kind + "_proj"][kind + "_scale"]}) {
    const std::vector<float> values = scale.peek();
    for (const float value : values) {
      require<InvalidInput>(std::isfinite(value) && value > 0, scale.path(), " is ", value,
                            ", but an FP8 KV cache needs a finite scale above 0");
    }
    if (!values.empty()) return peak(values);
  }
  return 1;
}

/// A power of two changes only the exponents, so values are rounded as the calibrated scale rounds them.
float scale_for(double bound, double calibrated) {
  // Weights that are not finite fail each request, with any scale.
  if (!std::isnormal(static_cast<float>(bound))) return 1;
  const double least = kRoundingMargin * bound / kFp8Max;
  return static_cast<float>(calibrated * std::exp2(std::ceil(std::log2(least / calibrated))));
}

}  // namespace

double norm_bound(const Module& norm, int64_t size, float offset) {
  return std::sqrt(static_cast<double>(size)) * peak(norm["weight"].peek(Shape{size}), offset);
}

KvScales gqa_cache_scales(const Module& self_attn, const DecoderConfig& config) {
  const AttentionConfig& attention = config.attention;
  const auto projected = [&](const char* name) {
    return projection_bound(self_attn[name], attention.kv_heads * attention.head_dim,
                            self_attn.sibling("input_layernorm"), config);
  };
  // RoPE can turn two channels of a projection into one. A normed head has no more length to give it.
  const double keys = attention.head_norms
                          ? norm_bound(self_attn["k_norm"], attention.head_dim, config.norm_offset)
                          : std::numbers::sqrt2 * projected("k_proj");
  return {.keys = scale_for(keys * std::max(1.0F, config.rope.scale), calibrated_scale(self_attn, "k")),
          .values = scale_for(projected("v_proj"), calibrated_scale(self_attn, "v"))};
}

float latent_cache_scale(const Module& self_attn, double bound) {
  return scale_for(bound, calibrated_scale(self_attn, "k"));
}

}  // namespace shunter
