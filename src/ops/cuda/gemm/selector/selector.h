#pragma once

#include <array>

#include "device/cuda/cuda_device.h"
#include "ops/cuda/gemm/sm100/cutlass_gemm.h"

namespace shunter::cuda {

inline bool uses_hopper_kernels(const CudaDevice& device, KernelSet kernels) {
  return device.architecture() == Architecture::kHopper && kernels == KernelSet::kNative;
}

/// Chooses the kernel behind a `Gemm`. Few rows take the skinny one on every GPU. More take Hopper's slim
/// and tiled kernels, or a staged projection, or for want of both the skinny one.
class Projector {
 public:
  /// Checks each of Blackwell's kernels that it will use, and leaves out those that fail.
  Projector(CudaDevice& device, Stream& stream, const Queue& queue, KernelSet kernels);

  [[nodiscard]] Format input_format(const Matrix& weight, int64_t rows) const;
  void repack(const Matrix& weight) const;
  void gemm(const Gemm& op) const;

 private:
  void choose_blackwell_multipliers(Device& device, Stream& stream);
  /// Whether a kernel with tiles is faster than the skinny one.
  [[nodiscard]] bool wants_tiles(const Tensor& weight, int64_t rows) const;
  void project_on_hopper(const GemmArgs& gemm, bool has_many_rows) const;
  [[nodiscard]] GroupedGemm multiplier_for(Format format) const {
    return multipliers_.at(static_cast<size_t>(format));
  }

  Queue queue_;
  bool uses_hopper_kernels_;
  std::array<GroupedGemm, 5> multipliers_{};  // By format. Null if it is not staged.
  Memory workspace_memory_;
  Tensor workspace_;
};

}  // namespace shunter::cuda
