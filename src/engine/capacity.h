#pragma once

namespace shunter {

/// One step runs while the host prepares and queues the next.
inline constexpr int kStepsInFlight = 2;

inline constexpr int kMaxLogitBiases = 1024;
inline constexpr int kMaxStopTokens = 1024;

/// The sizes that the scheduler keeps to and that buffers are made for.
struct Capacity {
  int sequence_length = 0;  // Prompt and output together. The pages always hold one such sequence.
  int sequences = 0;        // Running at once. No more than `step_tokens`.
  int step_tokens = 0;
  int pages = 0;
};

}  // namespace shunter
