#pragma once

#include "engine/scheduler/scheduler_output.h"
#include "engine/worker/rank.h"

namespace shunter {

/// Writes the snapshots of decoding sequences, by copying their rows of every CachePart that is not pages.
/// Few steps have any, so this follows a step's graph instead of being in it.
class StateSaver {
 public:
  /// `rank` must outlive it.
  explicit StateSaver(const Rank& rank);

  /// `speculation_states` is as in SaveStates.
  void queue(const SchedulerOutput& scheduled, const Tensor& speculation_states) const;

 private:
  Ops& ops_;
  Memory memory_;
  Tensor tensors_;
};

}  // namespace shunter
