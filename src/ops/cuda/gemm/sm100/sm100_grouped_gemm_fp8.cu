#include "ops/cuda/gemm/sm100/sm100_grouped_gemm.cuh"

namespace shunter::cuda {

template <>
struct sm100::Recipe<Format::kBlockFp8> {
  using Element = cutlass::float_e4m3_t;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_128>;
};

template void sm100_grouped_gemm<Format::kBlockFp8>(const Queue&, const Pass&, void*);

}  // namespace shunter::cuda
