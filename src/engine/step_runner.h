#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "engine/executor.h"
#include "engine/rank.h"
#include "engine/step_buffers.h"

namespace shunter {

/// Runs steps on one rank. A step is one upload, the model and the sampler, and one download, all queued
/// without waiting. On a GPU, the middle part of a step that only decodes is one captured graph.
class StepRunner final : public Executor {
 public:
  StepRunner(std::unique_ptr<Rank> rank, const EngineOptions& options);

  void launch(const StepPlan& plan) override;
  [[nodiscard]] bool oldest_is_done() const override;
  StepResult collect() override;

 private:
  /// The host's side of a step in flight.
  struct Flight {
    Staging staging;
    std::unique_ptr<Event> landed;
    size_t chunk_count = 0;
  };

  void capture_graphs();
  void upload_slot(const Sequence& sequence);
  void upload_inputs(const StepPlan& plan, int rows, const Staging& staging);
  void compute(int rows, int decode_count, int token_count) const;

  std::unique_ptr<Rank> rank_;
  Seconds step_timeout_;
  Memory device_memory_;
  Memory host_memory_;
  Arena device_arena_;
  Arena host_arena_;
  SlotTables device_slots_;
  SlotTables host_slots_;  // A slot is not given away while a step refers to it, so uploads need no wait.
  Staging device_staging_;
  std::vector<Flight> flights_;
  std::map<int, std::function<void()>> graphs_;  // By their rows.
  int64_t launched_ = 0;
  int64_t collected_ = 0;
};

}  // namespace shunter
