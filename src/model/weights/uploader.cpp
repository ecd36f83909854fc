#include "model/weights/uploader.h"

#include <algorithm>
#include <cstring>

#include "base/numbers.h"

namespace shunter {
namespace {

/// Puts `scales` into one band's tiles, from its row `first_row` on.
void tile_rows(const Tensor& scales, int64_t first_row, std::vector<uint8_t>& band) {
  const int64_t tiles_across = std::ssize(band) / kScaleTileBytes;
  const int64_t row_bytes = scales.size(1) * size_of(scales.dtype());
  const int64_t row_stride = scales.stride(0) * size_of(scales.dtype());
  const int64_t whole_tiles = row_bytes / kScaleTileWidth;
  const int64_t bytes_left = row_bytes % kScaleTileWidth;
  for (int64_t row = 0; row < scales.size(0); ++row) {
    const uint8_t* from = scales.data<uint8_t>() + row * row_stride;
    uint8_t* to = band.data() + scale_offset(first_row + row, 0, tiles_across);
    for (int64_t tile = 0; tile < whole_tiles; ++tile)
      std::memcpy(to + tile * kScaleTileBytes, from + tile * kScaleTileWidth, kScaleTileWidth);
    if (bytes_left > 0)
      std::memcpy(to + whole_tiles * kScaleTileBytes, from + whole_tiles * kScaleTileWidth, bytes_left);
  }
}

}  // namespace

void ScaleTiler::write(const Tensor& scales, const Weight& weight, const Piece& piece, int64_t first_row,
                       const Tensor& bands, const Upload& upload) {
  // Rows count from the start of the piece's first band.
  const int64_t begin = weight.row_in_band(piece) + first_row;
  const int64_t end = begin + scales.size(0);
  const int64_t matrix_end = weight.shape[-2] - piece.to_row % weight.shape[-2] + weight.row_in_band(piece);
  const int64_t band_bytes = bands.size(1);
  for (int64_t row = begin; row < end;) {
    const int64_t index = row / kScaleTileRows;
    const int64_t rows = std::min(end, (index + 1) * kScaleTileRows) - row;
    const int64_t band_rows = std::min<int64_t>(matrix_end - index * kScaleTileRows, kScaleTileRows);
    void* const place = bands[index].data();
    const auto add_to = [&](std::vector<uint8_t>& tiles) {
      tiles.resize(band_bytes);
      tile_rows(scales.slice(0, row - begin, rows), row % kScaleTileRows, tiles);
      upload(place, tiles.data(), band_bytes);
    };
    if (rows == band_rows) {
      std::vector<uint8_t> tiles;
      add_to(tiles);
    } else {
      // Each run sends the band again. The lock orders the copies, so the last has the rows of all.
      const std::scoped_lock lock(mutex_);
      PartialBand& band = partial_[place];
      add_to(band.tiles);
      if ((band.rows += rows) == band_rows) partial_.erase(place);
    }
    row += rows;
  }
}

void Uploader::write(const Excerpt& from, const PieceRead& read, int64_t first_row, const Upload& upload) {
  const Weight& weight = *read.weight;
  const Piece& piece = *read.piece;
  const Matrix& out = read.out;
  const int64_t rows = piece.transposed ? from.window.columns : from.window.rows;
  const Tensor values = out.values.slice(0, first_row, rows);
  if (weight.role == Role::kIndices)
    return upload(values.data(), narrowed_indices(from, read, first_row).data(), values.bytes());
  const bool is_changed = from.matrix.format != out.format() || weight.offset != 0 || weight.multiplier != 1;
  copy(is_changed ? widened(from, weight, values.dtype()) : from.values(), values, piece.transposed, upload);

  if (out.format() == Format::kBlockFp8) {
    // A window of per-tensor or per-channel FP8 may straddle blocks, which all have the same scale.
    const Tensor scales = from.scales()
                              .first(ceil_div(from.window.rows, kScaleBlock))
                              .slice(1, 0, ceil_div(from.window.columns, kScaleBlock));
    copy(scales, out.scales.slice(0, first_row / kScaleBlock, ceil_div(rows, kScaleBlock)), piece.transposed,
         upload);
  } else if (out.scales) {
    tiler_.write(from.scales(), weight, piece, first_row, out.scales, upload);
  }
  if (!out.row_scales) return;
  row_scales_.assign(rows, from.row_scale);
  if (const Tensor& stored = from.matrix.row_scales)
    std::copy_n(stored.data<float>() + from.window.first_row, rows, row_scales_.begin());
  const Tensor row_scales = out.row_scales.slice(0, first_row, rows);
  upload(row_scales.data(), row_scales_.data(), row_scales.bytes());
}

Tensor Uploader::narrowed_indices(const Excerpt& from, const PieceRead& read, int64_t first_row) {
  const Tensor stored = from.values();
  const int64_t limit = read.weight->index_limit;
  widened_.resize(stored.shape().elements() * sizeof(int32_t));
  const Tensor indices(widened_.data(), DType::kI32, stored.shape());
  for (int64_t i = 0; i < stored.shape().elements(); ++i) {
    const int64_t index =
        stored.dtype() == DType::kI64 ? stored.data<int64_t>()[i] : stored.data<int32_t>()[i];
    if (index < 0 || index >= limit) {
      throw InvalidInput(text(read.rows.values->label(), " has ", index, " at row ",
                              first_row + i / stored.size(1), ", column ", i % stored.size(1),
                              ", but config.json implies one from 0 to ", limit - 1));
    }
    indices.data<int32_t>()[i] = static_cast<int32_t>(index);
  }
  return indices;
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

void Uploader::copy(const Tensor& from, const Tensor& to, bool transposed, const Upload& upload) {
  const int64_t element = size_of(to.dtype());
  const DType stored = element == 1 ? to.dtype() : from.dtype();
  if (stored == to.dtype() && !transposed && from.is_dense())
    return upload(to.data(), from.data(), to.bytes());

  const int64_t width = from.size(1);
  staged_.resize(to.bytes() + width * element);
  char* const spare_row = staged_.data() + to.bytes();
  for (int64_t row = 0; row < from.size(0); ++row) {
    convert(from[row].data(), stored, transposed ? spare_row : &staged_[row * width * element], to.dtype(),
            width);
    for (int64_t i = 0; transposed && i < width; ++i)
      std::memcpy(&staged_[(i * from.size(0) + row) * element], spare_row + i * element, element);
  }
  upload(to.data(), staged_.data(), to.bytes());
}

}  // namespace shunter
