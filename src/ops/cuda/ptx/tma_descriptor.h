#pragma once

#include <cuda.h>

#include <cstdint>

namespace shunter::cuda {

/// Tiles in shared memory are rows of this many bytes, swizzled as the tensor cores want them.
inline constexpr int kTileRowBytes = 128;

/// A stack of matrices of bytes. The address and the stride are multiples of 16.
struct MatrixStack {
  const void* data;
  int64_t row_bytes;
  int64_t row_stride_bytes;
  int64_t rows;
  int64_t matrices = 1;
};

/// Describes `stack` to TMA, for tiles of `tile_rows` rows. What lies outside a matrix arrives as zeros.
CUtensorMap tma_descriptor(const MatrixStack& stack, int tile_rows);

/// Describes dense rows to TMA so that one copy brings several subtiles, each 128 bytes of `tile_rows` rows.
/// A `TileOrigin`'s `matrix` is then its first subtile, and its `byte` is 0.
CUtensorMap subtile_descriptor(const void* data, int64_t rows, int64_t row_bytes, int tile_rows,
                               int64_t subtiles);

}  // namespace shunter::cuda
