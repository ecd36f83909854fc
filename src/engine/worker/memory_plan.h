#pragma once

#include "engine/common/capacity.h"
#include "engine/common/settings.h"
#include "model/model.h"

namespace shunter {

/// What a rank finds on its device.
struct DeviceBudget {
  MemoryUse memory;  // It was measured before any rank took its part.
  int sharers = 1;
  int64_t peer_bytes = 0;  // The size of this rank's communication buffers.
};

/// Shares a rank's part of a device's memory between weights, working memory and the KV cache, before any is
/// allocated.  Throws InvalidInput, with the sizes, if they do not fit.
Capacity plan_memory(const EngineSettings& settings, const ModelPlan& model, const DeviceBudget& budget);

}  // namespace shunter
