#pragma once

#include <vector>

#include "ops/sampling.h"
#include "shunter/engine.h"

namespace shunter {

/// The `Output::error` of a request whose own settings rule out every token.
inline constexpr const char* kNoTokenLeft =
    "no token is left that the request's structured output, allowed_token_ids and bad_words all permit";

/// Appends the TokenBan records for `allowed_token_ids`, `bad_words`, `min_tokens` and `thinking_budget`,
/// which must be valid.
void append_bans(const SamplingParams& params, int prompt_length, int vocabulary,
                 std::vector<LogitBias>& records);

}  // namespace shunter
