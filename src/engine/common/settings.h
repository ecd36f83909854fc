#pragma once

#include "shunter/engine.h"

namespace shunter {

/// Checks the options and replaces each "auto", and each 0 that stands for a default of the device. Those
/// that depend on the model or on memory are left to `plan_memory`. Throws InvalidInput.
EngineOptions resolve_options(EngineOptions options);

}  // namespace shunter
