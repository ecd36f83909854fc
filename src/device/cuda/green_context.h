#pragma once

#include <cuda_runtime_api.h>

#include "device/device.h"

struct CUgreenCtx_st;

namespace shunter::cuda {

/// One of a GPU's equal and disjoint sets of SMs. Kernels on its streams run only there, inside graphs too.
class GreenContext {
 public:
  GreenContext(int gpu, GpuShare share);

  [[nodiscard]] int sm_count() const { return sm_count_; }
  [[nodiscard]] cudaStream_t create_stream() const;

 private:
  std::shared_ptr<CUgreenCtx_st> context_;
  int sm_count_ = 0;
};

}  // namespace shunter::cuda
