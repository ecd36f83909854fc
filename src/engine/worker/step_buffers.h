#pragma once

#include <cstdint>

#include "engine/common/capacity.h"
#include "ops/arena.h"
#include "ops/ops.h"

// The buffers that host and device exchange. Each has the same layout on both sides, so one copy moves it.
namespace shunter {

/// These tables have one row for each slot, which is uploaded when a sequence takes the slot.
struct SlotTables {
  SlotTables(Arena& arena, const Capacity& capacity);

  Tensor history;  // The sampler appends each new token on the device.
  Tensor biases;
  Tensor speculation_states;
  Tensor mask_headers;  // Only the host's are used.
  Tensor masks;         // Each step in which a guided sequence samples fetches them itself.
};

/// The inputs that are uploaded before a step. They are packed for the step's own number of rows, to keep the
/// copy small.
struct StepInputs {
  StepInputs(Arena& arena, const Capacity& capacity, int rows);

  /// The bytes to upload if the page tables have `page_count` entries in all.
  [[nodiscard]] int64_t bytes_with(int64_t page_count) const;

  Tensor spans;
  Tensor settings;
  Tensor pages;
};

/// The outputs that are downloaded after a step.
struct StepOutputs {
  StepOutputs(Arena& arena, const Capacity& capacity, const Shape& load_shape);

  /// The bytes to download if there are `rows` samples.
  [[nodiscard]] int64_t bytes_with(int64_t rows) const;

  ExpertLoad load;
  Tensor sampled;  // It is `Sampler::out`.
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
  Arena inputs_;  // It stays at the start of the inputs, and each step lays its own out from there.
};

/// The bytes of one SlotTables and `stagings` Stagings.
int64_t transfer_bytes(const Capacity& capacity, const Shape& load_shape, int stagings);

}  // namespace shunter
