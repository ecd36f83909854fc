#include "device/cuda/driver.h"

#include <vector>

namespace shunter::cuda {

void* driver_function(const char* name) {
  constexpr int kVersion = 12050;  // CUDA 12.5 is the first with streams in green contexts.
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault), "loading the driver");
  require(function != nullptr, "the NVIDIA driver has no ", name);
  return function;
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  SHUNTER_DRIVER(cuGetErrorString)(status, &reason);
  throw Error(text("CUDA failed while ", action, ": ", reason != nullptr ? reason : "unknown error"));
}

void load_module_of(const void* kernel) {
  cudaFunction_t function = nullptr;
  check(cudaGetFuncBySymbol(&function, kernel), "loading a kernel");
  CUmodule module = nullptr;
  check(SHUNTER_DRIVER(cuFuncGetModule)(&module, function), "finding a kernel's module");
  unsigned count = 0;
  check(SHUNTER_DRIVER(cuModuleGetFunctionCount)(&count, module), "counting a module's kernels");
  std::vector<CUfunction> functions(count);
  check(SHUNTER_DRIVER(cuModuleEnumerateFunctions)(functions.data(), count, module),
        "listing a module's kernels");
  for (CUfunction each : functions) check(SHUNTER_DRIVER(cuFuncLoad)(each), "loading a kernel");
}

OnGpu::OnGpu(int index) {
  static const auto get_context = SHUNTER_DRIVER(cuCtxGetCurrent);
  static const auto set_context = SHUNTER_DRIVER(cuCtxSetCurrent);
  if (get_context(&previous_) == CUDA_SUCCESS && previous_ != nullptr) restore_ = set_context;
  check(cudaSetDevice(index), "selecting the device");
  cudaThreadExchangeStreamCaptureMode(&mode_);
}

OnGpu::~OnGpu() {
  cudaThreadExchangeStreamCaptureMode(&mode_);
  if (restore_ != nullptr) restore_(previous_);
}

}  // namespace shunter::cuda
