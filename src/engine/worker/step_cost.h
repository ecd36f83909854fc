#pragma once

#include "engine/common/capacity.h"
#include "engine/common/settings.h"
#include "model/model.h"

namespace shunter {

/// Estimates from the model's sizes alone, so that the same requests always take the same steps.
StepCost estimate_step_cost(const EngineSettings& settings, const ModelPlan& model);

}  // namespace shunter
