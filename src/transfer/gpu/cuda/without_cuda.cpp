#include "transfer/gpu/gpu_memory.h"

namespace shunter::transfer {

std::unique_ptr<GpuMemory> open_gpu_memory(int index) { throw InvalidInput(cuda_obstacle(index)); }

}  // namespace shunter::transfer
