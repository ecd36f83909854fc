#include "model/weights/uploader.h"

#include <cstring>

#include "base/numbers.h"

namespace shunter {

void ScaleTiler::write(const Tensor& scales, int64_t first_row, const Tensor& bands, Stream& stream) {
  const int64_t skipped = first_row % kScaleTileRows;
  const Tensor touched =
      bands.slice(0, first_row / kScaleTileRows, ceil_div(skipped + scales.size(0), kScaleTileRows));
  // The last run's last band is this one's first, and is sent again with the new rows in it.
  staged_.erase(staged_.begin(), staged_.end() - (skipped > 0 ? bands.size(1) : 0));
  staged_.resize(touched.bytes());

  const int64_t tiles_across = bands.size(1) / kScaleTileBytes;
  const int64_t whole_tiles = scales.size(1) / kScaleTileGroups;
  const int64_t groups_left = scales.size(1) % kScaleTileGroups;
  for (int64_t row = 0; row < scales.size(0); ++row) {
    const uint8_t* from = scales.data<uint8_t>() + row * scales.stride(0);
    uint8_t* to = staged_.data() + scale_offset(skipped + row, 0, tiles_across);
    for (int64_t tile = 0; tile < whole_tiles; ++tile)
      std::memcpy(to + tile * kScaleTileBytes, from + tile * kScaleTileGroups, kScaleTileGroups);
    if (groups_left > 0)
      std::memcpy(to + whole_tiles * kScaleTileBytes, from + whole_tiles * kScaleTileGroups, groups_left);
  }
  stream.copy(touched.data(), staged_.data(), touched.bytes());
}

void Uploader::write(const Excerpt& from, const Weight& weight, const Piece& piece, const Matrix& out,
                     int64_t first_row, Stream& stream) {
  const int64_t rows = piece.transposed ? from.window.columns : from.window.rows;
  const Tensor values = out.values.slice(0, first_row, rows);
  const bool is_changed = from.matrix.format != out.format() || weight.offset != 0 || weight.multiplier != 1;
  copy(is_changed ? widened(from, weight, values.dtype()) : from.values(), values, piece.transposed, stream);

  if (out.format() == Format::kBlockFp8) {
    copy(from.scales(), out.scales.slice(0, first_row / kScaleBlock, ceil_div(rows, kScaleBlock)),
         piece.transposed, stream);
  } else if (out.scales) {
    tiler_.write(from.scales(), weight.row_in_band(piece) + first_row, out.scales, stream);
  }
  if (!out.row_scales) return;
  row_scales_.assign(rows, from.row_scale);
  const Tensor row_scales = out.row_scales.slice(0, first_row, rows);
  stream.copy(row_scales.data(), row_scales_.data(), row_scales.bytes());
}

Tensor Uploader::widened(const Excerpt& from, const Weight& weight, DType dtype) {
  const Window& window = from.window;
  widened_.resize(window.rows * window.columns * size_of(dtype));
  const Tensor values(widened_.data(), dtype, {window.rows, window.columns});
  if (from.matrix.format != Format::kPlain) {
    decode(from.matrix, values, window.first_row, window.first_column);
    return values;
  }
  // Only a norm comes here, which is one row and is kept in F32.
  auto* norm = values.data<float>();
  convert(from.values().data(), from.values().dtype(), norm, DType::kF32, window.columns);
  for (int64_t i = 0; i < window.columns; ++i) norm[i] = (norm[i] + weight.offset) * weight.multiplier;
  return values;
}

void Uploader::copy(const Tensor& from, const Tensor& to, bool transposed, Stream& stream) {
  const int64_t element = size_of(to.dtype());
  const DType stored = element == 1 ? to.dtype() : from.dtype();
  if (stored == to.dtype() && !transposed && from.is_dense())
    return stream.copy(to.data(), from.data(), to.bytes());

  const int64_t width = from.size(1);
  staged_.resize(to.bytes() + width * element);
  char* const spare_row = staged_.data() + to.bytes();
  for (int64_t row = 0; row < from.size(0); ++row) {
    convert(from[row].data(), stored, transposed ? spare_row : &staged_[row * width * element], to.dtype(),
            width);
    for (int64_t i = 0; transposed && i < width; ++i)
      std::memcpy(&staged_[(i * from.size(0) + row) * element], spare_row + i * element, element);
  }
  stream.copy(to.data(), staged_.data(), to.bytes());
}

}  // namespace shunter
