#pragma once

#include "engine/capacity.h"
#include "model/model.h"
#include "shunter/engine.h"

namespace shunter {

/// Shares a device's memory between weights, working memory and the KV cache, before any is allocated.
/// `options` have been resolved. Throws InvalidInput, with the sizes, if they do not fit.
Capacity plan_memory(const EngineOptions& options, const ModelPlan& model, const MemoryUse& memory);

}  // namespace shunter
