#pragma once

#include <cstdint>
#include <ostream>

namespace shunter {

enum class SequenceState : uint8_t {
  // In these two a sequence is queued, and holds no cache.
  kWaiting,         // It is new, or was preempted.
  kWaitingToRetry,  // It was suspect.

  kWaitingForRemoteKv,  // A KV connector is to fill its pages.
  kRunning,
  /// It may have read what a failed sequence computed. Its steps in flight are dropped, and it starts again.
  kSuspect,

  // In these two a sequence has ended, and keeps its cache only until no step and no transfer uses it.
  kAbortingRemoteKv,  // It ended while it waited for remote KV.
  kEnded,             // It finished, failed or was cancelled.
};

inline constexpr int kSequenceStates = static_cast<int>(SequenceState::kEnded) + 1;

constexpr bool is_queued(SequenceState state) {
  return state == SequenceState::kWaiting || state == SequenceState::kWaitingToRetry;
}

constexpr bool has_ended(SequenceState state) {
  return state == SequenceState::kAbortingRemoteKv || state == SequenceState::kEnded;
}

/// A queued sequence that ends is erased at once, so it has no transition to `kEnded`.
bool is_valid_transition(SequenceState from, SequenceState to);

std::ostream& operator<<(std::ostream& out, SequenceState state);

}  // namespace shunter
