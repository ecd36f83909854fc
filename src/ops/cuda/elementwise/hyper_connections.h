#pragma once

#include "ops/cuda/launch/kernels.h"
#include "ops/hyper_connections.h"

namespace shunter::cuda {

void hyper_connect(const Queue& queue, const HyperConnect& op);

}  // namespace shunter::cuda
