#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "checkpoint/module_schemes.h"
#include "model/weights/uploader.h"
#include "ops/sampling.h"

namespace shunter {
namespace {

constexpr float kFp8Deviation = 128;  // Uniform values then reach 222, of the 448 that E4M3 can hold.
constexpr float kSpread = 0.1F;       // The deviation of norms and scales, over their mean.
constexpr float kNvFp4Scale = 64;
constexpr float kMxBias = 127;

uint64_t seed_of(const std::string& name) {
  uint64_t seed = 0;
  for (const char letter : name) seed = scramble(seed + static_cast<unsigned char>(letter));
  return seed;
}

class RandomWeights final : public WeightSource {
 public:
  RandomWeights(Storage storage, int64_t layers, DType activations)
      : storage_(std::move(storage)),
        schemes_(storage_.modules),
        layers_(layers),
        activations_(activations) {}

  [[nodiscard]] bool has(const std::string& /*name*/) const override { return false; }

  ResidentType inspect(const Weight& weight) override {
    const auto [format, per_channel] = scheme_of(weight);
    require_whole_groups(weight.pieces.front().name, weight.pieces.front().stored_shape[-1], format);
    ResidentType kept =
        resident_type(weight.role, format, storage_.dtype, activations_, storage_.quantized_inputs);
    kept.per_channel = per_channel;
    return weight.can_be_kept_in(kept) ? kept : ResidentType{.dtype = activations_};
  }

  void fill(const Weight& weight, const Piece& piece, const Matrix& out,
            const Destination& destination) override {
    if (weight.role == Role::kIndices) return fill_indices(weight, piece, out.values, destination.stream);
    if (is_microscaled(out.format())) return fill_microscaled(weight, piece, out, destination);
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
    if (out.row_scales)
      destination.ops.fill_random(
          around(1, {.out = out.row_scales, .seed = seed + 2, .first = piece.from_row}));
  }

 private:
  /// A router is never quantised, and the LM head only if the declaration names it.
  [[nodiscard]] Scheme scheme_of(const Weight& weight) const {
    const std::string& name = weight.pieces.front().name;
    const std::string module = name.substr(0, name.rfind(".weight"));
    if (weight.role == Role::kProjection) return schemes_.find(module).value_or(storage_.other_projections);
    return module.ends_with("lm_head") ? schemes_.find(module).value_or(Scheme{}) : Scheme{};
  }

  /// A row's indices differ from each other, as a token's experts do.
  static void fill_indices(const Weight& weight, const Piece& piece, const Tensor& out, Stream& stream) {
    const uint64_t seed = seed_of(piece.name);
    const int64_t columns = out.size(1);
    std::vector<int32_t> indices(out.shape().elements());
    uint64_t draws = 0;
    for (auto next = indices.begin(); next != indices.end(); ++next) {
      const auto row = next - (next - indices.begin()) % columns;
      do {
        *next = static_cast<int32_t>(random_bits(seed, draws++) % weight.index_limit);
      } while (columns <= weight.index_limit && std::find(row, next, *next) != next);
    }
    stream.copy(out.data(), indices.data(), out.bytes());
  }

  /// All groups have scales of one size. In MXFP4 that leaves the deviation up to a factor of 1.42 from its
  /// aim.
  void fill_microscaled(const Weight& weight, const Piece& piece, const Matrix& out,
                        const Destination& destination) {
    const Format format = out.format();
    const float deviation = deviation_of(weight);
    const float scale = deviation / (is_fp4(format)    ? kRandomFp4Deviation
                                     : is_4bit(format) ? kRandomInt4Deviation
                                                       : kFp8Deviation);
    const float exponent = std::round(std::log2(scale));
    const int64_t per_byte = is_4bit(format) ? 2 : 1;
    const int64_t columns = piece.stored_shape[-1] / per_byte;
    FillRandom values = part(piece, out.values, piece.from_row * columns + piece.from_column / per_byte,
                             columns, seed_of(piece.name));
    values.deviation = deviation / std::exp2(exponent);
    // Random bytes are random pairs in either 4-bit format.
    if (is_4bit(format)) values.out = {out.values.data(), DType::kFP4Pair, out.values.shape()};
    destination.ops.fill_random(values);
    fill_scales(scale_word(format, scale, piece), weight, piece, out, destination);
    if (out.row_scales)
      destination.ops.fill_random({.out = out.row_scales, .mean = scale / kNvFp4Scale, .deviation = 0});
  }

  /// Returns the four bytes of scales that each row has in every tile.
  static std::array<uint8_t, kScaleTileWidth> scale_word(Format format, float scale, const Piece& piece) {
    std::array<uint8_t, kScaleTileWidth> word{};
    if (format == Format::kInt4) {
      // Random codes have a mean of -0.5. With scales of one sign, each layer would amplify what all tokens
      // have in common, until they chose the same experts.
      const float first = piece.from_column / group_size(format) % 2 == 0 ? scale : -scale;
      convert(std::array{first, -first}.data(), DType::kF32, word.data(), DType::kBF16, 2);
    } else if (format == Format::kNvFp4) {
      convert(&kNvFp4Scale, DType::kF32, word.data(), DType::kFP8, 1);
      word.fill(word[0]);
    } else {
      word.fill(static_cast<uint8_t>(kMxBias + std::round(std::log2(scale))));
    }
    return word;
  }

  void fill_scales(const std::array<uint8_t, kScaleTileWidth>& word, const Weight& weight, const Piece& piece,
                   const Matrix& out, const Destination& destination) {
    const Shape shape{out.values.size(0), scale_byte(out.format(), out.columns())};
    if (weight.row_in_band(piece) == 0 && shape.elements() == out.scales.bytes()) {
      // Each format's word is also a normal float, which the op writes unchanged.
      const Tensor words(out.scales.data(), DType::kF32, {shape.elements() / kScaleTileWidth});
      return destination.ops.fill_random({.out = words, .mean = std::bit_cast<float>(word), .deviation = 0});
    }
    // These rows fill their tiles only in part, and the rest must stay zero.
    std::vector<uint8_t> codes(shape.elements());
    for (int64_t i = 0; i < shape.elements(); ++i) codes[i] = word.at(i % shape[1] % kScaleTileWidth);
    tiler_.write(
        {codes.data(), DType::kU8, shape}, weight, piece, 0, out.scales,
        [&](void* to, const void* from, int64_t bytes) { destination.stream.copy(to, from, bytes); });
  }

  /// Fills `out` as the part, from element `first` on, of a stored matrix that is `columns` wide.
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
    if (weight.role == Role::kBias) return 0;  // A nonzero bias would make the router favour some experts.
    if (weight.role == Role::kEmbedding) return std::sqrt(static_cast<float>(layers_));
    return 1 / std::sqrt(static_cast<float>(weight.pieces.front().stored_shape[-1]));
  }

  Storage storage_;
  ModuleSchemes schemes_;
  int64_t layers_;
  DType activations_;
  ScaleTiler tiler_;
};

}  // namespace

std::unique_ptr<WeightSource> random_weights(const Storage& storage, int64_t layers, DType activations) {
  return std::make_unique<RandomWeights>(storage, layers, activations);
}

}  // namespace shunter
