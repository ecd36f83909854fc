#include "device/device.h"

#include <thread>

#include "base/check.h"
#include "device/host_copier.h"
#include "device/host_written.h"
#include "device/peer_memory.h"

namespace shunter {

void Event::wait(const Deadline& deadline) const {
  while (!done()) {
    require(!deadline.passed(), "the device did not finish its work within ", deadline.budget().count(),
            " s");
    std::this_thread::yield();
  }
}

void Stream::synchronize(const Deadline& deadline) {
  const auto event = create_event();
  event->record();
  event->wait(deadline);
}

#ifndef SHUNTER_WITH_CUDA
std::vector<std::string> visible_gpus() { return {}; }

std::string cuda_obstacle(int /*index*/) { return "this build of Shunter was made without the CUDA toolkit"; }

std::unique_ptr<Device> open_cuda(int index, GpuShare /*share*/) { throw InvalidInput(cuda_obstacle(index)); }

HostWrittenWords cuda::gdrcopy_words(int gpu, int64_t /*count*/) { throw InvalidInput(cuda_obstacle(gpu)); }

std::unique_ptr<PeerMemory> cuda::gpu_peer_memory(Device& /*device*/, int gpu) {
  throw InvalidInput(cuda_obstacle(gpu));
}

std::unique_ptr<HostCopier> cuda::gpu_host_copier(Device& /*device*/) { throw InvalidInput(cuda_obstacle()); }

Memory cuda::pin_host_memory(int gpu, void* /*data*/, int64_t /*bytes*/) {
  throw InvalidInput(cuda_obstacle(gpu));
}

int cuda::nearest_numa_node(int gpu) { throw InvalidInput(cuda_obstacle(gpu)); }
#endif

}  // namespace shunter
