#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/scheduler/graph_shapes.h"
#include "engine/worker/host_masks.h"
#include "engine/worker/rank.h"
#include "engine/worker/runner_output.h"
#include "engine/worker/state_saver.h"
#include "engine/worker/step_buffers.h"

namespace shunter {

/// Runs steps on one rank, at most kStepsInFlight at a time. A step is one upload, the model and the sampler,
/// and one download, all queued without waiting. On a GPU, the middle part is one captured graph, if
/// `choose_graph` finds one.
class ModelRunner {
 public:
  /// `load_shape` is `ModelPlan::load_shape`. The constructor runs no kernel that waits for another rank.
  ModelRunner(std::unique_ptr<Rank> rank, const Shape& load_shape, const DeviceSettings& device,
              const SpeculationSettings& speculation);

  [[nodiscard]] const Rank& rank() const { return *rank_; }
  /// First launches are slow, so this runs a step and each graph on nothing but padding. All ranks call it
  /// together.
  void warm_up(const Deadline& deadline);

  void launch(const SchedulerOutput& scheduled);
  /// Any thread may call it.
  void write_late_masks(const SlotMasks& row) { host_masks_.write_late(row); }
  [[nodiscard]] int steps_in_flight() const { return static_cast<int>(launched_ - collected_); }
  /// Returns false if no step is in flight. Throws if the device has failed.
  [[nodiscard]] bool oldest_is_done() const;
  /// The oldest step must be done. Throws if it gave up waiting for another rank.
  RunnerOutput collect();

 private:
  struct GuidedRow {
    int chunk;
    int32_t slot;
    uint32_t ticket;
  };

  /// The host's side of a step in flight.
  struct InFlightStep {
    Staging staging;
    std::unique_ptr<Event> done;
    int decode_rows = 0;  // These two do not count the padding.
    int prefill_rows = 0;
    Batch batch;
    bool has_top_logprobs = false;
    std::vector<GuidedRow> guided_rows;
    // These back the tensors of PromptRows. Only TP rank 0 has them.
    Memory logit_memory;
    Memory score_memory;
    Tensor logits;
    Tensor scores;
    int logit_count = 0;
    int score_count = 0;
  };

  /// What the scheduler has said of the sequence in a slot.
  struct Slot {
    SamplingRow sampling;
    std::vector<int32_t> pages;
  };

  void prepare_inputs(const SchedulerOutput& scheduled, const Batch& batch, InFlightStep& in_flight);
  void upload_new_sequence(const NewSequence& sequence);
  void upload_inputs(const SchedulerOutput& scheduled, const Batch& batch, InFlightStep& in_flight);
  PromptRows prompt_rows(const SchedulerOutput& scheduled, InFlightStep& in_flight) const;
  [[nodiscard]] std::vector<Sampled> samples_by_chunk(const InFlightStep& in_flight) const;
  void compute(const Batch& batch, const DpMetadata& dp_metadata, bool fetches_masks,
               const std::function<void(int64_t)>& on_cached = {}, const PromptRows& prompt = {}) const;
  [[nodiscard]] Batch batch_of(int rows, int decode_count, int token_count, int decode_width) const;
  [[nodiscard]] Batch batch_of(const GraphShape& shape) const;
  [[nodiscard]] Batch decoding_batch(int rows, int decode_width) const;
  [[nodiscard]] Batch eager_batch(const SchedulerOutput& scheduled) const;

  std::unique_ptr<Rank> rank_;
  Drafting drafting_;
  StateSaver state_saver_;
  Memory device_memory_;
  Memory host_memory_;
  Arena device_arena_;
  Arena host_arena_;
  SlotTables device_slots_;
  SlotTables host_slots_;  // A slot is not given away while a step refers to it, so uploads need no wait.
  HostMasks host_masks_;
  Staging device_staging_;
  std::vector<Slot> slots_;
  std::vector<InFlightStep> in_flight_;
  std::vector<GraphShape> graph_shapes_;
  std::vector<std::function<void()>> graphs_;           // One for each shape.
  std::vector<std::function<void()>> unguided_graphs_;  // The same without `FetchMasks`, or null.
  int64_t launched_ = 0;
  int64_t collected_ = 0;
  Deadline next_load_report_{Seconds(0)};
};

}  // namespace shunter
