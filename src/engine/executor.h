#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/sequence.h"

namespace shunter {

/// One sequence's share of a step.
struct Chunk {
  Sequence* sequence;
  int token_count;
  int length;     // As in Span.
  bool samples;   // It reaches the sequence's last token.
  bool new_slot;  // The device does not have the sequence's tokens and biases yet.
};

struct StepPlan {
  std::vector<Chunk> chunks;
  int decode_count = 0;  // As in Batch.
  int token_count = 0;
};

struct StepResult {
  std::span<const Sampled> sampled;  // One for each chunk. Lasts until the next launch.
  int64_t experts_touched = 0;       // Since the start.
};

/// Runs steps in the order of their launch, with at most kStepsInFlight launched and not yet collected.
class Executor {
 public:
  virtual ~Executor() = default;

  /// Reads all it needs from `plan` before it returns.
  virtual void launch(const StepPlan& plan) = 0;
  [[nodiscard]] virtual bool oldest_is_done() const = 0;
  /// Waits for the oldest step. Throws if the device fails or takes too long.
  virtual StepResult collect() = 0;
};

}  // namespace shunter
