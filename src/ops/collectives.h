#pragma once

#include "ops/ops.h"

namespace shunter {

/// The size of a step over all DP ranks. Every rank is told the same, so all choose the same exchange.
struct DpMetadata {
  int64_t tokens = 0;         // An upper bound on the tokens that are not padding.
  bool prefill_mode = false;  // Some DP rank has more tokens than a decode step can have.
  int64_t spans = 0;
  int64_t micro_batch_tokens = 0;  // If not 0, the step runs as two micro-batches of at most this many.
  int micro_batch = 0;             // Which of the two is being queued.
};

/// The tokens that this rank sends to experts, and their routes.
struct DispatchBuffer {
  Matrix tokens;  // Plain, or in `format` already.
  Format format;  // The tokens travel and arrive in this format.
  Tensor experts;
  Tensor weights;
};

/// The tokens that came to this rank's experts, in order of expert.
struct ExpertInput {
  Matrix rows;    // [capacity, hidden], in the format that was sent
  Tensor counts;  // I32 [local experts]
  Tensor starts;  // I32 [local experts]
};

/// What `Linear` and `Moe` ask of the other ranks. Like an op, each call only queues work.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// Where a TP rank should write its partial sum so that the all-reduce copies nothing. It is like `spare`.
  [[nodiscard]] virtual Tensor all_reduce_buffer(const Tensor& spare) const = 0;
  /// Runs the op with its update first summed over the TP ranks.
  virtual void all_reduce_add_norm(const AddRmsNorm& op) = 0;
  /// Writes the update's sum over the TP ranks, before its scale, to `out`, which may be `all_reduce_buffer`.
  virtual void all_reduce(const Update& update, const Tensor& out) = 0;

  // The all-to-all between DP ranks is these four calls in order. Those of two micro-batches may alternate.
  virtual void dispatch_send(const DpMetadata& dp, const DispatchBuffer& buffer) = 0;
  /// Returns where the experts must write their results, row for row.
  virtual Tensor dispatch_receive(const DpMetadata& dp, const ExpertInput& input) = 0;
  virtual void combine_send(const DpMetadata& dp) = 0;
  /// `shared` is the shared expert's result, if there is one, and is added to the sums.
  virtual void combine_receive(const DpMetadata& dp, const Tensor& shared, const Tensor& out) = 0;
};

}  // namespace shunter
