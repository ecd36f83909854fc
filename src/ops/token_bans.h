#pragma once

#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>

#include "ops/sampling.h"

// Rules that keep the sampler from drawing a token. The device applies them, because with drafts and with
// steps in flight only it knows a row's position and the tokens before it.
namespace shunter {

/// A slot's bans follow its biases in `Sample::biases`, and count in `SamplingRow::bias_count`.
class TokenBan {
 public:
  /// A row's scores for the tokens from `first` up to `end` are lowered to `ceiling`.
  struct Effect {
    int32_t first = 0;
    int32_t end = 0;
    float ceiling = -INFINITY;
  };

  static TokenBan range(int32_t first, int32_t end) { return {Kind::kRange, first, end}; }
  /// The token is still drawn if nothing else is left, as when a grammar is complete.
  static TokenBan before_position(int32_t token, int32_t position) { return {Kind::kEarly, token, position}; }
  /// A token of a bad word that is not its last. It bans nothing itself.
  static TokenBan word_part(int32_t token) { return {Kind::kOperand, token, 0}; }
  /// Holds wherever the output ends with the word's `parts`, which are the records just before this one.
  static TokenBan word_end(int32_t token, int32_t parts) { return {Kind::kWordEnd, token, parts}; }
  /// Bans a range from `position` on, if the output has no `end_token` yet and begins with any `start_token`.
  /// The range is still drawn from if nothing else is left, as when a grammar is inside a character.
  static std::array<TokenBan, 3> while_thinking(int32_t first, int32_t end, int32_t position,
                                                int32_t end_token, std::optional<int32_t> start_token) {
    return {TokenBan(Kind::kOperand, start_token.value_or(0), start_token ? 1 : 0),
            TokenBan(Kind::kOperand, end_token, position), TokenBan(Kind::kThinking, first, end)};
  }

  SHUNTER_HOST_DEVICE static bool is_ban(const LogitBias& record) { return record.token < 0; }

  /// What `records[index]` does to the draw for `position`. A bias does nothing here.
  SHUNTER_HOST_DEVICE static Effect effect(const LogitBias* records, int index, const int32_t* history,
                                           int prompt_length, int position) {
    const TokenBan ban(records[index]);
    if (!is_ban(records[index]) || ban.kind() == Kind::kOperand) return {};
    if (ban.kind() == Kind::kRange) return {ban.token(), ban.argument_};
    if (ban.kind() == Kind::kEarly)
      return position < ban.argument_ ? Effect{ban.token(), ban.token() + 1, -FLT_MAX} : Effect{};
    if (ban.kind() == Kind::kThinking) {
      const bool holds = is_over_budget(TokenBan(records[index - 2]), TokenBan(records[index - 1]), history,
                                        prompt_length, position);
      return holds ? Effect{ban.token(), ban.argument_, -FLT_MAX} : Effect{};
    }
    if (position - prompt_length < ban.argument_) return {};
    for (int back = 1; back <= ban.argument_; ++back) {
      if (history[position - back] != TokenBan(records[index - back]).token()) return {};
    }
    return {ban.token(), ban.token() + 1};
  }

 private:
  // An operand bans nothing. It holds values for a record that follows it.
  enum class Kind : uint8_t { kRange, kEarly, kOperand, kWordEnd, kThinking };
  static constexpr int32_t kKinds = 5;
  // Searching the output is slow, so a budget acts only on this many positions, enough for any character.
  static constexpr int kThinkingEndTries = 8;

  TokenBan(Kind kind, int32_t token, int32_t argument)
      : code_(-1 - (token * kKinds + static_cast<int32_t>(kind))), argument_(argument) {}

  SHUNTER_HOST_DEVICE explicit TokenBan(const LogitBias& record) {  // NOLINT(*-member-init): memcpy does.
    memcpy(static_cast<void*>(this), &record, sizeof(record));
  }

  SHUNTER_HOST_DEVICE static bool is_over_budget(TokenBan start, TokenBan end, const int32_t* history,
                                                 int prompt_length, int position) {
    if (position < end.argument_ || position >= end.argument_ + kThinkingEndTries) return false;
    if (start.argument_ != 0 && history[prompt_length] != start.token()) return false;
    for (int earlier = position - 1; earlier >= prompt_length; --earlier) {
      if (history[earlier] == end.token()) return false;
    }
    return true;
  }

  [[nodiscard]] SHUNTER_HOST_DEVICE Kind kind() const { return static_cast<Kind>((-1 - code_) % kKinds); }
  [[nodiscard]] SHUNTER_HOST_DEVICE int32_t token() const { return (-1 - code_) / kKinds; }

  int32_t code_;  // It lies where a LogitBias has its token, and is negative to tell the two apart.
  int32_t argument_;
};

static_assert(sizeof(TokenBan) == sizeof(LogitBias));

}  // namespace shunter
