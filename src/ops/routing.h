#pragma once

#include <cstdint>

#include "base/scoring.h"
#include "ops/gemm.h"

// The ops that send tokens to experts, in the notation of ops.h.
namespace shunter {

inline constexpr int kMostExpertGroups = 32;
/// Added to the sum that renormalises weights, since all the scores may be 0.
inline constexpr float kLeastRoutingTotal = 1e-20F;

/// With DeepSeek's scores, which are all but the softmax, experts are chosen by score + bias, from the
/// `kept_groups` of `groups` equal runs whose best two sum highest. Their weights are the scores alone.
struct ScoreRule {
  Scoring scoring = Scoring::kSoftmax;
  Tensor bias;  // F32 [E], with DeepSeek's scores unless there is a `table`
  int groups = 1;
  int kept_groups = 1;
  // I32 [vocabulary, k], optional: hash routing, in which each token id has its experts listed. If a row
  // repeats an expert, its first place gets the weights of all, and the others an expert of -1.
  Tensor table;
};

/// A shared expert, which every token chooses after its top k. Its id is E, and its group's expert is L. Its
/// weight is 1, or the sigmoid of the input's product with `gate`, and is neither renormalised nor scaled.
struct SharedChoice {
  // ACT [T, hidden]: the router's input, which is read before the op just before `Route` has ended. If it is
  // absent, there is no such choice.
  Tensor input;
  Tensor gate;  // F32 [hidden], optional
};

/// `Route` counts this many (token, choice) pairs into each row of its workspace.
inline constexpr int kPairsPerCount = 4096;

/// Picks each token's top-k experts, best first and the lowest id among equals. Given
/// `groups`, it also orders the (token, choice) pairs of the L local experts by expert. Groups number those
/// from 0, and the order of a group's rows is not defined. Choices of other experts then get a weight of 0.
struct Route {
  Tensor logits;            // F32 [T, E]
  Tensor positions;         // I32 [T]; padding gets experts of -1, weights of 0 and no rows
  bool renormalize = true;  // Makes the weights of a token's top k sum to 1.
  Tensor experts;           // out, I32 [T, k]
  Tensor weights;           // out, F32 [T, k]
  Tensor groups;            // out, [min(L, T * k)] of ExpertGroup, by rising expert; unused ones are all zero
  Tensor row_tokens;        // out, I32 [T * k]: the token of each grouped row
  Tensor row_pairs;         // out, I32 [T * k]: token * k + choice, for each grouped row
  int first_expert = 0;
  int local_experts = 0;  // L. 0: all.
  ExpertLoad load;
  ScoreRule rule;
  float scale = 1;      // Multiplies the weights, last of all.
  SharedChoice shared;  // Only with `groups`. It adds 1 to k and to L in the shapes, but nothing to `load`.
  Tensor counts;        // Workspace for `groups`, I32 [ceil(T * k / kPairsPerCount), L]
  Tensor token_ids;     // I32 [T], with a `rule.table`

  [[nodiscard]] int shared_count() const { return shared.input ? 1 : 0; }
  [[nodiscard]] int top_k() const { return static_cast<int>(experts.size(1)) - shared_count(); }
  [[nodiscard]] int local_count() const {
    return local_experts > 0 ? local_experts : static_cast<int>(logits.size(1));
  }
};

/// groups[l] = {l, starts[l], counts[l]}, for rows that are in order of expert already.
struct ListGroups {
  Tensor counts;  // I32 [L]
  Tensor starts;  // I32 [L]
  Tensor groups;  // out, [L] of ExpertGroup
  ExpertLoad load;
};

/// down(silu(gate(x)) * up(x))
struct GatedWeights {
  Matrix gate;
  Matrix up;
  Matrix down;
  float swiglu_limit = INFINITY;  // As in `Gemm`.
};

/// All of a MoE block after its router's logits, for a few tokens. The result is the weighted sum over each
/// token's local experts, plus its shared expert. What padding gets is not defined.
struct FusedMoe {
  GemvInput input;
  Route route;           // Without its grouping. Its `experts` and `weights` are only workspace.
  GatedWeights experts;  // [L, ...]
  // Optional. In the shapes and formats of one of the experts. Or without `shared_gate`: no wider than they
  // are, and plain or block FP8 where they are not, if `select_gemm` would fuse each of its weights.
  GatedWeights shared;
  Tensor shared_gate;  // F32 [hidden], optional; as `GateRows::weight`
  Tensor inner;        // Workspace, ACT [T * (k, and 1 for a shared expert), an expert's width]
  GemvOutput out;      // It may be the input.
};

}  // namespace shunter
