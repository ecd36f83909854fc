#include "comm/backend/backend.h"
#include "device/device.h"

namespace shunter::comm {

std::unique_ptr<Backend> cuda_backend(int gpu, int /*sms*/) { throw InvalidInput(cuda_obstacle(gpu)); }

}  // namespace shunter::comm
