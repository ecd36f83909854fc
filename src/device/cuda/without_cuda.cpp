// NVTX comes with the CUDA toolkit, so a build without that has no ranges.

#include "device/trace_range.h"

namespace shunter {

TraceRange::TraceRange(const char* /*name*/) {}

TraceRange::~TraceRange() = default;

}  // namespace shunter
