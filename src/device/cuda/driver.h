#pragma once

#include <cuda.h>

#include "device/cuda/cuda_device.h"

/// Looks up a function of the driver API, as in SHUNTER_DRIVER(cuMemMap)(address, ...).
#define SHUNTER_DRIVER(name) (reinterpret_cast<decltype(name)*>(::shunter::cuda::driver_function(#name)))

namespace shunter::cuda {

/// Functions are looked up through the runtime, so that the library links and starts without a driver.
void* driver_function(const char* name);

void check(CUresult status, const char* action);

/// Selects a GPU for a scope. Calls come on the user's threads, whose current context is theirs to keep: it
/// may be a rank's green one. Some other thread may be capturing a graph, which by default forbids every
/// thread to query a stream.
class OnGpu {
 public:
  explicit OnGpu(int index);
  ~OnGpu();
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

 private:
  CUcontext previous_ = nullptr;
  decltype(cuCtxSetCurrent)* restore_ = nullptr;  ///< Null if the thread had no context.
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace shunter::cuda
