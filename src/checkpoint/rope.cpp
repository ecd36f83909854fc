#include "checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "checkpoint/compressed_ropes.h"

namespace shunter {
namespace {

constexpr int64_t kMostPositions = int64_t{1} << 24;  // Beyond this a float cannot hold a position.
constexpr double kFullTurn = 2 * std::numbers::pi;

/// RoPE's settings, whether they stand in `rope_parameters` or in `rope_scaling`.
struct Settings {
  const Json& config;
  Json parameters = config["rope_parameters"];
  Json scaling = config["rope_scaling"];
  bool sharpens = true;  // Whether YaRN has an amplitude other than 1 where `attention_factor` is unset.

  Json operator[](const std::string& key) const { return parameters[key].or_else(scaling[key]); }
  [[nodiscard]] bool true_by_default(const std::string& key) const {
    return (*this)[key].boolean_or(parameters.true_by_default(key) && scaling.true_by_default(key));
  }
  /// Looks up a setting that may also stand at the top level of the file.
  [[nodiscard]] Json anywhere(const std::string& key) const { return config[key].or_else((*this)[key]); }
  /// The context that the model was trained on before it was stretched.
  [[nodiscard]] double trained_positions() const {
    const Json original = anywhere("original_max_position_embeddings");
    return static_cast<double>(
        (original ? original : config["max_position_embeddings"]).integer(1, kMostPositions));
  }
};

/// Every scaling moves a frequency some `share` of the way, from 0 to 1, towards frequency / factor.
void interpolate_frequency(float& frequency, double factor, double share) {
  frequency =
      static_cast<float>(std::lerp(double{frequency}, frequency / factor, std::clamp(share, 0.0, 1.0)));
}

void scale_linearly(Rope& rope, const Settings& settings) {
  const double factor = settings["factor"].positive();
  for (float& frequency : rope.frequencies) interpolate_frequency(frequency, factor, 1);
}

/// Channels that turn few times in the trained context slow down fully, and those that turn often not at all.
void scale_like_llama3(Rope& rope, const Settings& settings) {
  const double factor = settings["factor"].positive();
  const double few = settings["low_freq_factor"].positive();
  const double many = settings["high_freq_factor"].positive();
  settings["high_freq_factor"].expect(many > few, "must be above low_freq_factor");
  const double positions = settings.trained_positions();
  for (float& frequency : rope.frequencies) {
    const double turns = positions * frequency / kFullTurn;
    interpolate_frequency(frequency, factor, (many - turns) / (many - few));
  }
}

double yarn_mscale(double factor, double weight) {
  return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
}

double yarn_amplitude(const Settings& settings, double factor) {
  if (!settings.sharpens) return settings["attention_factor"].positive_or(1);
  const Json all_dim = settings["mscale_all_dim"];
  // transformers applies `mscale` only beside that key. Alone it is not looked up, so it is logged.
  const Json mscale = all_dim ? settings["mscale"] : all_dim;
  const Json multiplier = settings["attn_factor"];
  const double derived = multiplier.positive_or(1) * (mscale ? yarn_mscale(factor, mscale.positive()) /
                                                                   yarn_mscale(factor, all_dim.positive())
                                                             : yarn_mscale(factor, 1));
  const double amplitude = settings["attention_factor"].positive_or(derived);
  multiplier.expect(multiplier.positive_or(1) == 1 || std::abs(derived / amplitude - 1) < 1e-4,
                    "that makes the amplitude ", derived, ", and attention_factor is ", amplitude);
  return amplitude;
}

/// Other engines apply these, and transformers does not.
void refuse_variants_of_yarn(const Settings& settings) {
  const Json extrapolation = settings["extrapolation_factor"];
  extrapolation.expect(extrapolation.positive_or(1) == 1, "Shunter supports only 1");
  const Json sharpens = settings["apply_yarn_scaling"];
  sharpens.expect(sharpens.boolean_or(true), "Shunter supports only true: set attention_factor to 1 instead");
}

/// YaRN scales like Llama 3, but the share rises evenly with the channel's number, and attention is
/// sharpened.
void scale_by_yarn(Rope& rope, const Settings& settings, double theta) {
  refuse_variants_of_yarn(settings);
  const double factor = settings["factor"].positive();
  const double positions = settings.trained_positions();
  const auto channels = static_cast<double>(rope.frequencies.size());
  const auto channel_with = [&](double turns) {
    return channels * std::log(positions / (turns * kFullTurn)) / std::log(theta);
  };
  double first = std::max(channel_with(settings["beta_fast"].positive_or(32)), 0.0);
  double last = std::min(channel_with(settings["beta_slow"].positive_or(1)), 2 * channels - 1);
  if (settings.true_by_default("truncate")) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  const double ramp = last == first ? 1e-3 : last - first;
  for (size_t channel = 0; channel < rope.frequencies.size(); ++channel) {
    interpolate_frequency(rope.frequencies[channel], factor, (static_cast<double>(channel) - first) / ramp);
  }
  rope.scale = static_cast<float>(yarn_amplitude(settings, factor));
  // Qwen's instructions add YaRN to a config and leave max_position_embeddings as it was.
  const double stretched = std::min(positions * factor, static_cast<double>(kMostPositions));
  rope.max_positions = std::max(rope.max_positions, static_cast<int64_t>(stretched));
}

double read_theta(const Json& theta, std::optional<double> fallback) {
  if (!theta && fallback) return *fallback;
  theta.expect(theta.positive() > 1, "must be above 1");
  return theta.positive();
}

int64_t read_rotated_channels(const Json& stated, int64_t head_dim, std::optional<double> fallback) {
  const double share = stated.positive_or(fallback.value_or(1));
  stated.expect(fallback || share == 1, "this family rotates every channel of a head");
  const auto channels = static_cast<int64_t>(static_cast<double>(head_dim) * std::min(share, 1.0));
  stated.expect(share <= 1 && channels > 0 && channels % 2 == 0, "must leave an even number of a head's ",
                head_dim, " channels");
  return channels;
}

Rope unscaled_rope(const Json& config, int64_t rotated, double theta) {
  Rope rope{.max_positions = config["max_position_embeddings"].integer(2, kMostPositions)};
  for (int64_t channel = 0; channel < rotated; channel += 2) {
    const double exponent = -static_cast<double>(channel) / static_cast<double>(rotated);
    rope.frequencies.push_back(static_cast<float>(std::pow(theta, exponent)));
  }
  return rope;
}

void refuse_variants_of_rope(const Settings& settings) {
  const Json by_layer_type = settings["full_attention"];
  by_layer_type.expect(!by_layer_type, "Shunter takes one set of RoPE settings for all layers");
  const Json by_position = settings["llama_4_scaling_beta"];
  by_position.expect(!by_position, "Shunter does not scale queries by their position");
}

Rope scaled_rope(const Settings& settings, int64_t rotated, double theta) {
  Rope rope = unscaled_rope(settings.config, rotated, theta);
  const Json type = settings["rope_type"].or_else(settings["type"]);
  const std::string scaling = type || settings["factor"] ? type.string() : "default";
  if (scaling == "linear") {
    scale_linearly(rope, settings);
  } else if (scaling == "llama3") {
    scale_like_llama3(rope, settings);
  } else if (scaling == "yarn") {
    scale_by_yarn(rope, settings, theta);
  } else {
    type.expect(scaling == "default", "Shunter supports only default, linear, llama3 and yarn");
  }
  if (scaling != "default") {
    const double weight = settings["mscale_all_dim"].positive_or(0);
    rope.score_scale = static_cast<float>(std::pow(yarn_mscale(settings["factor"].positive(), weight), 2));
  }
  return rope;
}

/// The publisher counts the rotated channels, and transformers saves their share of a head.
int64_t read_rope_head_dim(const Settings& settings, int64_t head_dim) {
  const Json count = settings.config["qk_rope_head_dim"];
  const Json share = settings.anywhere("partial_rotary_factor");
  const int64_t rotated = share ? read_rotated_channels(share, head_dim, 1) : count.integer(2, head_dim);
  count.expect(rotated % 2 == 0, "must be even");
  count.expect(!count || count.integer(2, head_dim) == rotated, "partial_rotary_factor gives ", rotated);
  return rotated;
}

}  // namespace

Rope read_rope(const Json& config, int64_t head_dim, const RopeDefaults& defaults) {
  const Settings settings{config};
  refuse_variants_of_rope(settings);
  // The axes of multimodal RoPE all have the same position in text, and only dynamic YaRN reads `finetuned`.
  for (const char* spelling : {"rope_parameters", "rope_scaling"})
    config[spelling].pass_over({"mrope_section", "mrope_interleaved", "finetuned"});
  const int64_t rotated =
      read_rotated_channels(settings.anywhere("partial_rotary_factor"), head_dim, defaults.rotated_share);
  return scaled_rope(settings, rotated, read_theta(settings.anywhere("rope_theta"), defaults.theta));
}

CompressedRopes read_compressed_ropes(const Json& config, int64_t head_dim) {
  const Json nested = config["rope_parameters"];
  if (nested["main"] || nested["compress"]) {
    const auto read = [&](const char* name, const char* theta_key) {
      const Settings settings{config, nested[name], nested[name]};
      refuse_variants_of_rope(settings);
      return scaled_rope(settings, read_rope_head_dim(settings, head_dim),
                         read_theta(settings["rope_theta"].or_else(config[theta_key]), {}));
    };
    const Json flat = config["rope_scaling"];
    flat.expect(!flat, "rope_parameters has settings for each kind of layer");
    CompressedRopes ropes{read("main", "rope_theta"), read("compress", "compress_rope_theta")};
    nested["main"]["partial_rotary_factor"].expect(
        ropes.window.frequencies.size() == ropes.compressed.frequencies.size(),
        "all layers must rotate the same channels");
    return ropes;
  }
  const Settings settings{.config = config, .sharpens = false};
  refuse_variants_of_rope(settings);
  const int64_t rotated = read_rope_head_dim(settings, head_dim);
  return {unscaled_rope(config, rotated, read_theta(settings.anywhere("rope_theta"), {})),
          scaled_rope(settings, rotated, read_theta(config["compress_rope_theta"], {}))};
}

}  // namespace shunter
