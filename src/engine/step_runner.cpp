#include "engine/step_runner.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace shunter {
namespace {

/// 1, 2, 3, 4, 6, 8, 12, 16, 24, 32...: padding never takes more than a third of a graph's rows.
int next_graph_rows(int rows) {
  return rows + std::max(1, static_cast<int>(std::bit_floor<unsigned>(rows)) / 2);
}

template <typename Record>
void upload_row(Stream& stream, const std::vector<Record>& records, const Tensor& host,
                const Tensor& device) {
  if (records.empty()) return;
  const auto bytes = static_cast<int64_t>(records.size() * sizeof(Record));
  std::memcpy(host.data(), records.data(), bytes);
  stream.copy(device.data(), host.data(), bytes);
}

}  // namespace

StepRunner::StepRunner(std::unique_ptr<Rank> rank, const EngineOptions& options)
    : rank_(std::move(rank)),
      step_timeout_(options.step_timeout_seconds),
      device_memory_(rank_->device().allocate(transfer_bytes(rank_->capacity(), 1))),
      host_memory_(rank_->device().allocate_host(transfer_bytes(rank_->capacity(), kStepsInFlight))),
      device_arena_(device_memory_.get(), transfer_bytes(rank_->capacity(), 1)),
      host_arena_(host_memory_.get(), transfer_bytes(rank_->capacity(), kStepsInFlight)),
      device_slots_(device_arena_, rank_->capacity()),
      host_slots_(host_arena_, rank_->capacity()),
      device_staging_(device_arena_, rank_->capacity()) {
  for (int flight = 0; flight < kStepsInFlight; ++flight) {
    flights_.push_back({Staging(host_arena_, rank_->capacity()), rank_->stream().create_event()});
  }
  // A CPU has no launches to save, and would pay for the padding.
  if (rank_->device().kind() == DeviceKind::kCuda && !options.enforce_eager) capture_graphs();
}

void StepRunner::capture_graphs() {
  const int most = rank_->capacity().sequences;
  for (int rows = 1; !graphs_.contains(most); rows = std::min(next_graph_rows(rows), most)) {
    graphs_[rows] = rank_->stream().capture([this, rows] { compute(rows, rows, rows); });
    // A graph's first launch is slow, so it runs now, on nothing but padding.
    upload_inputs({}, rows, flights_[0].staging);
    graphs_[rows]();
    rank_->stream().synchronize(Deadline(kStartUpTimeout));
  }
}

void StepRunner::launch(const StepPlan& plan) {
  Flight& flight = flights_[launched_++ % kStepsInFlight];
  flight.chunk_count = plan.chunks.size();
  for (const Chunk& chunk : plan.chunks) {
    if (chunk.new_slot) upload_slot(*chunk.sequence);
  }

  const auto rows = static_cast<int>(plan.chunks.size());
  const auto graph = plan.decode_count == rows ? graphs_.lower_bound(rows) : graphs_.end();
  if (graph != graphs_.end()) {
    upload_inputs(plan, graph->first, flight.staging);
    graph->second();
  } else {
    upload_inputs(plan, rows, flight.staging);
    compute(rows, plan.decode_count, plan.token_count);
  }

  const StepOutputs& outputs = device_staging_.outputs();
  rank_->stream().copy(flight.staging.outputs().experts_touched.data(), outputs.experts_touched.data(),
                       outputs.bytes_with(rows));
  flight.landed->record();
}

bool StepRunner::oldest_is_done() const { return flights_[collected_ % kStepsInFlight].landed->done(); }

StepResult StepRunner::collect() {
  const Flight& flight = flights_[collected_++ % kStepsInFlight];
  flight.landed->wait(Deadline(step_timeout_));
  const StepOutputs& outputs = flight.staging.outputs();
  return {.sampled = {outputs.sampled.data<Sampled>(), flight.chunk_count},
          .experts_touched = *outputs.experts_touched.data<int64_t>()};
}

void StepRunner::upload_slot(const Sequence& sequence) {
  const int slot = sequence.slot;
  upload_row(rank_->stream(), sequence.tokens, host_slots_.history[slot], device_slots_.history[slot]);
  upload_row(rank_->stream(), sequence.biases, host_slots_.biases[slot], device_slots_.biases[slot]);
}

/// Rows beyond the plan's are padding.
void StepRunner::upload_inputs(const StepPlan& plan, int rows, const Staging& staging) {
  const StepInputs inputs = staging.inputs(rows);
  auto* spans = inputs.spans.data<Span>();
  auto* settings = inputs.settings.data<SamplingRow>();
  int row = 0;
  int token = 0;
  int page = 0;
  for (const Chunk& chunk : plan.chunks) {
    const Sequence& sequence = *chunk.sequence;
    spans[row] = {.slot = sequence.slot,
                  .first_token = token,
                  .token_count = chunk.token_count,
                  .length = chunk.length,
                  .first_page = page};
    settings[row] = sequence.sampling;
    settings[row].wanted = chunk.samples ? 1 : 0;
    const int page_count = ceil_div(chunk.length, kPageTokens);
    std::copy_n(sequence.table.pages.begin(), page_count, inputs.pages.data<int32_t>() + page);
    ++row;
    token += chunk.token_count;
    page += page_count;
  }
  for (; row < rows; ++row) {
    spans[row] = {.first_token = token++, .token_count = 1};
    settings[row] = {.wanted = 0};
  }
  rank_->stream().copy(device_staging_.inputs(rows).spans.data(), inputs.spans.data(),
                       inputs.bytes_with(page));
}

void StepRunner::compute(int rows, int decode_count, int token_count) const {
  const StepInputs inputs = device_staging_.inputs(rows);
  const StepOutputs& outputs = device_staging_.outputs();
  const Batch batch{inputs.spans, inputs.pages, decode_count, token_count};
  rank_->ops().sample({.logits = rank_->forward(batch, device_slots_.history, outputs.experts_touched),
                       .spans = inputs.spans,
                       .settings = inputs.settings,
                       .biases = device_slots_.biases,
                       .history = device_slots_.history,
                       .out = outputs.sampled.first(rows)});
}

}  // namespace shunter
