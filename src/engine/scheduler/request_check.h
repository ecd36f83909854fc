#pragma once

#include "engine/scheduler/sequence.h"

namespace shunter {

/// Turns a request into a sequence that has no id yet. Throws InvalidInput if the engine cannot serve it.
Sequence check_request(Request request, const EngineInfo& engine);

/// Throws InvalidInput unless there are from 1 to `most` whole masks, each of which allows a token.
void check_masks(std::span<const uint32_t> masks, int vocabulary, int most);

}  // namespace shunter
