#include "ops/ops.h"

#include <cstdlib>
#include <string_view>

#include "base/check.h"
#include "ops/cpu/cpu_ops.h"
#include "ops/cuda/cuda_ops.h"

namespace shunter {

KernelSet chosen_kernels() {
  const char* variable = std::getenv("SHUNTER_KERNELS");  // NOLINT(concurrency-mt-unsafe): nothing sets it.
  const std::string_view name = variable != nullptr ? variable : "";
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
