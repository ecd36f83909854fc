#pragma once

#include "ops/residual_stream.h"

namespace shunter {

/// Scores the experts and picks each token's top-k. The fields after `top_k` are as in `Route`.
struct Router {
  Matrix weight;  // [all experts, hidden]
  int64_t top_k = 0;
  bool renormalize = true;
  ScoreRule rule;
  float scale = 1;
};

/// The expert that every token goes through.
struct SharedExpert {
  GatedWeights weights;
  Tensor gate;  // F32 [hidden], optional. A token's result is scaled by the sigmoid of its product with this.
};

/// A mixture-of-experts block, as model code asks for it in any batch size, format and parallel layout.
struct Moe {
  Router router;
  GatedWeights experts;  // This rank's, each [local experts, ...]
  int first_expert = 0;
  SharedExpert shared;  // Optional.
  // Optional: [local experts + 1, ...], of which `experts` and then the shared expert are parts. The shared
  // expert is then one more group of the experts' GEMMs.
  GatedWeights stacked;
};

/// Adds the block's result for `residual.normed()` to `residual`. Between DP ranks it stops at each
/// all-to-all and sets the stream's `continuation`, which `op` must outlive.
void moe(const Step& step, const Moe& op, ResidualStream& residual);

/// The wire format of the all-to-all. Tokens travel in the narrowest format that the back end can multiply
/// by the experts' `gate` weight. That holds for every batch size, since between nodes bytes are the cost.
Format dispatch_format(const Ops& ops, const Matrix& gate);

}  // namespace shunter
