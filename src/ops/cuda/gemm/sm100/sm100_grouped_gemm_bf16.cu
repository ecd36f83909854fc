#include "ops/cuda/gemm/sm100/sm100_grouped_gemm.cuh"

namespace shunter::cuda {

template <>
struct sm100::Recipe<Format::kPlain> {
  using Element = cutlass::bfloat16_t;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100;
  using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
};

template void sm100_grouped_gemm<Format::kPlain>(const Queue&, const Pass&, void*);

}  // namespace shunter::cuda
