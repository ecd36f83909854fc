#pragma once

#include <vector>

#include "ops/sampling.h"
#include "shunter/engine.h"

namespace shunter {

/// Appends the TokenBan records for `allowed_token_ids`, `bad_words`, `min_tokens` and `thinking_budget`,
/// which must be valid.
void append_bans(const SamplingParams& params, int prompt_length, int vocabulary,
                 std::vector<LogitBias>& records);

}  // namespace shunter
