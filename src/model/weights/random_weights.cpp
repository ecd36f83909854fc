#include <cmath>

#include "model/weights/weight_source.h"

namespace shunter {
namespace {

constexpr float kFp8Deviation = 128;  // Uniform values then reach 222, of the 448 that E4M3 can hold.
constexpr float kSpread = 0.1F;       // Of norms and scales, as a share of their mean.

uint64_t seed_of(const std::string& name) {
  uint64_t seed = 0;
  for (const char letter : name) seed = scramble(seed + static_cast<unsigned char>(letter));
  return seed;
}

class RandomWeights final : public WeightSource {
 public:
  RandomWeights(const Storage& storage, int64_t layers, DType activations)
      : storage_(storage), layers_(layers), activations_(activations) {}

  [[nodiscard]] bool has(const std::string& /*name*/) const override { return false; }
  void require_all_used() const override {}

  DType inspect(const Weight& weight) override {
    const bool quantized = storage_.block_fp8 && weight.role == Role::kProjection;
    return kept_type(weight.role, quantized ? DType::kFP8 : storage_.dtype, activations_);
  }

  void fill(const Weight& weight, const Matrix& out, const Destination& destination) override {
    Ops& ops = destination.ops;
    const Piece& first = weight.pieces.front();
    const uint64_t seed = scramble(seed_of(first.name) + first.from_row);
    if (weight.role == Role::kNorm) {
      ops.fill_random(around(weight.multiplier, out.values, seed));
    } else if (out.scales) {
      ops.fill_random({.out = out.values, .seed = seed, .deviation = kFp8Deviation});
      ops.fill_random(around(deviation_of(weight) / kFp8Deviation, out.scales, seed + 1));
    } else {
      ops.fill_random({.out = out.values, .seed = seed, .deviation = deviation_of(weight)});
    }
  }

 private:
  static FillRandom around(float mean, const Tensor& out, uint64_t seed) {
    return {.out = out, .seed = seed, .mean = mean, .deviation = kSpread * mean};
  }

  /// Projections keep the size of their input. The embedding weighs as much as all the layers' updates:
  /// otherwise attention averages a sequence's tokens into one vector, and they all pick the same experts.
  [[nodiscard]] float deviation_of(const Weight& weight) const {
    if (weight.role == Role::kEmbedding) return std::sqrt(static_cast<float>(layers_));
    return 1 / std::sqrt(static_cast<float>(weight.shape[-1]));
  }

  Storage storage_;
  int64_t layers_;
  DType activations_;
};

}  // namespace

std::unique_ptr<WeightSource> random_weights(const Storage& storage, int64_t layers, DType activations) {
  return std::make_unique<RandomWeights>(storage, layers, activations);
}

}  // namespace shunter
