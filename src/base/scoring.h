#pragma once

#include <cstdint>

namespace shunter {

/// How a router turns its logits into the experts' scores.
enum class Scoring : uint8_t {
  kSoftmax,
  kSigmoid,       // DeepSeek-V3's.
  kSqrtSoftplus,  // DeepSeek-V4's: sqrt(log(1 + exp(logit))).
};

}  // namespace shunter
