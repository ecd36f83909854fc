#include "ops/ops.h"

#include "base/check.h"
#include "base/environment.h"
#include "ops/cpu/cpu_ops.h"
#include "ops/cuda/cuda_ops.h"

namespace shunter {

KernelSet chosen_kernels() {
  const std::string name = environment("SHUNTER_KERNELS");
  if (name.empty() || name == "native") return KernelSet::kNative;
  require<InvalidInput>(name == "portable" || name == "blackwell",
                        "SHUNTER_KERNELS must be native, portable or blackwell, not '", name, "'");
  return name == "portable" ? KernelSet::kPortable : KernelSet::kBlackwell;
}

std::unique_ptr<Ops> create_ops([[maybe_unused]] Device& device, Stream& stream,
                                [[maybe_unused]] KernelSet kernels) {
#ifdef SHUNTER_WITH_CUDA
  if (device.kind() == DeviceKind::kCuda) return cuda::create_ops(device, stream, kernels);
#endif
  return cpu::create_ops(stream);
}

}  // namespace shunter
