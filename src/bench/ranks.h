#pragma once

#include <functional>

#include "base/deadline.h"

// Helpers for benchmarks whose ranks are threads of this process.
namespace shunter::bench {

/// Runs `body` for each rank on a thread of its own, and throws the lowest rank's error.
void on_ranks(int ranks, const std::function<void(int rank)>& body);

/// Starts `body` on all ranks at once, and gives the time from the first start to the last end.
Seconds time_on_ranks(int ranks, const std::function<void(int rank)>& body);

}  // namespace shunter::bench
