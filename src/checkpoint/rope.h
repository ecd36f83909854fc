#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/json.h"

namespace shunter {

/// Rotary position embedding, with the config's scaling applied.
struct Rope {
  std::vector<float> frequencies;  // One for each pair of rotated channels, in radians a position.
  float scale = 1;                 // Of the cosines and sines.
  float score_scale = 1;           // What `mscale_all_dim` does to whole scores, in latent attention only.
  int64_t max_positions = 0;
};

struct RopeDefaults {
  std::optional<double> theta;
  std::optional<double> rotated_share;  // Of a head's channels. Unset in families that always rotate all.
};

/// Reads `rope_parameters`, or the older `rope_theta` with `rope_scaling`.
Rope read_rope(const Json& config, int64_t head_dim, const RopeDefaults& defaults);

}  // namespace shunter
