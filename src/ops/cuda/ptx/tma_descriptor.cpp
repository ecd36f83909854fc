#include "ops/cuda/ptx/tma_descriptor.h"

#include <array>

#include "device/cuda/driver.h"

namespace shunter::cuda {
namespace {

/// The matrices lie `matrix_stride_bytes` apart, and a tile has rows from `tile_matrices` of them.
CUtensorMap encode_stack(const MatrixStack& stack, int64_t matrix_stride_bytes, int tile_rows,
                         int64_t tile_matrices) {
  static auto* const encode = SHUNTER_DRIVER(cuTensorMapEncodeTiled);
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes{wide(stack.row_bytes), wide(stack.rows), wide(stack.matrices)};
  const std::array strides{wide(stack.row_stride_bytes), wide(matrix_stride_bytes)};
  const std::array<cuuint32_t, 3> tile{kTileRowBytes, static_cast<cuuint32_t>(tile_rows),
                                       static_cast<cuuint32_t>(tile_matrices)};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map{};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(stack.data),
                                 sizes.data(), strides.data(), tile.data(), steps.data(),
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "cannot map ", stack.matrices, " x ", stack.rows, " rows of ",
          stack.row_bytes, " bytes, ", stack.row_stride_bytes, " apart, at ", stack.data, ": driver error ",
          status);
  return map;
}

}  // namespace

CUtensorMap tma_descriptor(const MatrixStack& stack, int tile_rows) {
  return encode_stack(stack, stack.row_stride_bytes * stack.rows, tile_rows, 1);
}

CUtensorMap subtile_descriptor(const void* data, int64_t rows, int64_t row_bytes, int tile_rows,
                               int64_t subtiles) {
  return encode_stack({data, kTileRowBytes, row_bytes, rows, row_bytes / kTileRowBytes}, kTileRowBytes,
                      tile_rows, subtiles);
}

}  // namespace shunter::cuda
