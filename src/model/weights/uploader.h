#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "model/weights/weight_source.h"

namespace shunter {

/// Queues a copy from the host to one rank's device.
using Upload = std::function<void(void* to, const void* from, int64_t bytes)>;

/// Lays a microscaled weight's scales out in tiles. A band is the tiles of 128 rows. Runs of rows may start
/// and end inside one, and may come in any order and from any thread.
class ScaleTiler {
 public:
  /// `scales` is [rows, groups] on the host, strided: those of the piece's rows from `first_row` on.
  /// `bands` are the ones that the piece touches.
  void write(const Tensor& scales, const Weight& weight, const Piece& piece, int64_t first_row,
             const Tensor& bands, const Upload& upload);

 private:
  struct PartialBand {
    std::vector<uint8_t> tiles;
    int64_t rows = 0;
  };

  std::mutex mutex_;
  std::map<const void*, PartialBand> partial_;  // The key is the band's place on its device.
};

/// Copies a checkpoint's values to their place on the device, in the form that is kept there. Each thread has
/// its own.
class Uploader {
 public:
  explicit Uploader(ScaleTiler& tiler) : tiler_(tiler) {}

  /// `from` holds the piece's rows from `first_row` on.
  void write(const Excerpt& from, const PieceRead& read, int64_t first_row, const Upload& upload);

 private:
  Tensor narrowed_indices(const Excerpt& from, const PieceRead& read, int64_t first_row);
  Tensor widened(const Excerpt& from, const Weight& weight, DType dtype);
  /// `from` is strided, and is converted to the type of `to` unless both have one-byte elements.
  void copy(const Tensor& from, const Tensor& to, bool transposed, const Upload& upload);

  ScaleTiler& tiler_;
  std::vector<char> widened_;
  std::vector<char> staged_;
  std::vector<float> row_scales_;
};

}  // namespace shunter
