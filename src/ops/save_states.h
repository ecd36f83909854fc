#pragma once

#include <cstddef>
#include <span>

#include "ops/batch.h"
#include "ops/speculation.h"

namespace shunter {

/// One tensor of recurrent state, as dense rows. On a GPU, both members are multiples of 16.
struct StateRows {
  std::byte* data;
  int64_t row_bytes;
};

/// Asks for a snapshot of a decoding sequence.
struct StateCopy {
  int32_t slot;
  SnapshotTarget to;
};

/// Copies slots' rows of recurrent state to snapshots, at the end of a step of decoding.
///
/// It needs to know nothing of the layers. Since drafts can be rejected, a row must let its sequence go on
/// from any position of its last decode span. So a copy of it stands for any of those.
struct SaveStates {
  Tensor tensors;                     // [any] of StateRows
  std::span<const StateCopy> copies;  // They are on the host, so this op is not for a CUDA graph.
  // [slots] of SpeculationState, optional. With it, a copy is made only if `has_just_passed` its length.
  Tensor speculation_states;
};

/// Whether a sequence's last step took its cache from below `length` tokens to at least that many.
SHUNTER_HOST_DEVICE inline bool has_just_passed(const SpeculationState& state, int length) {
  const int cached = state.length - 1;
  return cached - state.accepted <= length && length <= cached;
}

}  // namespace shunter
