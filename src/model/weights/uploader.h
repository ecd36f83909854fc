#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/stored_weight.h"
#include "device/device.h"
#include "model/weights/weight_source.h"

namespace shunter {

/// Lays a microscaled weight's scales out in tiles. A band is the tiles of 128 rows. Runs of rows may start
/// and end inside one, if they come in order.
class ScaleTiler {
 public:
  /// `scales` is [rows, groups] bytes on the host, strided. Its first row is `first_row` of `bands`.
  void write(const Tensor& scales, int64_t first_row, const Tensor& bands, Stream& stream);

 private:
  std::vector<uint8_t> staged_;
};

/// Copies a checkpoint's values to their place on the device, in the form that is kept there.
class Uploader {
 public:
  /// `out` is the piece's rows of the weight, and `from` holds those from `first_row` on.
  void write(const Excerpt& from, const Weight& weight, const Piece& piece, const Matrix& out,
             int64_t first_row, Stream& stream);

 private:
  Tensor widened(const Excerpt& from, const Weight& weight, DType dtype);
  /// `from` is strided, and is converted to the type of `to` unless both have one-byte elements.
  void copy(const Tensor& from, const Tensor& to, bool transposed, Stream& stream);

  ScaleTiler tiler_;
  std::vector<char> widened_;
  std::vector<char> staged_;
  std::vector<float> row_scales_;
};

}  // namespace shunter
