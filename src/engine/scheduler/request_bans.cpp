#include "engine/scheduler/request_bans.h"

#include <bit>
#include <set>
#include <utility>

#include "ops/token_bans.h"

namespace shunter {

void append_bans(const SamplingParams& params, int prompt_length, int vocabulary,
                 std::vector<LogitBias>& records) {
  const auto append = [&](TokenBan ban) { records.push_back(std::bit_cast<LogitBias>(ban)); };
  if (!params.allowed_token_ids.empty()) {
    int32_t gap = 0;
    for (const int32_t token : std::set(params.allowed_token_ids.begin(), params.allowed_token_ids.end())) {
      if (gap < token) append(TokenBan::range(gap, token));
      gap = token + 1;
    }
    append(TokenBan::range(gap, vocabulary));
  }
  for (const std::vector<int32_t>& word : params.bad_words) {
    const auto parts = static_cast<int32_t>(word.size()) - 1;
    for (int32_t part = 0; part < parts; ++part) append(TokenBan::word_part(word[part]));
    append(TokenBan::word_end(word.back(), parts));
  }
  if (params.min_tokens > 0) {
    for (const auto* tokens : {&params.stop_token_ids, &params.ignored_eos_ids}) {
      for (const int32_t token : *tokens)
        append(TokenBan::before_position(token, prompt_length + params.min_tokens));
    }
  }
  if (params.thinking_budget) {
    const auto& [tokens, end_token, start_token] = *params.thinking_budget;
    const int position = prompt_length + (start_token ? 1 : 0) + tokens;
    for (const auto& [first, end] : {std::pair(0, end_token), std::pair(end_token + 1, vocabulary)}) {
      for (const TokenBan ban : TokenBan::while_thinking(first, end, position, end_token, start_token))
        append(ban);
    }
  }
}

}  // namespace shunter
