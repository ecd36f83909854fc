#pragma once

#include <span>

#include "comm/expert_parallel/protocol/stages.h"

// How the CPU moves each stage's rows.
namespace shunter::comm {

/// Writes `values` as E4M3, with a scale for each 128 of them, and leaves them divided by their scales.
void quantize_row(std::span<float> values, Payload payload, std::byte* codes, float* scales);

/// Runs a stage on the calling thread. `serial` is its position in the step, for the timeline.
void run_on_cpu(const Plan& plan, const Stage& stage, int serial);

}  // namespace shunter::comm
