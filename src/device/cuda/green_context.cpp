#include "device/cuda/green_context.h"

#include <vector>

#include "device/cuda/driver.h"

namespace shunter::cuda {

GreenContext::GreenContext(int gpu, GpuShare share) {
  const OnGpu on_gpu(gpu);
  CUdevResource whole{};
  check(SHUNTER_DRIVER(cuDeviceGetDevResource)(gpu, &whole, CU_DEV_RESOURCE_TYPE_SM), "counting the SMs");

  // Giving up clusters lets SMs be handed out in pairs, whatever the layout of this card.
  const unsigned each = whole.sm.smCount / share.parts / 2 * 2;
  std::vector<CUdevResource> parts(share.parts);
  auto made = static_cast<unsigned>(share.parts);
  if (each > 0) {
    check(SHUNTER_DRIVER(cuDevSmResourceSplitByCount)(parts.data(), &made, &whole, nullptr,
                                                      CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, each),
          "dividing the SMs");
  }
  require<InvalidInput>(each > 0 && made == parts.size(), "the ", whole.sm.smCount, " SMs of GPU ", gpu,
                        " cannot be divided among ", share.parts, " ranks");
  sm_count_ = static_cast<int>(parts[share.part].sm.smCount);

  CUdevResourceDesc description = nullptr;
  check(SHUNTER_DRIVER(cuDevResourceGenerateDesc)(&description, &parts[share.part], 1),
        "describing a set of SMs");
  CUgreenCtx context = nullptr;
  check(SHUNTER_DRIVER(cuGreenCtxCreate)(&context, description, gpu, CU_GREEN_CTX_DEFAULT_STREAM),
        "creating a green context");
  context_.reset(context, SHUNTER_DRIVER(cuGreenCtxDestroy));
}

cudaStream_t GreenContext::create_stream() const {
  CUstream stream = nullptr;
  check(SHUNTER_DRIVER(cuGreenCtxStreamCreate)(&stream, context_.get(), CU_STREAM_NON_BLOCKING, 0),
        "creating a stream");
  return stream;
}

}  // namespace shunter::cuda
