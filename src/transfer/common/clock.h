#pragma once

#include <algorithm>
#include <chrono>

#include "shunter/transfer_options.h"

namespace shunter::transfer {

using Clock = std::chrono::steady_clock;

/// Converts a timeout to clock ticks. It saturates at about 30 years, so that infinity can be added to a
/// time.
inline Clock::duration ticks(Seconds time) {
  return std::chrono::duration_cast<Clock::duration>(std::min(time, Seconds(1e9)));
}

}  // namespace shunter::transfer
