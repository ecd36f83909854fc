#pragma once

#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "ops/gdn.h"

// The gated delta rule in plain double arithmetic.
namespace shunter::test {

struct GdnHeads {
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim = 128;
  int64_t value_dim = 128;

  [[nodiscard]] int64_t key_width() const { return key_heads * key_dim; }
  [[nodiscard]] int64_t value_width() const { return value_heads * value_dim; }
  [[nodiscard]] int64_t channels() const { return 2 * key_width() + value_width(); }
  [[nodiscard]] int64_t matrix() const { return value_dim * key_dim; }
};

/// One sequence's recurrent and conv state.
struct GdnReferenceState {
  std::vector<double> matrices;  // [Hv, Dv, Dk]
  std::vector<float> inputs;     // [kConvWidth - 1, C], the oldest first
};

struct GdnToken {
  const float* inputs;  // [C]
  const float* gates;
  const float* b;
  const float* a;
};

struct GdnOutput {
  double value;
  double scale;  // What it would typically be if no terms of S q cancelled. Errors go with this.
};

inline double root_mean_square(const double* values, int64_t count) {
  return std::sqrt(std::inner_product(values, values + count, values, 0.0) / static_cast<double>(count));
}

struct GdnReference {
  GdnHeads heads;
  std::vector<float> conv_weight;
  std::vector<float> a_log;
  std::vector<float> dt_bias;
  std::vector<float> norm;
  float epsilon;

  [[nodiscard]] GdnReferenceState blank() const {
    return {std::vector<double>(heads.value_heads * heads.matrix()),
            std::vector<float>((kConvWidth - 1) * heads.channels())};
  }

  std::vector<GdnOutput> absorb(GdnReferenceState& memory, const GdnToken& token) const {
    const std::vector<double> convolved = convolve(memory, token.inputs);
    const auto [key_heads, value_heads, key_dim, value_dim] = heads;
    std::vector<GdnOutput> outputs;
    for (int64_t head = 0; head < value_heads; ++head) {
      const double* query = &convolved[head / (value_heads / key_heads) * key_dim];
      const double* key = query + heads.key_width();
      const double* value = &convolved[2 * heads.key_width() + head * value_dim];
      const double decay = std::exp(-std::exp(double{a_log[head]}) *
                                    std::log1p(std::exp(double{token.a[head]} + dt_bias[head])));
      std::vector<double> readout(value_dim);
      std::vector<double> row_sizes(value_dim);
      for (int64_t i = 0; i < value_dim; ++i) {
        double* const row = &memory.matrices[head * heads.matrix() + i * key_dim];
        const double known = decay * std::inner_product(row, row + key_dim, key, 0.0);
        const double delta = sigmoid(token.b[head]) * (value[i] - known);
        double sum = 0;
        double squares = 0;
        for (int64_t j = 0; j < key_dim; ++j) {
          row[j] = decay * row[j] + delta * key[j];
          sum += row[j] * query[j];
          squares += row[j] * row[j];
        }
        readout[i] = sum / std::sqrt(key_dim);
        row_sizes[i] = std::sqrt(squares) / static_cast<double>(key_dim);
      }
      const double rms = std::hypot(root_mean_square(readout.data(), value_dim), std::sqrt(epsilon));
      const double usual_size = root_mean_square(row_sizes.data(), value_dim);
      for (int64_t i = 0; i < value_dim; ++i) {
        const double factor = norm[i] * silu(token.gates[head * value_dim + i]) / rms;
        outputs.push_back(
            {factor * readout[i], std::abs(factor) * (std::abs(readout[i]) + row_sizes[i] + usual_size)});
      }
    }
    return outputs;
  }

 private:
  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
  static double silu(double x) { return x * sigmoid(x); }

  /// Queries and keys come out with a length of 1.
  std::vector<double> convolve(GdnReferenceState& memory, const float* inputs) const {
    const int64_t channels = heads.channels();
    memory.inputs.insert(memory.inputs.end(), inputs, inputs + channels);
    std::vector<double> convolved(channels);
    for (int64_t c = 0; c < channels; ++c) {
      for (int tap = 0; tap < kConvWidth; ++tap)
        convolved[c] += double{conv_weight[c * kConvWidth + tap]} * memory.inputs[tap * channels + c];
      convolved[c] = silu(convolved[c]);
    }
    memory.inputs.erase(memory.inputs.begin(), memory.inputs.begin() + channels);
    for (int64_t head = 0; head < 2 * heads.key_heads; ++head) {
      const std::span run(&convolved[head * heads.key_dim], heads.key_dim);
      const double length = std::sqrt(std::inner_product(run.begin(), run.end(), run.begin(), 1e-6));
      for (double& element : run) element /= length;
    }
    return convolved;
  }
};

}  // namespace shunter::test
