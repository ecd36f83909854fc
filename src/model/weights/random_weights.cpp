#include <cmath>

#include "model/weights/weight_plan.h"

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
    if (quantized && weight.cuts_scale_blocks()) return activations_;
    return kept_type(weight.role, quantized ? DType::kFP8 : storage_.dtype, activations_);
  }

  void fill(const Weight& weight, const Piece& piece, const Matrix& out,
            const Destination& destination) override {
    const int64_t columns = piece.stored_shape[-1];
    const uint64_t seed = seed_of(piece.name);
    FillRandom values = part(piece, out.values, piece.from_row * columns + piece.from_column, columns, seed);
    values.deviation = out.scales ? kFp8Deviation : deviation_of(weight);
    destination.ops.fill_random(weight.role == Role::kNorm ? around(weight.multiplier, values) : values);
    if (!out.scales) return;
    const int64_t blocks = ceil_div(columns, kScaleBlock);
    const int64_t first =
        scale_row(piece.stored_shape, piece.from_row) * blocks + piece.from_column / kScaleBlock;
    destination.ops.fill_random(
        around(deviation_of(weight) / kFp8Deviation, part(piece, out.scales, first, blocks, seed + 1)));
  }

 private:
  /// `out` stands for the part, from element `first` on, of a matrix with so many `columns`.
  static FillRandom part(const Piece& piece, const Tensor& out, int64_t first, int64_t columns,
                         uint64_t seed) {
    const int64_t step = piece.transposed ? columns : 1;
    const int64_t row_step = piece.transposed ? 1 : columns;
    return {.out = out, .seed = seed, .first = first, .gap = row_step - step * out.size(1), .step = step};
  }

  static FillRandom around(float mean, FillRandom fill) {
    fill.mean = mean;
    fill.deviation = kSpread * mean;
    return fill;
  }

  /// Projections keep the size of their input. The embedding weighs as much as all the layers' updates:
  /// otherwise attention averages a sequence's tokens into one vector, and they all pick the same experts.
  [[nodiscard]] float deviation_of(const Weight& weight) const {
    if (weight.role == Role::kBias) return 0;  // Any other would give routing favourites.
    if (weight.role == Role::kEmbedding) return std::sqrt(static_cast<float>(layers_));
    return 1 / std::sqrt(static_cast<float>(weight.pieces.front().stored_shape[-1]));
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
