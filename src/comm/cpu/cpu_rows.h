#pragma once

#include "comm/reduce/plan.h"

namespace shunter::comm {

/// Writes `values` as E4M3, with a scale for each 128 of them, and leaves them divided by their scales.
void quantize_row(std::span<float> values, Payload payload, std::byte* codes, float* scales);

/// Runs one call of an all-reduce on the calling thread.
void reduce_on_cpu(const ReducePlan& plan, const ReduceCall& call);

}  // namespace shunter::comm
