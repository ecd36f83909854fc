#pragma once

#include <set>
#include <string>

#include "device/cuda/cuda_device.h"
#include "ops/cuda/gemm/selector/kernel_table.h"
#include "ops/ops.h"

namespace shunter::cuda {

/// Runs each GEMM of one stream on the kernel that the table picks. SHUNTER_LOG_GEMMS=1 prints the first use
/// of each kernel for each weight shape. SHUNTER_GEMM=NAME does too, and forces that kernel where it can.
class GemmSelector {
 public:
  /// Checks each of Blackwell's kernels that it will use, and leaves out those that fail.
  GemmSelector(CudaDevice& device, Stream& stream, const Queue& queue, KernelSet kernels);

  [[nodiscard]] bool has_sm90_kernels() const { return target_.has_sm90_kernels; }
  [[nodiscard]] GemmChoice select(const GemmQuery& query) const;
  void run(const Gemm& op);
  void run(const FusedGemv& op);

 private:
  void check_blackwell_kernels(Device& device, Stream& stream);
  void launch(const GemmCall& call);

  Queue queue_;
  GemmTarget target_;
  std::string forced_;
  bool logs_;
  std::set<std::string> logged_;
  Memory workspace_memory_;
  Tensor workspace_;
};

}  // namespace shunter::cuda
