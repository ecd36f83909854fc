#pragma once

#include <cuda_runtime_api.h>

#include "comm/expert_parallel/protocol/stages.h"

namespace shunter::comm::kernels {

/// Loads every kernel ahead of use. Lazy loading at a first launch would wait for any kernel that is running.
void load();
void launch(const Plan& plan, const Stage& stage, int serial, int sms, cudaStream_t stream);
/// Writes the GPU's `now_ns` to `now`.
void read_clock(int64_t* now, cudaStream_t stream);

}  // namespace shunter::comm::kernels
