#include "checkpoint/stored_weight.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "base/float_bits.h"
#include "base/format_names.h"
#include "base/numbers.h"

namespace shunter {
namespace {

constexpr uint8_t kFp8Nan = 0x7F;
constexpr uint8_t kMxNan = 0xFF;
using float_bits::kMxBias;
constexpr const char* kScaleRule = "a scale must be finite and not negative";

bool is_float(DType dtype) { return dtype == DType::kBF16 || dtype == DType::kF16 || dtype == DType::kF32; }

int64_t count_of(const StoredTensor& tensor) { return tensor.rows() * tensor.columns(); }

/// What the names of a weight's scales start with. Fused experts have no ".weight" of their own.
std::string stem_of(const Checkpoint& checkpoint, const std::string& name) {
  return name.ends_with(".weight") || checkpoint.has(name + "_scale") ? name : name + "_weight";
}

/// DeepSeek-V3 and transformers name the scales weight_scale_inv, DeepSeek-V4 scale, and the rest
/// weight_scale. Returns nothing if the checkpoint has none of them.
std::string find_scales(const Checkpoint& checkpoint, const std::string& name) {
  const std::string module = name.substr(0, name.ends_with(".weight") ? name.rfind('.') : name.size());
  for (const std::string& one :
       {name + "_scale_inv", stem_of(checkpoint, name) + "_scale", module + ".scale"}) {
    if (checkpoint.has(one)) return one;
  }
  return "";
}

Shape divided(const Shape& shape, int64_t rows, int64_t columns) {
  std::vector<int64_t> sizes(shape.rank());
  for (int axis = 0; axis < shape.rank(); ++axis) sizes[axis] = shape[axis];
  sizes.back() = ceil_div(sizes.back(), columns);
  if (sizes.size() > 1) sizes.end()[-2] = ceil_div(sizes.end()[-2], rows);
  return Shape(sizes);
}

/// Returns a view in `buffer` with room for `rows` whole rows of the tensor. It reads nothing.
Tensor rows_in(std::vector<char>& buffer, const StoredTensor& tensor, int64_t rows) {
  buffer.resize(std::max<size_t>(buffer.size(), rows * tensor.row_bytes()));
  return {buffer.data(), tensor.dtype, {rows, tensor.columns()}};
}

/// Rows of a tensor that have been read, for saying where a bad element is.
struct ReadRows {
  const StoredTensor& tensor;
  int64_t first_row;
  const char* data;
};

float value_at(const void* element, DType dtype) {
  float value = 0;
  convert(element, dtype, &value, DType::kF32, 1);
  return value;
}

std::string describe(float value) { return std::isnan(value) ? "NaN" : text(value); }

[[noreturn]] void refuse(const ReadRows& rows, const void* element, const std::string& value,
                         const std::string& reason) {
  const StoredTensor& tensor = rows.tensor;
  const int64_t index = (static_cast<const char*>(element) - rows.data) / size_of(tensor.dtype);
  throw InvalidInput(text(tensor.label(), " has ", value, " at row ",
                          rows.first_row + index / tensor.columns(), ", column ", index % tensor.columns(),
                          ", but ", reason));
}

/// Returns the first byte whose bits under `mask` exceed `most`, or null.
const uint8_t* find_above(const Tensor& bytes, uint8_t mask, uint8_t most) {
  const int64_t width = bytes.size(1);
  for (int64_t row = 0; row < bytes.size(0); ++row) {
    const uint8_t* first = bytes.data<uint8_t>() + row * bytes.stride(0);
    uint8_t largest = 0;  // Unlike a search, this loop vectorises.
    for (int64_t i = 0; i < width; ++i) largest = std::max<uint8_t>(largest, first[i] & mask);
    if (largest > most)
      return std::find_if(first, first + width, [&](uint8_t byte) { return (byte & mask) > most; });
  }
  return nullptr;
}

void check_scales(const ReadRows& rows, const Tensor& scales, Format format) {
  if (format == Format::kBlockFp8) {
    for (int64_t row = 0; row < scales.size(0); ++row) {
      for (int64_t column = 0; column < scales.size(1); ++column) {
        const char* element =
            scales.data<char>() + (row * scales.stride(0) + column) * size_of(scales.dtype());
        const float scale = value_at(element, scales.dtype());
        if (!std::isfinite(scale) || scale < 0) refuse(rows, element, describe(scale), kScaleRule);
      }
    }
  } else if (format == Format::kNvFp4) {
    if (const uint8_t* bad = find_above(scales, 0xFF, kFp8Nan - 1))
      refuse(rows, bad, describe(value_at(bad, DType::kFP8)), kScaleRule);
  } else if (const uint8_t* bad = find_above(scales, 0xFF, kLargestMxScale)) {
    refuse(rows, bad, *bad == kMxNan ? "NaN" : text("2^", *bad - kMxBias),
           text("an MX scale must be at most 2^", kLargestMxScale - kMxBias));
  }
}

}  // namespace

Tensor Excerpt::values() const {
  const int64_t per_element = is_4bit(matrix.format) ? 2 : 1;
  return matrix.values.slice(0, window.first_row, window.rows)
      .slice(1, window.first_column / per_element, ceil_div(window.columns, per_element));
}

Tensor Excerpt::scales() const {
  const auto covering = [](const Tensor& scales, int axis, int64_t first, int64_t count, int64_t side) {
    return scales.slice(axis, first / side, ceil_div(first + count, side) - first / side);
  };
  const bool in_groups = is_microscaled(matrix.format);
  return covering(covering(matrix.scales, 0, window.first_row, window.rows, in_groups ? 1 : kScaleBlock), 1,
                  window.first_column, window.columns, in_groups ? group_size(matrix.format) : kScaleBlock);
}

void require_float(const StoredTensor& tensor) {
  if (is_float(tensor.dtype)) return;
  throw InvalidInput(text(tensor.label(), " has type ", tensor.dtype, ", but must be BF16, F16 or F32"));
}

void require_whole_groups(const std::string& label, int64_t width, Format format) {
  require<InvalidInput>(!is_microscaled(format) || width % group_size(format) == 0, label, " has rows of ",
                        width, " values, which the groups of ", group_size(format), " in ", format,
                        " do not divide");
}

bool StoredWeight::exists(const Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.has(name) || checkpoint.has(name + "_packed");
}

StoredWeight::StoredWeight(Checkpoint& checkpoint, const std::string& name, const Shape& shape,
                           Format declared)
    : checkpoint_(&checkpoint), shape_(shape), values_(checkpoint.find(name)) {
  const StoredTensor* packed = values_ == nullptr ? checkpoint.find(name + "_packed") : nullptr;
  if (packed != nullptr) values_ = packed;
  const DType dtype = values_ == nullptr ? DType::kBF16 : values_->dtype;
  if (shape.rank() < 2 || (packed == nullptr && size_of(dtype) > 1)) {
    values_ = &checkpoint.claim(name, shape);
    return;
  }
  const std::string stem = stem_of(checkpoint, name);
  if (packed != nullptr && dtype == DType::kI32) {
    claim_int4(checkpoint, stem);
    return;
  }
  require<InvalidInput>(packed == nullptr || dtype == DType::kU8, values_->label(), " has type ", dtype,
                        ", but must be U8 or I32");
  const std::string found = find_scales(checkpoint, name);
  const StoredTensor* scales = checkpoint.find(found);
  const auto has_groups = [&] {
    if (packed != nullptr) return true;
    if (scales == nullptr)
      return dtype == DType::kFP8 ? declared == Format::kMxFp8 : is_microscaled(declared);
    if (dtype != DType::kFP8) return true;
    // Scales in a wider type are block, channel or tensor scales, unless only groups explain their shape.
    const bool is_grouped = scales->shape == divided(shape, 1, group_size(Format::kMxFp8));
    if (found != stem + "_scale") return is_grouped && !is_float(scales->dtype);
    return !is_float(scales->dtype) || (is_grouped && scales->columns() > 1);
  };
  if (dtype != DType::kE8M0 && has_groups()) {
    claim_microscaled(checkpoint, stem, scales != nullptr ? found : stem + "_scale", declared);
    return;
  }
  values_ = &checkpoint.claim(name, shape);
  if (dtype == DType::kFP8) claim_fp8(checkpoint, scales != nullptr ? found : name + "_scale_inv");
}

bool StoredWeight::is_per_channel() const {
  return format_ == Format::kBlockFp8 && row_scales_ != nullptr && count_of(*row_scales_) > experts();
}

const StoredTensor* StoredWeight::rounded_scales() const {
  return format_ == Format::kInt4 && scales_->dtype != DType::kBF16 ? scales_ : nullptr;
}

bool StoredWeight::covers_whole_matrices(const StoredTensor& scales) const {
  std::vector<Shape> shapes{{}, {1}, {1, 1}};
  if (shape_.rank() == 3) {
    shapes.insert(shapes.end(), {{shape_[0]}, {shape_[0], 1}, {shape_[0], 1, 1}});
    if (values_->name.find("gate_up_proj") != std::string::npos)
      shapes.insert(shapes.end(), {{shape_[0], 2}, {shape_[0], 2, 1}});
  }
  return std::count(shapes.begin(), shapes.end(), scales.shape) > 0;
}

void StoredWeight::claim_fp8(Checkpoint& checkpoint, const std::string& scales_name) {
  format_ = Format::kBlockFp8;
  const Shape blocks = divided(shape_, kScaleBlock, kScaleBlock);
  const StoredTensor* found = checkpoint.find(scales_name);
  const auto covers_rows = [&] {
    const Shape flat = shape_.rank() == 3 ? Shape{shape_[0], shape_[1]} : Shape{shape_[0]};
    return found->shape == divided(shape_, 1, shape_[-1]) || found->shape == flat ||
           covers_whole_matrices(*found);
  };
  // Block scales of a wrong shape must not pass for another kind, and only they are named weight_scale_inv.
  const bool may_cover_rows = found != nullptr && found->shape != blocks &&
                              (!scales_name.ends_with("_inv") || found->shape.rank() < 2);
  if (may_cover_rows && covers_rows()) {
    row_scales_ = &checkpoint.claim(scales_name, found->shape);
    return require_float(*row_scales_);
  }
  scales_ = &checkpoint.claim(scales_name, blocks);
  if (scales_->dtype != DType::kE8M0) require_float(*scales_);
}

void StoredWeight::claim_microscaled(Checkpoint& checkpoint, const std::string& stem,
                                     const std::string& scales_name, Format declared) {
  const StoredTensor* scales = checkpoint.find(scales_name);
  const bool is_nvidias = checkpoint.has(stem + "_global_scale") || checkpoint.has(stem + "_scale_2") ||
                          (scales == nullptr ? declared == Format::kNvFp4 : scales->dtype == DType::kFP8);
  format_ = values_->dtype == DType::kFP8 ? Format::kMxFp8 : is_nvidias ? Format::kNvFp4 : Format::kMxFp4;
  require_whole_groups(values_->label(), shape_[-1], format_);
  checkpoint.claim(values_->name, divided(shape_, 1, is_fp4(format_) ? 2 : 1));
  if (scales != nullptr) {
    const bool fits = format_ == Format::kNvFp4
                          ? scales->dtype == DType::kFP8
                          : scales->dtype == DType::kU8 || scales->dtype == DType::kE8M0;
    require<InvalidInput>(fits, scales->label(), " has type ", scales->dtype, ", but in ", format_,
                          " must be ", format_ == Format::kNvFp4 ? "F8_E4M3" : "U8 or F8_E8M0");
  }
  scales_ = &checkpoint.claim(scales_name, divided(shape_, 1, group_size(format_)));
  if (format_ == Format::kNvFp4) claim_global_scale(checkpoint, stem);
}

void StoredWeight::claim_int4(Checkpoint& checkpoint, const std::string& stem) {
  constexpr int64_t kCodesInWord = 8;
  format_ = Format::kInt4;
  require_whole_groups(values_->label(), shape_[-1], format_);
  checkpoint.claim(values_->name, divided(shape_, 1, kCodesInWord));
  // A stored group is the whole row, or a power of two of those in memory. Any other count of scales could
  // stand for larger groups, of which the last is partial.
  const StoredTensor* found = checkpoint.find(stem + "_scale");
  const int64_t groups = shape_[-1] / group_size(format_);
  const bool fits =
      found != nullptr && groups % found->columns() == 0 &&
      (found->columns() == 1 || std::has_single_bit(static_cast<uint64_t>(groups / found->columns())));
  scales_ = &checkpoint.claim(stem + "_scale",
                              divided(shape_, 1, fits ? shape_[-1] / found->columns() : group_size(format_)));
  require_float(*scales_);
}

void StoredWeight::claim_global_scale(Checkpoint& checkpoint, const std::string& stem) {
  global_scale_divides_ = checkpoint.has(stem + "_global_scale") ||
                          (!checkpoint.has(stem + "_scale_2") && values_->name.ends_with("_packed"));
  const std::string own = stem + (global_scale_divides_ ? "_global_scale" : "_scale_2");
  const StoredTensor* found = checkpoint.find(own);
  const bool fits = found != nullptr && covers_whole_matrices(*found);
  row_scales_ = &checkpoint.claim(own, fits ? found->shape : Shape{1});
  require_float(*row_scales_);
}

Excerpt StoredWeight::read(const Window& window, ReadBuffers& buffers) const {
  // An excerpt starts where a row of scales does.
  const int64_t skipped = format_ == Format::kBlockFp8 ? window.first_row % height() % kScaleBlock : 0;
  const int64_t rows = skipped + window.rows;
  Tensor values = rows * values_->row_bytes() <= std::ssize(buffers.pinned)
                      ? Tensor(buffers.pinned.data(), values_->dtype, {rows, values_->columns()})
                      : rows_in(buffers.values, *values_, rows);
  // In a little-endian word, the first code is the low half of the first byte.
  if (format_ == Format::kInt4) values = {values.data(), DType::kInt4Pair, {rows, values_->row_bytes()}};
  Excerpt excerpt{.matrix = {.format = format_, .values = values},
                  .window = {skipped, window.rows, window.first_column, window.columns}};
  char* const first_value = values.data<char>() + skipped * values_->row_bytes();
  checkpoint_->read(*values_, window.first_row, window.rows, first_value);
  if (format_ == Format::kPlain) return excerpt;

  const auto read_own_scales = scales_ == nullptr         ? &StoredWeight::read_fp8_row_scales
                               : format_ == Format::kInt4 ? &StoredWeight::read_int4_scales
                                                          : &StoredWeight::read_scales;
  (this->*read_own_scales)(window.first_row - skipped, excerpt, buffers);
  if (is_4bit(format_)) return excerpt;
  // Kernels that widen FP8 read its NaN as a number, so a step could not catch one.
  if (const uint8_t* bad = find_above(excerpt.values(), kFp8Nan, kFp8Nan - 1))
    refuse({*values_, window.first_row, first_value}, bad, "NaN", "weights must be finite");
  return excerpt;
}

void StoredWeight::read_scales(int64_t first_row, Excerpt& excerpt, ReadBuffers& buffers) const {
  const int64_t block_rows = format_ == Format::kBlockFp8 ? kScaleBlock : 1;
  const int64_t first =
      first_row / height() * ceil_div(height(), block_rows) + first_row % height() / block_rows;
  const int64_t count = ceil_div(excerpt.matrix.values.size(0), block_rows);
  excerpt.matrix.scales = rows_in(buffers.scales, *scales_, count);
  checkpoint_->read(*scales_, first, count, buffers.scales.data());
  check_scales({*scales_, first, buffers.scales.data()}, excerpt.scales(), format_);
  if (format_ == Format::kNvFp4) read_global_scale(first_row, excerpt);
}

void StoredWeight::read_int4_scales(int64_t first_row, Excerpt& excerpt, ReadBuffers& buffers) const {
  const int64_t rows = excerpt.matrix.values.size(0);
  const Tensor stored = rows_in(buffers.scales, *scales_, rows);
  checkpoint_->read(*scales_, first_row, rows, stored.data<char>());
  const int64_t count = stored.shape().elements();
  const int64_t repeats = shape_[-1] / group_size(format_) / stored.size(1);
  buffers.widened_scales.resize(count * repeats * sizeof(uint16_t));
  auto* const codes = reinterpret_cast<uint16_t*>(buffers.widened_scales.data());
  convert(stored.data(), stored.dtype(), codes, DType::kBF16, count);

  constexpr uint16_t kMagnitude = 0x7FFF;
  constexpr uint16_t kLargest = float_bits::bits_of(kLargestInt4Scale) >> 16;
  uint16_t largest = 0;  // Unlike a search, this loop vectorises.
  for (int64_t i = 0; i < count; ++i) largest = std::max<uint16_t>(largest, codes[i] & kMagnitude);
  if (largest > kLargest) {
    const int64_t index =
        std::find_if(codes, codes + count, [](uint16_t code) { return (code & kMagnitude) > kLargest; }) -
        codes;
    const char* bad = stored.data<char>() + index * size_of(stored.dtype());
    refuse({*scales_, first_row, stored.data<char>()}, bad, describe(value_at(bad, stored.dtype())),
           "an INT4 scale must be within 2^33 of 0");
  }
  // Going backwards overwrites only the scales that have been repeated.
  for (int64_t i = count - 1; repeats > 1 && i >= 0; --i)
    std::fill_n(codes + i * repeats, repeats, uint16_t{codes[i]});
  excerpt.matrix.scales = {codes, DType::kBF16, {rows, stored.size(1) * repeats}};
}

void StoredWeight::read_fp8_row_scales(int64_t first_row, Excerpt& excerpt, ReadBuffers& buffers) const {
  const StoredTensor& tensor = *row_scales_;
  const int64_t count = excerpt.matrix.values.size(0);
  const int64_t rows_of_scale = rows() / count_of(tensor);
  const int64_t first = first_row / rows_of_scale / tensor.columns();
  const int64_t end = (first_row + count - 1) / rows_of_scale / tensor.columns() + 1;
  const Tensor stored = rows_in(buffers.scales, tensor, end - first);
  checkpoint_->read(tensor, first, end - first, stored.data<char>());
  buffers.row_scales.resize(count);
  for (int64_t row = 0; row < count; ++row) {
    const int64_t index = (first_row + row) / rows_of_scale - first * tensor.columns();
    const char* element = stored.data<char>() + index * size_of(tensor.dtype);
    const float scale = buffers.row_scales[row] = value_at(element, tensor.dtype);
    if (!std::isfinite(scale) || scale < 0)
      refuse({tensor, first, stored.data<char>()}, element, describe(scale), kScaleRule);
  }

  // A matrix with one scale is block FP8 whose blocks all have that scale.
  const Shape blocks = divided({count, shape_[-1]}, kScaleBlock, kScaleBlock);
  buffers.widened_scales.resize(blocks.elements() * sizeof(float));
  excerpt.matrix.scales = {buffers.widened_scales.data(), DType::kF32, blocks};
  std::fill_n(excerpt.matrix.scales.data<float>(), blocks.elements(),
              is_per_channel() ? 1 : buffers.row_scales.front());
  if (is_per_channel()) excerpt.matrix.row_scales = {buffers.row_scales.data(), DType::kF32, {count}};
}

void StoredWeight::read_global_scale(int64_t row, Excerpt& excerpt) const {
  const StoredTensor& tensor = *row_scales_;
  const int64_t index = row / (rows() / count_of(tensor));
  std::vector<char> its_row(tensor.row_bytes());
  checkpoint_->read(tensor, index / tensor.columns(), 1, its_row.data());
  const float stored = value_at(&its_row[index % tensor.columns() * size_of(tensor.dtype)], tensor.dtype);
  excerpt.row_scale = global_scale_divides_ ? 1 / stored : stored;
  excerpt.matrix.global_scale = global_scale_divides_ ? stored : 1 / stored;
  if (std::isfinite(stored) && std::isfinite(excerpt.row_scale) && stored >= 0) return;
  throw InvalidInput(text(tensor.label(), " is ", describe(stored), ", but must be finite and ",
                          global_scale_divides_ ? "far enough above 0 to divide by" : "not negative"));
}

}  // namespace shunter
