#pragma once

#include <memory>
#include <string>

#include "device/cuda/cuda_device.h"
#include "ops/cuda/launch/kernels.h"
#include "ops/gqa.h"
#include "ops/mla.h"
#include "ops/model_shape.h"

namespace shunter::cuda {

class CudnnAttention;

/// Attention without Hopper's own kernels. cuDNN takes the prefill spans for which it is faster, and the
/// portable kernels take the rest. Only the host's copy of the spans shows which those are, so a CUDA graph
/// of a step never calls cuDNN.
class BlackwellAttention {
 public:
  BlackwellAttention(CudaDevice& device, Stream& stream, const Queue& queue);
  ~BlackwellAttention();
  BlackwellAttention(const BlackwellAttention&) = delete;
  BlackwellAttention& operator=(const BlackwellAttention&) = delete;

  /// Sets cuDNN up for these heads and checks it. If it is missing, refuses or is wrong, this logs why and
  /// leaves it out. Throws only if the GPU can no longer be used.
  void start_cudnn(const ModelShape& shape);
  void stop_cudnn();

  /// Covers the spans that do not decode. Returns whether it wrote to `quantized` instead of `out`.
  bool gqa_prefill(const Gqa& op);
  void expanded_mla(const ExpandedMla& op);
  /// The kernels that the last of those two calls ran.
  [[nodiscard]] std::string path() const;

 private:
  /// Calls `by_cudnn(index)` for each span from `first` on that cuDNN takes, and `by_portable(first, end)`
  /// for each run of the others.
  template <typename Op, typename One, typename Run>
  void divide(const Op& op, const Batch& batch, int first, const One& by_cudnn, const Run& by_portable);

  CudaDevice& device_;
  Stream& stream_;
  Queue queue_;
  std::unique_ptr<CudnnAttention> cudnn_;
  bool ran_cudnn_ = false;
  bool ran_portable_ = false;
};

}  // namespace shunter::cuda
