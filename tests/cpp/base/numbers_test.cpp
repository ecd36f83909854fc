#include "base/numbers.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "shunter/error.h"

namespace shunter {
namespace {

struct FloatFormat {
  DType dtype;
  int fraction_bits;
  int bias;
  uint16_t largest;  // The code of the largest finite value.
  uint16_t sign;

  /// Computes a code's value from the format's definition. The code after the largest gives the value that it
  /// would have if it were finite.
  [[nodiscard]] double value(int code) const {
    const int exponent = code >> fraction_bits;
    const int fraction = code - (exponent << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  }
  [[nodiscard]] float decode(int code) const {
    float result = 0;
    convert(&code, dtype, &result, DType::kF32, 1);
    return result;
  }
  [[nodiscard]] int encode(float number) const {
    int code = 0;
    convert(&number, DType::kF32, &code, dtype, 1);
    return code;
  }
};

std::ostream& operator<<(std::ostream& out, const FloatFormat& format) { return out << format.dtype; }

class Numbers : public testing::TestWithParam<FloatFormat> {};

INSTANTIATE_TEST_SUITE_P(, Numbers,
                         testing::Values(FloatFormat{DType::kBF16, 7, 127, 0x7F7F, 0x8000},
                                         FloatFormat{DType::kF16, 10, 15, 0x7BFF, 0x8000},
                                         FloatFormat{DType::kFP8, 3, 7, 0x7E, 0x80}),
                         testing::PrintToStringParamName());

TEST_P(Numbers, EveryFiniteCodeHasItsDefinedValueAndComesBack) {
  const FloatFormat& format = GetParam();
  for (int code = 0; code <= format.largest; ++code) {
    ASSERT_EQ(format.decode(code), format.value(code)) << code;
    ASSERT_EQ(format.decode(code | format.sign), -format.value(code)) << code;
    ASSERT_EQ(format.encode(format.decode(code)), code);
    ASSERT_EQ(format.encode(-format.decode(code)), code | format.sign);
  }
}

TEST_P(Numbers, RoundToNearestAndTiesToEven) {
  const FloatFormat& format = GetParam();
  // E4M3 has no infinity to round up to.
  for (int code = 0; code < format.largest + (format.dtype == DType::kFP8 ? 0 : 1); ++code) {
    const auto middle = static_cast<float>((format.value(code) + format.value(code + 1)) / 2);
    ASSERT_EQ(format.encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(format.encode(middle), code + code % 2);
    ASSERT_EQ(format.encode(std::nextafter(middle, INFINITY)), code + 1);
  }
}

TEST_P(Numbers, NanStaysNanAndOnlyFp8Saturates) {
  const FloatFormat& format = GetParam();
  for (const uint32_t bits : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
    float nan = 0;
    std::memcpy(&nan, &bits, sizeof(nan));
    EXPECT_TRUE(std::isnan(format.decode(format.encode(nan)))) << bits;
  }
  const float limit = format.dtype == DType::kFP8 ? kFp8Max : INFINITY;
  EXPECT_EQ(format.decode(format.encode(std::numeric_limits<float>::max())), limit);
  EXPECT_EQ(format.decode(format.encode(-INFINITY)), -limit);
}

TEST_P(Numbers, LongUnalignedRunsConvertLikeSingleElements) {
  constexpr int64_t kCount = 5003;
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): failures must repeat.
  const DType from = GetParam().dtype;
  std::vector<uint8_t> source(1 + kCount * size_of(from));
  for (uint8_t& byte : source) byte = static_cast<uint8_t>(random());
  for (const DType to : {DType::kF32, DType::kBF16, DType::kF16, DType::kFP8}) {
    if (to == from) continue;
    std::vector<uint8_t> batched(2 + kCount * size_of(to));
    std::vector<uint8_t> single = batched;
    convert(&source[1], from, &batched[1], to, kCount);
    for (int64_t i = 0; i < kCount; ++i) {
      float wide = 0;
      convert(&source[1 + i * size_of(from)], from, &wide, DType::kF32, 1);
      convert(&wide, DType::kF32, &single[1 + i * size_of(to)], to, 1);
    }
    EXPECT_TRUE(batched == single) << to;
  }
}

TEST(Convert, RefusesIntegers) {
  const int32_t integer = 1;
  float number = 0;
  EXPECT_THROW(convert(&integer, DType::kI32, &number, DType::kF32, 1), Error);
}

}  // namespace
}  // namespace shunter
