#include "ops/cuda/gemm/sm100/sm100_grouped_gemm.cuh"

namespace shunter::cuda {

template <>
struct sm100::Recipe<Format::kMxFp4> {
  using Element = cutlass::mx_float4_t<cutlass::float_e2m1_t>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf4Sm100;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_256>;
};

template void sm100_grouped_gemm<Format::kMxFp4>(const Queue&, const Pass&, void*);

}  // namespace shunter::cuda
