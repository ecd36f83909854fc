#pragma once

#include "ops/cuda/ptx/tma_descriptor.h"

namespace shunter::cuda {

/// Describes dense rows to TMA so that one copy brings several subtiles, each 128 bytes of `tile_rows` rows.
/// A `TileOrigin`'s `matrix` is then its first subtile, and its `byte` is 0.
CUtensorMap subtile_descriptor(const void* data, int64_t rows, int64_t row_bytes, int tile_rows,
                               int64_t subtiles);

}  // namespace shunter::cuda
