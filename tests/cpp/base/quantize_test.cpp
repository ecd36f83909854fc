#include "base/quantize.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "shunter/error.h"

// Every code and rounding boundary is compared with ml_dtypes in the Python tests.
namespace shunter {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Quantize : public testing::TestWithParam<Format> {
 protected:
  static constexpr int64_t kRows = 200;
  static constexpr int64_t kColumns = 288;

  Quantize() {
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 0.02F);
    for (float& value : values_) value = normal(random);
    global_scale_ = global_scale_for(peak_of(weights_, {}));
  }

  Quantized quantized(const Tensor& part, const Origin& origin, std::optional<uint64_t> seed) {
    Quantized out = Quantized::in(storage_, GetParam(), part.size(0), part.size(1));
    out.global_scale = global_scale_;
    quantize(part, origin, out, seed);
    return out;
  }

  static std::vector<float> decoded(const Quantized& matrix, const Shape& shape, int64_t row = 0,
                                    int64_t column = 0) {
    std::vector<float> out(shape.elements());
    decode(matrix, {out.data(), DType::kF32, shape}, row, column);
    return out;
  }

  std::vector<float> round_trip(std::string_view name, std::optional<uint64_t> seed) {
    return decoded(quantized(weights_, {name}, seed), weights_.shape());
  }

  template <typename T>
  [[nodiscard]] double relative_error(const std::vector<T>& values) const {
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      error += std::pow(values[i] - values_[i], 2);
      norm += std::pow(values_[i], 2);
    }
    return std::sqrt(error / norm);
  }

  std::vector<float> values_ = std::vector<float>(kRows * kColumns);
  Tensor weights_{values_.data(), DType::kF32, {kRows, kColumns}};
  float global_scale_;
  std::vector<char> storage_;
};

TEST_P(Quantize, LosesWhatItsBitsMust) {
  const double typical = is_fp4(GetParam()) ? 0.105 : is_4bit(GetParam()) ? 0.093 : 0.027;
  EXPECT_NEAR(relative_error(round_trip("w", {})), typical, is_fp4(GetParam()) ? 0.012 : 0.002);
}

TEST_P(Quantize, GivesAPartTheValuesOfTheWhole) {
  for (const std::optional<uint64_t> seed : {std::optional<uint64_t>(), std::optional<uint64_t>(5)}) {
    const Tensor part = weights_.slice(0, 128, kRows - 128).slice(1, 128, kColumns - 128);
    const auto alone = decoded(quantized(part, {"w", 128, 128}, seed), part.shape());
    EXPECT_EQ(alone, decoded(quantized(weights_, {"w"}, seed), part.shape(), 128, 128));
  }
}

TEST_P(Quantize, DecodesFromAnyCorner) {
  const Quantized matrix = quantized(weights_, {"w"}, {});
  const auto whole = decoded(matrix, weights_.shape());
  const auto start = whole.begin() + 131 * kColumns + 101;
  EXPECT_EQ(decoded(matrix, {1, 60}, 131, 101), std::vector(start, start + 60));
}

TEST_P(Quantize, DrawsByTheSeedAndTheName) {
  EXPECT_NE(round_trip("w", 0), round_trip("w", 1));
  EXPECT_NE(round_trip("w", 0), round_trip("v", 0));
}

TEST_P(Quantize, RoundsStochasticallyWithoutBias) {
  constexpr int kDraws = 256;
  std::vector<double> mean(values_.size());
  for (int seed = 0; seed < kDraws; ++seed) {
    const auto values = round_trip("w", seed);
    for (size_t i = 0; i < mean.size(); ++i) mean[i] += values[i] / kDraws;
  }
  // Any bias, such as a clipped peak's, would stay while the noise falls.
  EXPECT_NEAR(relative_error(mean) * std::sqrt(kDraws) / relative_error(round_trip("w", 0)), 1, 0.03);
}

TEST_P(Quantize, KeepsZeros) {
  std::fill(values_.begin(), values_.end(), 0.0F);
  global_scale_ = global_scale_for(0);
  EXPECT_EQ(round_trip("w", {}), values_);
  EXPECT_EQ(round_trip("w", 3), values_);
}

TEST_P(Quantize, NamesWhatIsNotFinite) {
  for (const auto& [value, word] : {std::pair{NAN, "NaN"}, {-INFINITY, "-inf"}}) {
    values_[130 * kColumns + 287] = value;
    const auto named =
        ThrowsMessage<InvalidInput>(HasSubstr(std::string("w has ") + word + " at row 258, column 287"));
    EXPECT_THAT([&] { quantized(weights_, {"w", 128}, {}); }, named);
    EXPECT_THAT([&] { peak_of(weights_, {"w", 128}); }, named);
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, Quantize,
                         testing::Values(Format::kBlockFp8, Format::kMxFp8, Format::kMxFp4, Format::kNvFp4,
                                         Format::kInt4));

TEST(Projections, AreKnownByName) {
  for (const char* name :
       {"model.layers.0.self_attn.kv_b_proj.weight", "mtp.layers.0.mlp.experts.gate_up_proj",
        "model.layers.1.block_sparse_moe.input_linear.weight", "layers.2.attn.wkv.weight"})
    EXPECT_TRUE(is_projection(name)) << name;
  for (const char* name :
       {"model.layers.0.mlp.gate.weight", "model.layers.61.eh_proj.weight", "mtp.fc.weight",
        "model.layers.0.linear_attn.in_proj_a.weight", "model.visual.mlp.up_proj.weight",
        "layers.2.attn.compressor.wkv.weight", "model.vision_tower.layers.0.attn.q_proj.weight",
        "model.layers.0.mlp.up_proj.weight_scale_inv"})
    EXPECT_FALSE(is_projection(name)) << name;
}

TEST(Projections, ShareAGlobalScaleWithThoseOfTheSameInput) {
  EXPECT_THAT(sharing_global_scale("experts.3.up_proj.weight"),
              testing::ElementsAre("experts.3.gate_proj.weight", "experts.3.up_proj.weight"));
  EXPECT_THAT(sharing_global_scale("experts.down_proj"), testing::ElementsAre("experts.down_proj"));
}

}  // namespace
}  // namespace shunter
