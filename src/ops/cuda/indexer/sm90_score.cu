// The indexer's scores on WGMMA.

#include "ops/cuda/indexer/score.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

namespace shunter::cuda {
namespace {

struct MultiplyWithWgmma {
  __device__ void operator()(scoring::Products& products, const Fp8* keys, const Fp8* queries,
                             const auto& meanwhile) const {
    const WgmmaOperand rows(keys);
    const WgmmaOperand columns(queries);
    fence_registers(products);
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < kIndexerDim; byte += kWgmmaBytes)
      wgmma_ss<true>(products, rows.at(byte), columns.at(byte), byte > 0);
    wgmma_commit();
    meanwhile();
    wgmma_wait<0>();
    fence_registers(products);
  }
};

}  // namespace

void score_keys(const Queue& queue, const SelectKeys& op, const IndexerPlan& plan, int round) {
  scoring::launch_scoring<MultiplyWithWgmma>(queue, op, plan, round);
}

}  // namespace shunter::cuda
