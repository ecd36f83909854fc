#pragma once

#include "ops/ops.h"

namespace shunter {

/// What a step carries over all replicas. Every rank is told the same.
struct DpMetadata {
  int64_t tokens = 0;         // At most this many are real.
  bool prefill_mode = false;  // Some replica has more tokens than a step of decoding can.
  int64_t spans = 0;
  int64_t micro_batch_tokens = 0;  // If not 0, the step runs as two micro-batches, each of at most this many.
  int half = 0;                    // Within a micro-batch, which of them it is.
};

/// The tokens that go to experts.
struct DispatchBuffer {
  Matrix tokens;  // Plain, or in `format` already.
  Format format;  // That they travel and arrive in.
  Tensor experts;
  Tensor weights;
};

/// The tokens that came to this rank's experts, in order of expert.
struct ExpertInput {
  Matrix rows;    // [capacity, hidden], in the format that was sent
  Tensor counts;  // I32 [local experts]
  Tensor starts;  // I32 [local experts]
};

/// What layers ask of the other ranks. Like an op, each call only queues work.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // Within a replica.
  /// Where a block should write this rank's term, so that summing copies nothing. It is like `spare`.
  [[nodiscard]] virtual Tensor place_for_partial(const Tensor& spare) const = 0;
  /// The op, with its update first summed over the replica's ranks.
  virtual void sum_add_norm(const AddRmsNorm& op) = 0;

  // Between replicas, in this order. The calls of two micro-batches may alternate.
  virtual void dispatch_send(const DpMetadata& dp_metadata, const DispatchBuffer& buffer) = 0;
  /// Returns where the experts must write their results, row for row.
  virtual Tensor dispatch_receive(const DpMetadata& dp_metadata, const ExpertInput& input) = 0;
  virtual void combine_send(const DpMetadata& dp_metadata) = 0;
  /// `shared` is optional, and is added to the sums.
  virtual void combine_receive(const DpMetadata& dp_metadata, const Tensor& shared, const Tensor& out) = 0;
};

}  // namespace shunter
