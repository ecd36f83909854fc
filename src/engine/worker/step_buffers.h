#pragma once

#include <cstdint>

#include "engine/common/capacity.h"
#include "ops/arena.h"

// What host and device exchange. Each layout is made on both sides, so that one copy moves all of it.
namespace shunter {

/// One row for each running sequence, uploaded when it starts.
struct SlotTables {
  SlotTables(Arena& arena, const Capacity& capacity);

  Tensor history;  // As in Sample, which adds each new token on the device.
  Tensor biases;
  Tensor speculation_states;
  Tensor masks;  // Uploaded for each step in which a guided sequence samples.
};

/// What goes up before a step. It is packed for the step's own number of rows, to keep the copy small.
struct StepInputs {
  StepInputs(Arena& arena, const Capacity& capacity, int rows);

  /// From the start to the end of the first `page_count` pages.
  [[nodiscard]] int64_t bytes_with(int64_t page_count) const;

  Tensor spans;
  Tensor settings;
  Tensor pages;
};

/// What comes down after a step.
struct StepOutputs {
  StepOutputs(Arena& arena, const Capacity& capacity, const Shape& load_shape);

  /// From the start to the end of the first `rows` samples.
  [[nodiscard]] int64_t bytes_with(int64_t rows) const;

  ExpertLoad load;
  Tensor sampled;  // As in Sampler.
};

/// DeviceBudget for one step's inputs and outputs.
class Staging {
 public:
  Staging(Arena& arena, const Capacity& capacity, const Shape& load_shape);

  [[nodiscard]] StepInputs inputs(int rows) const;
  [[nodiscard]] const StepOutputs& outputs() const { return outputs_; }
  [[nodiscard]] const Tensor& waited_ns() const { return waited_ns_; }

 private:
  Capacity capacity_;
  StepOutputs outputs_;
  Tensor waited_ns_;
  Arena inputs_;  // Stands at the start of the inputs, and every step lays its own out from there.
};

/// The bytes of one SlotTables and `stagings` Stagings.
int64_t transfer_bytes(const Capacity& capacity, const Shape& load_shape, int stagings);

}  // namespace shunter
