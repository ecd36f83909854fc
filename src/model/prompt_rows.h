#pragma once

#include <cstdint>
#include <span>

#include "base/tensor.h"

namespace shunter {

/// Consecutive tokens of one span, counted among all of a step's.
struct TokenRun {
  int32_t first;
  int32_t count;
  int32_t span;
  int32_t tokens_after;  // The span's tokens that follow this run.
};

/// The tokens whose predictions go to the host. A captured step has none.
struct PromptRows {
  std::span<const TokenRun> logit_runs;
  std::span<const TokenRun> score_runs;  // These give only the next token's log-probability, and the best.
  int64_t at_once = 0;  // Scratch memory holds the logits of as many tokens as a step can have spans.
  // Both are from `Device::allocate_host`, with a row for each token of their runs.
  Tensor logits;  // F32 [rows, vocabulary]
  Tensor scores;  // [rows] of Sampled
};

}  // namespace shunter
