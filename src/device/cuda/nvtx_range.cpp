#include <nvtx3/nvToolsExt.h>

#include "device/trace_range.h"

namespace shunter {

TraceRange::TraceRange(const char* name) { nvtxRangePushA(name); }

TraceRange::~TraceRange() { nvtxRangePop(); }

}  // namespace shunter
