#pragma once

#include "engine/scheduler/sequence.h"

namespace shunter {

/// Turns requests into sequences that have no ids yet. Throws InvalidInput if the engine cannot serve one.
std::vector<Sequence> check_requests(std::vector<Request> requests, const EngineInfo& engine);

/// Throws InvalidInput unless there are from 1 to `most` whole masks, each of which allows a token.
void check_masks(std::span<const uint32_t> masks, int vocabulary, int most);

}  // namespace shunter
