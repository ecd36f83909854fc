#include "ops/cuda/attention/subtile_descriptor.h"

#include <array>

#include "device/cuda/driver.h"

namespace shunter::cuda {

CUtensorMap subtile_descriptor(const void* data, int64_t rows, int64_t row_bytes, int tile_rows,
                               int64_t subtiles) {
  static auto* const encode = SHUNTER_DRIVER(cuTensorMapEncodeTiled);
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes{wide(kTileRowBytes), wide(rows), wide(row_bytes / kTileRowBytes)};
  const std::array strides{wide(row_bytes), wide(kTileRowBytes)};
  const std::array<cuuint32_t, 3> tile{kTileRowBytes, static_cast<cuuint32_t>(tile_rows),
                                       static_cast<cuuint32_t>(subtiles)};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(data), sizes.data(), strides.data(),
             tile.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "cannot map ", rows, " rows of ", row_bytes, " bytes at ", data,
          ": driver error ", status);
  return map;
}

}  // namespace shunter::cuda
