#include "ops/ops.h"

#include "ops/cpu/cpu_ops.h"
#include "ops/cuda/cuda_ops.h"

namespace shunter {

std::unique_ptr<Ops> create_ops([[maybe_unused]] Device& device, Stream& stream) {
#ifdef SHUNTER_WITH_CUDA
  if (device.kind() == DeviceKind::kCuda) return cuda::create_ops(device, stream);
#endif
  return cpu::create_ops(stream);
}

}  // namespace shunter
