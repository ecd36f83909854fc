#pragma once

#include "base/deadline.h"
#include "shunter/engine.h"

namespace shunter {

/// One step runs while the host prepares and queues the next.
inline constexpr int kStepsInFlight = 2;

inline constexpr int kMaxLogitBiases = 1024;
inline constexpr int kMaxStopTokens = 1024;

/// How long all other sequences wait for a guided one's masks.
inline constexpr Seconds kMaskTimeout{0.005};

/// The sizes that the scheduler keeps to and that buffers are made for.
struct Capacity {
  int sequence_length = 0;  // Prompt and output together. The pages always hold one such sequence.
  int sequences = 0;        // Running at once. All can decode within `step_tokens`.
  int step_tokens = 0;
  int pages = 0;
  int drafts = 0;
  int prompt_logits = 0;   // Rows in one step.
  int mask_words = 0;      // Of one token's mask.
  bool recurrent = false;  // Each slot has a row of recurrent state.
  int snapshots = 0;       // Further such rows, for prefixes.
  // From this many in one replica, a step of decoding is two micro-batches. 0: never.
  int micro_batch_threshold = 0;
  EngineRole role = EngineRole::kBoth;
  Seconds prefill_timeout{300};

  /// Whether pages are of no use without the state that follows them. A decoder is always sent that state.
  [[nodiscard]] bool needs_snapshots() const { return recurrent && role != EngineRole::kDecode; }
  [[nodiscard]] int decode_width() const { return drafts + 1; }
  /// How far the device may write past the length that the host is sure of: the drafts of each step in
  /// flight, and those that the last of them makes.
  [[nodiscard]] int slack() const { return (kStepsInFlight + 1) * drafts; }
  /// A step's result has this many for each chunk: the kept tokens, filled up with -1, and then the new
  /// drafts.
  [[nodiscard]] int samples_each() const { return decode_width() + drafts; }
};

}  // namespace shunter
