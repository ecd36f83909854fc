#pragma once

#include <memory>

#include "engine/sequence.h"

namespace shunter {

/// Turns a request into a sequence that has no id yet. Throws InvalidInput if the engine cannot serve it.
std::unique_ptr<Sequence> check_request(Request request, const EngineInfo& engine);

}  // namespace shunter
