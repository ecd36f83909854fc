#include "ops/cuda/gemm/sm100/sm100_grouped_gemm.cuh"

namespace shunter::cuda {

template <>
struct sm100::Recipe<Format::kMxFp8> {
  using Element = cutlass::mx_float8_t<cutlass::float_e4m3_t>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_128>;
};

template void sm100_grouped_gemm<Format::kMxFp8>(const Queue&, const Pass&, void*);

}  // namespace shunter::cuda
