#pragma once

#include <cuda_runtime_api.h>

#include "comm/all_reduce/protocol/plan.h"

namespace shunter::comm::kernels {

/// Loads every kernel ahead of use. Lazy loading at a first launch would wait for any kernel that is running.
void load_reduce();
void launch(const ReducePlan& plan, const ReduceCall& call, cudaStream_t stream);

}  // namespace shunter::comm::kernels
