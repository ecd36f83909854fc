#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/json.h"

namespace shunter {

/// Rotary position embedding, with the config's scaling applied.
struct Rope {
  // The inverse frequencies: one for each pair of rotated channels, in radians a position.
  std::vector<float> frequencies;
  float scale = 1;        // The factor on the cosines and sines.
  float score_scale = 1;  // The factor that `mscale_all_dim` puts on whole scores, in MLA only.
  int64_t max_positions = 0;
};

struct RopeDefaults {
  std::optional<double> theta;
  // The default partial_rotary_factor. It is unset in families that always rotate every channel.
  std::optional<double> rotated_share;
};

/// Reads `rope_parameters`, or the older `rope_theta` with `rope_scaling`.
Rope read_rope(const Json& config, int64_t head_dim, const RopeDefaults& defaults);

}  // namespace shunter
