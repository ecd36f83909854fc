#include "engine/scheduler/sequence_state.h"

#include <array>

namespace shunter {

bool is_valid_transition(SequenceState from, SequenceState to) {
  using enum SequenceState;
  switch (from) {
    case kWaiting:
    case kWaitingToRetry:
      return to == kRunning || to == kWaitingForRemoteKv;
    case kWaitingForRemoteKv:
      return to == kRunning || to == kSuspect || to == kAbortingRemoteKv;
    case kRunning:
      return to == kWaiting || to == kSuspect || to == kEnded;
    case kSuspect:
      return to == kWaitingToRetry || to == kEnded;
    case kAbortingRemoteKv:
    case kEnded:
      break;
  }
  return false;
}

std::ostream& operator<<(std::ostream& out, SequenceState state) {
  static constexpr std::array<const char*, kSequenceStates> kNames{
      "waiting", "waiting to retry", "waiting for remote KV", "running", "suspect", "aborting remote KV",
      "ended"};
  return out << kNames.at(static_cast<size_t>(state));
}

}  // namespace shunter
