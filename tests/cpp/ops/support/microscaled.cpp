#include "microscaled.h"

#include <array>
#include <bit>
#include <cstring>

#include "base/quantized_rows.h"
#include "ops/weight_layout.h"

namespace shunter::test {
namespace {

constexpr int kE4M3Nan = 0x7F;

float e4m3(int code) {
  const int exponent = code >> 3 & 15;
  const auto magnitude =
      std::ldexp(static_cast<float>(code % 8 + (exponent > 0 ? 8 : 0)), std::max(exponent, 1) - 10);
  return code < 128 ? magnitude : -magnitude;
}

/// Picks a code, given a row, counted over all experts, and a column or a group.
using Choice = std::function<int(int64_t row, int64_t index)>;

Operand assemble(OpTest& test, Format format, const Shape& shape, const Choice& code_of,
                 const Choice& scale_of, const std::vector<float>& row_scales) {
  std::array<float, 256> meanings{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  for (int code = 0; !is_fp4(format) && code < 256; ++code)
    meanings.at(code) = format == Format::kInt4 ? static_cast<float>(code - 8) : e4m3(code);
  const int in_byte = is_4bit(format) ? 2 : 1;
  const int64_t across = scale_tiles_across(format, shape[2]);
  const Shape tiles{shape[0], ceil_div(shape[1], kScaleTileRows), across * kScaleTileBytes};
  std::vector<uint8_t> codes(shape.elements() / in_byte);
  std::vector<uint8_t> scales(tiles.elements());
  std::vector<float> values(shape.elements());
  for (int64_t row = 0, at = 0; row < shape[0] * shape[1]; ++row) {
    for (int64_t group = 0; group < shape[2] / group_size(format); ++group) {
      const int scale = scale_of(row, group);
      const int64_t place = scale_offset(row % shape[1], group * scale_size(format), across);
      std::memcpy(&scales[row / shape[1] * tiles[1] * tiles[2] + place], &scale, scale_size(format));
      const float factor = format == Format::kInt4 ? std::bit_cast<float>(static_cast<uint32_t>(scale) << 16)
                           : format == Format::kNvFp4 ? e4m3(scale) * row_scales[row]
                                                      : std::ldexp(1.0F, scale - 127);
      for (int i = 0; i < group_size(format); ++i, ++at) {
        const int code = code_of(row, group * group_size(format) + i);
        codes[at / in_byte] |= code << at % in_byte * 4;
        values[at] = meanings[code] * factor;
      }
    }
  }
  if (format == Format::kInt4 && !OpTest::on_cpu()) {  // A GPU multiplies by the BF16 nearest to each weight.
    std::vector<uint16_t> rounded(values.size());
    convert(values.data(), DType::kF32, rounded.data(), DType::kBF16, std::ssize(values));
    convert(rounded.data(), DType::kBF16, values.data(), DType::kF32, std::ssize(values));
  }
  const auto upload = [&](const std::vector<uint8_t>& bytes, DType dtype, const Shape& own) {
    const Tensor tensor = test.poisoned(dtype, own);
    test.copy_and_wait(tensor.data(), bytes.data(), tensor.bytes());
    return tensor;
  };
  const bool nv = format == Format::kNvFp4;
  const Matrix layout = quantized_weight(
      format, shape, [](DType dtype, const Shape& own) { return Tensor(nullptr, dtype, own); });
  Operand operand{
      {upload(codes, layout.values.dtype(), {shape[0], shape[1], shape[2] / in_byte}),
       upload(scales, layout.scales.dtype(), tiles),
       nv ? test.input(row_scales, DType::kF32, {shape[0], shape[1]}).tensor : Tensor(), layout.weight_only},
      std::move(values)};
  test.ops().repack(operand.matrix);
  return operand;
}

}  // namespace

Operand microscaled_operand(OpTest& test, Format format, const Shape& shape, float deviation) {
  Random& random = test.random();
  const float code_deviation = is_fp4(format) ? 3 : is_4bit(format) ? 5 : 100;
  const int usual =
      format == Format::kNvFp4 ? 0x38 : 127 + static_cast<int>(std::log2(deviation / code_deviation));
  std::vector<float> row_scales(shape[0] * shape[1]);
  for (float& scale : row_scales) scale = deviation / code_deviation * random.uniform(0.5, 1.5);
  return assemble(
      test, format, shape,
      [&](int64_t, int64_t) {
        return is_4bit(format) ? random.between(0, 15)
                               : random.between(0, kE4M3Nan - 1) + 128 * random.between(0, 1);
      },
      [&](int64_t, int64_t) {
        if (format == Format::kInt4) {
          const float scale = deviation / code_deviation * random.uniform(0.3, 1.2);
          return std::bit_cast<int32_t>(scale) >> 16 | random.between(0, 1) << 15;
        }
        return usual + (format == Format::kNvFp4 ? random.between(-12, 6) : random.between(-2, 0));
      },
      row_scales);
}

Operand every_code_and_scale(OpTest& test, Format format) {
  const int scales = format == Format::kNvFp4 ? kE4M3Nan : kLargestMxScale + 1;
  const int int4_scales = (std::bit_cast<int32_t>(kLargestInt4Scale) >> 16) + 1;
  const Shape shape{1, 4096, 256};  // Wide enough for a GPU to choose its tiles.
  return assemble(
      test, format, shape,
      [&](int64_t, int64_t column) {
        return static_cast<int>(is_4bit(format)            ? (column + column / 16) % 16
                                : column % 128 == kE4M3Nan ? 0
                                                           : column);
      },
      [&](int64_t row, int64_t group) {
        if (format != Format::kInt4) return static_cast<int>((row + group) % scales);
        const auto index = static_cast<int>(row * (shape[2] / group_size(format)) + group);
        return index % int4_scales | index % 3 / 2 << 15;
      },
      std::vector(shape[1], 0.25F));
}

bool uses_cutlass_path(OpTest& test) {
  const auto nowhere = [&](DType dtype, const Shape& shape) { return Tensor(&test, dtype, shape); };
  return test.ops().select_gemm({quantized_weight(Format::kMxFp8, {4096, 128}, nowhere), 4096}).input !=
         Format::kPlain;
}

Operand representable_rows(OpTest& test, Format format, const Shape& shape, bool quantized) {
  constexpr std::array kMagnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  const int64_t k = shape[2];
  std::vector<float> values(shape.elements());
  int power = 0;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (i % kMicroscaledWidth == 0) power = test.random().between(-3, -1) - static_cast<int>(i / k % 3);
    const float magnitude = i % 16 == 5 ? kFp4Max : kMagnitudes.at(test.random().between(0, 7));
    values[i] = std::ldexp(test.random().between(0, 1) == 0 ? magnitude : -magnitude, power);
  }
  if (!quantized) return {{test.input(values, DType::kBF16, shape).tensor}, values};

  const int64_t size = group_size(format);
  const Matrix rows{test.poisoned(is_fp4(format) ? DType::kFP4Pair : DType::kFP8,
                                  {1, shape[1], row_value_bytes(format, k)}),
                    test.poisoned(format == Format::kNvFp4 ? DType::kFP8 : DType::kE8M0,
                                  {1, shape[1], 4 * row_scale_words(format, k)})};
  std::vector<uint8_t> codes(rows.values.bytes());
  std::vector<uint8_t> scales(rows.scales.bytes());
  for (int64_t row = 0; row < shape[1]; ++row) {
    uint8_t* const own_scales = &scales[row * rows.scales.size(2)];
    const float row_scale = std::ldexp(1.0F, -static_cast<int>(row % 5));
    if (format == Format::kNvFp4) std::memcpy(own_scales + k / size, &row_scale, sizeof(row_scale));
    for (int64_t i = row * k; i < (row + 1) * k; ++i) {
      const GroupScale scale = group_scale(format, std::abs(values[i / 16 * 16 + 5]), row_scale);
      own_scales[i % k / size] = scale.code;
      const float scaled = values[i] * scale.inverse;
      if (is_fp4(format)) {
        codes[i / 2] |= fp4_code(scaled) << i % 2 * 4;
      } else {
        convert(&scaled, DType::kF32, &codes[i], DType::kFP8, 1);
      }
    }
  }
  test.copy_and_wait(rows.values.data(), codes.data(), rows.values.bytes());
  test.copy_and_wait(rows.scales.data(), scales.data(), rows.scales.bytes());
  return {rows, values};
}

}  // namespace shunter::test
