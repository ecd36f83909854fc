#include "base/quantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "base/check.h"
#include "base/float_bits.h"
#include "base/numbers.h"

// No product here feeds a sum, so a compiler that fuses the two gives the same bytes.
namespace shunter {
namespace {

using namespace float_bits;  // NOLINT(google-build-using-namespace)

/// The shape of the values that share a scale.
struct Block {
  explicit Block(Format format)
      : rows(is_microscaled(format) ? 1 : kScaleBlock),
        columns(is_microscaled(format) ? group_size(format) : kScaleBlock) {}

  int64_t rows;
  int64_t columns;
};

uint8_t* row_of(const Tensor& matrix, int64_t row) {
  return matrix.data<uint8_t>() + row * matrix.stride(0) * size_of(matrix.dtype());
}

void widen(const Tensor& matrix, int64_t row, std::vector<float>& out) {
  convert(row_of(matrix, row), matrix.dtype(), out.data(), DType::kF32, matrix.size(1));
}

/// Returns the largest magnitude as a float's bits, whose order puts NaN above infinity.
int32_t largest_magnitude(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, bits_of(values[i]) & kMagnitude);
  return largest;
}

[[noreturn]] void refuse_row(std::span<const float> values, const Origin& origin, int64_t row) {
  const auto worst = std::max_element(values.begin(), values.end(), [](float a, float b) {
    return (bits_of(a) & kMagnitude) < (bits_of(b) & kMagnitude);
  });
  throw InvalidInput(text(origin.name, " has ", std::isnan(*worst) ? "NaN" : text(*worst), " at row ",
                          origin.row + row, ", column ", origin.column + (worst - values.begin()), ", which ",
                          std::isfinite(*worst) ? "needs a scale above 2^33" : "cannot be quantised"));
}

/// Returns the largest magnitude that `format` can take, as a float's bits.
int32_t largest_weight(Format format) {
  if (format == Format::kInt4) return bits_of((kInt4Offset - 1) * kLargestInt4Scale);
  if (format != Format::kMxFp8 && format != Format::kMxFp4) return kInfinity - 1;
  return bits_of(std::ldexp(is_fp4(format) ? kFp4Max : kFp8Max, kLargestMxScale - kMxBias));
}

float mx_step(uint8_t scale) {
  return scale == 0 ? 0x1p-127F : float_of(scale == 255 ? kQuietNan : scale << 23);
}

/// Stores a block's scale, and returns what a value of 1 then stands for.
float store_scale(const Quantized& out, float peak, bool may_clip, uint8_t* scales, int64_t block) {
  peak = std::max(peak, kSmallestPeak);
  if (out.format == Format::kBlockFp8) {
    const float scale = peak / kFp8Max;
    std::memcpy(scales + block * sizeof(scale), &scale, sizeof(scale));
    return scale;
  }
  if (out.format == Format::kInt4) {
    // As in compressed-tensors, the 16 codes span the range, so the largest positive value is clipped.
    const auto code = static_cast<uint16_t>(may_clip ? round_off(bits_of(peak / (kInt4Offset - 0.5F)), 16)
                                                     : (bits_of(peak / (kInt4Offset - 1)) + 0xFFFF) >> 16);
    std::memcpy(scales + block * sizeof(code), &code, sizeof(code));
    return float_of(code << 16);
  }
  if (out.format == Format::kNvFp4) {
    const int32_t wanted = at_most(bits_of(peak / kFp4Max * out.global_scale), kFp8Max);
    const int32_t nearest = E4M3::encode(wanted);
    scales[block] = std::max(1, !may_clip && E4M3::decode(nearest) < wanted ? nearest + 1 : nearest);
    return float_of(E4M3::decode(scales[block])) / out.global_scale;
  }
  scales[block] = mx_scale(peak, !is_fp4(out.format) ? kFp8Max : may_clip ? kFp4Reach : kFp4Max);
  return mx_step(scales[block]);
}

float load_step(const Quantized& matrix, const uint8_t* scales, int64_t block) {
  if (matrix.format == Format::kMxFp8 || matrix.format == Format::kMxFp4) return mx_step(scales[block]);
  const DType type = matrix.format == Format::kNvFp4 ? DType::kFP8 : matrix.scales.dtype();
  float scale = 0;
  convert(scales + block * size_of(type), type, &scale, DType::kF32, 1);
  return matrix.format == Format::kNvFp4 ? scale / matrix.global_scale : scale;
}

uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

uint64_t combine(uint64_t key, uint64_t part) { return scramble(key + 0x9E3779B97F4A7C15 * (part + 1)); }

uint64_t key_of(uint64_t seed, std::string_view name) {
  uint64_t key = combine(0, seed);
  for (const char letter : name) key = combine(key, static_cast<uint8_t>(letter));
  return key;
}

/// Hashes a position to random bits. It works in 32 bits, so that it vectorises.
uint32_t draw(uint64_t row_key, uint32_t column) {
  uint32_t bits = static_cast<uint32_t>(row_key) + column * 0x9E3779B9;
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6B;
  bits = (bits ^ (bits >> 13) ^ static_cast<uint32_t>(row_key >> 32)) * 0xC2B2AE35;
  return bits ^ (bits >> 16);
}

/// Writes one code to each byte, even for FP4.
template <typename Code, int kSignBit>
void encode_row(std::span<const float> scaled, float largest, std::optional<uint64_t> row_key,
                uint32_t first_column, uint8_t* __restrict codes) {
  const auto encode_by = [&](auto round) {
    for (size_t i = 0; i < scaled.size(); ++i) {
      const int32_t bits = bits_of(scaled[i]);
      codes[i] = ((bits >> 31) & kSignBit) | round(at_most(bits & kMagnitude, largest), first_column + i);
    }
  };
  if (row_key) {
    encode_by(
        [key = *row_key](int32_t size, uint32_t column) { return Code::encode(size, draw(key, column)); });
  } else {
    encode_by([](int32_t size, uint32_t /*column*/) { return Code::encode(size); });
  }
}

void encode_int4_row(std::span<const float> scaled, std::optional<uint64_t> row_key, uint32_t first_column,
                     uint8_t* __restrict codes) {
  // Adding this rounds to a whole number, ties to even, and leaves the code in the low bits.
  constexpr float kCounter = 0x1p23F + kInt4Offset;
  const auto store = [&](size_t i, int32_t code) { codes[i] = std::clamp(code, 0, 2 * kInt4Offset - 1); };
  if (!row_key) {
    for (size_t i = 0; i < scaled.size(); ++i) store(i, bits_of(scaled[i] + kCounter) - bits_of(0x1p23F));
    return;
  }
  constexpr int kFractionBits = 24;
  for (size_t i = 0; i < scaled.size(); ++i) {
    const auto fixed = static_cast<int32_t>(scaled[i] * (1 << kFractionBits));
    const auto noise = static_cast<int32_t>(draw(*row_key, first_column + i) >> (32 - kFractionBits));
    store(i, ((fixed + noise) >> kFractionBits) + kInt4Offset);
  }
}

void pack_pairs(const uint8_t* __restrict codes, int64_t pairs, uint8_t* __restrict out) {
  for (int64_t i = 0; i < pairs; ++i) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

float fp4_value(int32_t code) { return float_of((code & 8) << 28 | E2M1::decode(code & 7)); }
float int4_value(int32_t code) { return static_cast<float>(code - kInt4Offset); }

template <float (*kValue)(int32_t)>
void unpack_pairs(const uint8_t* __restrict packed, int64_t pairs, float* __restrict out) {
  for (int64_t i = 0; i < pairs; ++i) {
    out[2 * i] = kValue(packed[i] & 15);
    out[2 * i + 1] = kValue(packed[i] >> 4);
  }
}

bool has_layout(const Tensor& tensor, const Tensor& layout) {
  return tensor.shape() == layout.shape() && size_of(tensor.dtype()) == size_of(layout.dtype());
}

}  // namespace

Quantized Quantized::layout(Format format, int64_t rows, int64_t columns) {
  require(format != Format::kPlain, "a plain weight has no scales");
  const Block block(format);
  const DType pair = is_fp4(format) ? DType::kFP4Pair : DType::kInt4Pair;
  const DType scale = format == Format::kBlockFp8 ? DType::kF32
                      : format == Format::kInt4   ? DType::kBF16
                      : format == Format::kNvFp4  ? DType::kFP8
                                                  : DType::kE8M0;
  return {.format = format,
          .values = is_4bit(format) ? Tensor(nullptr, pair, {rows, columns / 2})
                                    : Tensor(nullptr, DType::kFP8, {rows, columns}),
          .scales = {nullptr, scale, {ceil_div(rows, block.rows), ceil_div(columns, block.columns)}}};
}

Quantized Quantized::in(std::vector<char>& storage, Format format, int64_t rows, int64_t columns) {
  Quantized matrix = layout(format, rows, columns);
  storage.resize(matrix.scales.bytes() + matrix.values.bytes());
  matrix.scales = {storage.data(), matrix.scales.dtype(), matrix.scales.shape()};
  matrix.values = {storage.data() + matrix.scales.bytes(), matrix.values.dtype(), matrix.values.shape()};
  return matrix;
}

float peak_of(const Tensor& weights, const Origin& origin) {
  std::vector<float> values(weights.size(1));
  int32_t peak = 0;
  for (int64_t row = 0; row < weights.size(0); ++row) {
    widen(weights, row, values);
    peak = std::max(peak, largest_magnitude(values.data(), weights.size(1)));
    if (peak >= kInfinity) refuse_row(values, origin, row);
  }
  return float_of(peak);
}

float global_scale_for(float peak) { return kFp8Max * kFp4Max / std::max(peak, kSmallestPeak); }

void quantize(const Tensor& weights, const Origin& origin, const Quantized& out,
              std::optional<uint64_t> seed) {
  const int64_t rows = weights.size(0);
  const int64_t columns = weights.size(1);
  const Block block(out.format);
  require<InvalidInput>(!is_microscaled(out.format) || columns % block.columns == 0, origin.name,
                        " has rows of ", columns, " values, which groups of ", block.columns,
                        " do not divide");
  const Quantized layout = Quantized::layout(out.format, rows, columns);
  require(has_layout(out.values, layout.values) && has_layout(out.scales, layout.scales), origin.name,
          ": values ", out.values.shape(), " and scales ", out.scales.shape(), " cannot hold ",
          weights.shape());

  const int64_t blocks = layout.scales.size(1);
  const int32_t largest = largest_weight(out.format);
  const uint64_t key = key_of(seed.value_or(0), origin.name);
  std::vector<float> values(blocks * block.columns);  // Zeros fill up a block at the edge.
  std::vector<int32_t> peaks(blocks);
  std::vector<float> steps(blocks);
  std::vector<uint8_t> codes(columns);
  const std::span<const float> scaled(values.data(), columns);

  for (int64_t first = 0; first < rows; first += block.rows) {
    const int64_t end = std::min(rows, first + block.rows);
    std::fill(peaks.begin(), peaks.end(), 0);
    for (int64_t row = first; row < end; ++row) {
      widen(weights, row, values);
      for (int64_t i = 0; i < blocks; ++i) {
        peaks[i] = std::max(peaks[i], largest_magnitude(&values[i * block.columns], block.columns));
        if (peaks[i] > largest) refuse_row(values, origin, row);
      }
    }
    uint8_t* scales = row_of(out.scales, first / block.rows);
    for (int64_t i = 0; i < blocks; ++i) steps[i] = store_scale(out, float_of(peaks[i]), !seed, scales, i);

    for (int64_t row = first; row < end; ++row) {
      if (end - first > 1) widen(weights, row, values);
      for (int64_t i = 0; i < blocks; ++i) {
        const float step = steps[i];
        for (float& value : std::span(&values[i * block.columns], block.columns)) value /= step;
      }
      const auto row_key = seed ? std::optional(combine(key, origin.row + row)) : std::nullopt;
      if (is_4bit(out.format)) {
        is_fp4(out.format) ? encode_row<E2M1, 0x8>(scaled, kFp4Max, row_key, origin.column, codes.data())
                           : encode_int4_row(scaled, row_key, origin.column, codes.data());
        pack_pairs(codes.data(), columns / 2, row_of(out.values, row));
      } else {
        encode_row<E4M3, 0x80>(scaled, kFp8Max, row_key, origin.column, row_of(out.values, row));
      }
    }
  }
}

void decode(const Quantized& matrix, const Tensor& out, int64_t first_row, int64_t first_column) {
  const Block block(matrix.format);
  const int64_t stored_columns = matrix.values.size(1) * (is_4bit(matrix.format) ? 2 : 1);
  require(first_row + out.size(0) <= matrix.values.size(0) && first_column + out.size(1) <= stored_columns &&
              matrix.scales.shape() ==
                  Quantized::layout(matrix.format, matrix.values.size(0), stored_columns).scales.shape(),
          "values ", matrix.values.shape(), " and scales ", matrix.scales.shape(), " do not hold ",
          out.shape(), " from row ", first_row, ", column ", first_column);

  const int64_t first_block = first_column / block.columns;
  const int64_t blocks = ceil_div(first_column + out.size(1), block.columns) - first_block;
  const int64_t start = first_block * block.columns;
  const int64_t count = std::min(blocks * block.columns, stored_columns - start);
  std::vector<float> values(blocks * block.columns);
  for (int64_t row = first_row; row < first_row + out.size(0); ++row) {
    if (is_4bit(matrix.format)) {
      const auto unpack = is_fp4(matrix.format) ? unpack_pairs<fp4_value> : unpack_pairs<int4_value>;
      unpack(row_of(matrix.values, row) + start / 2, count / 2, values.data());
    } else {
      convert(row_of(matrix.values, row) + start, DType::kFP8, values.data(), DType::kF32, count);
    }
    const uint8_t* scales = row_of(matrix.scales, row / block.rows);
    const float row_scale = matrix.row_scales ? matrix.row_scales.data<float>()[row] : 1;
    for (int64_t i = 0; i < blocks; ++i) {
      const float step = load_step(matrix, scales, first_block + i) * row_scale;
      for (float& value : std::span(&values[i * block.columns], block.columns)) value *= step;
    }
    convert(values.data() + (first_column - start), DType::kF32, row_of(out, row - first_row), out.dtype(),
            out.size(1));
  }
}

}  // namespace shunter
