#include "engine/worker/step_buffers.h"
#include "ops/speculation.h"

#include <cstddef>

namespace shunter {
namespace {

int64_t bytes_between(const Tensor& first, const Tensor& last) {
  return last.data<std::byte>() + last.bytes() - first.data<std::byte>();
}

}  // namespace

SlotTables::SlotTables(Arena& arena, const Capacity& capacity)
    : history(arena.take(DType::kI32, {capacity.sequences, capacity.sequence_length + capacity.slack() + 1})),
      biases(arena.take(DType::kI32, {capacity.sequences, kMaxBiasesAndBans, kWords<LogitBias>})),
      speculation_states(arena.take_records<SpeculationState>(capacity.sequences)),
      mask_headers(arena.take_records<MaskHeader>(capacity.sequences)),
      masks(arena.take(DType::kI32, {capacity.sequences, capacity.decode_width(), capacity.mask_words})) {}

StepInputs::StepInputs(Arena& arena, const Capacity& capacity, int rows)
    : spans(arena.take_records<Span>(rows)),
      settings(arena.take_records<SamplingRow>(rows)),
      pages(arena.take(DType::kI32, {int64_t{rows} *
                                     ceil_div(capacity.sequence_length + capacity.slack(), kPageTokens)})) {}

int64_t StepInputs::bytes_with(int64_t page_count) const {
  return bytes_between(spans, pages.first(page_count));
}

StepOutputs::StepOutputs(Arena& arena, const Capacity& capacity, const Shape& load_shape)
    : load{arena.take(DType::kI64, {1}), arena.take(DType::kI64, load_shape)},
      sampled(arena.take_records<Sampled>(int64_t{capacity.sequences} * capacity.samples_each())) {}

int64_t StepOutputs::bytes_with(int64_t rows) const {
  return bytes_between(load.touched, sampled.first(rows));
}

Staging::Staging(Arena& arena, const Capacity& capacity, const Shape& load_shape)
    : capacity_(capacity),
      outputs_(arena, capacity, load_shape),
      waited_ns_(arena.take(DType::kI64, {1})),
      inputs_(arena) {
  const StepInputs largest(arena, capacity, capacity.sequences);
}

StepInputs Staging::inputs(int rows) const {
  Arena arena = inputs_;
  return {arena, capacity_, rows};
}

int64_t transfer_bytes(const Capacity& capacity, const Shape& load_shape, int stagings) {
  Arena arena;
  const SlotTables tables(arena, capacity);
  for (int index = 0; index < stagings; ++index) const Staging staging(arena, capacity, load_shape);
  return arena.used();
}

}  // namespace shunter
