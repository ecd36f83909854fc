#include "engine/step_runner.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace shunter {
namespace {

/// While steps follow each other closely. The last one before a pause always reports.
constexpr Seconds kLoadReportInterval{0.25};

/// 1, 2, 3, 4, 6, 8, 12, 16, 24, 32...: padding never takes more than a third of a graph's rows.
int next_graph_rows(int rows) {
  return rows + std::max(1, static_cast<int>(std::bit_floor<unsigned>(rows)) / 2);
}

template <typename Record>
void upload_row(Ops& ops, const std::vector<Record>& records, const Tensor& host, const Tensor& device) {
  if (records.empty()) return;
  const auto bytes = static_cast<int64_t>(records.size() * sizeof(Record));
  std::memcpy(host.data(), records.data(), bytes);
  ops.copy_words({device.data(), host.data(), bytes});
}

}  // namespace

StepRunner::StepRunner(std::unique_ptr<Rank> rank, const Shape& load_shape, const EngineOptions& options)
    : rank_(std::move(rank)),
      device_memory_(rank_->device().allocate(transfer_bytes(rank_->capacity(), load_shape, 1))),
      host_memory_(
          rank_->device().allocate_host(transfer_bytes(rank_->capacity(), load_shape, kStepsInFlight))),
      device_arena_(device_memory_.get(), transfer_bytes(rank_->capacity(), load_shape, 1)),
      host_arena_(host_memory_.get(), transfer_bytes(rank_->capacity(), load_shape, kStepsInFlight)),
      device_slots_(device_arena_, rank_->capacity()),
      host_slots_(host_arena_, rank_->capacity()),
      device_staging_(device_arena_, rank_->capacity(), load_shape),
      slots_(rank_->capacity().sequences) {
  for (int flight = 0; flight < kStepsInFlight; ++flight) {
    flights_.push_back({Staging(host_arena_, rank_->capacity(), load_shape), rank_->stream().create_event()});
  }
  // A CPU has no launches to save, and would pay for the padding.
  if (rank_->device().kind() == DeviceKind::kCpu || options.enforce_eager) return;
  const int most = rank_->capacity().sequences;
  for (int rows = 1; !graphs_.contains(most); rows = std::min(next_graph_rows(rows), most)) {
    const Traffic traffic{.tokens = int64_t{rows} * rank_->shard().layout.data};
    graphs_[rows] =
        rank_->stream().capture([this, rows, traffic] { compute(batch_of(rows, rows, rows), traffic); });
  }
}

void StepRunner::warm_up(const Deadline& deadline) {
  if (rank_->device().kind() == DeviceKind::kCpu) return;
  const auto run = [&](int rows, const std::function<void()>& step) {
    upload_inputs({}, rows, flights_[0]);
    step();
    flights_[0].landed->record();
    flights_[0].landed->wait(deadline);
    rank_->check_peers();
  };
  run(1, [&] { compute(batch_of(1, 1, 1), {.tokens = 1}); });
  for (const auto& [rows, graph] : graphs_) run(rows, graph);
  if (rank_->wait_counter() != nullptr) rank_->stream().zero(rank_->wait_counter(), sizeof(int64_t));
}

void StepRunner::launch(const StepOrder& order) {
  Flight& flight = flights_[launched_++ % kStepsInFlight];
  for (const Admission& admission : order.admissions) admit(admission);

  // Every replica replays the graph of the busiest, so all choose the same exchange.
  const auto graph = order.most_decode_rows > 0 ? graphs_.lower_bound(order.most_decode_rows) : graphs_.end();
  if (graph != graphs_.end()) {
    upload_inputs(order, graph->first, flight);
    graph->second();
  } else if (order.rows.empty()) {
    upload_inputs(order, 1, flight);
    compute(batch_of(1, 1, 1), order.traffic);
  } else {
    const auto rows = static_cast<int>(order.rows.size());
    upload_inputs(order, rows, flight);
    compute(batch_of(rows, order.decode_count, order.token_count), order.traffic);
  }

  const StepOutputs& outputs = device_staging_.outputs();
  rank_->ops().copy_words({flight.staging.outputs().load.touched.data(), outputs.load.touched.data(),
                           outputs.bytes_with(flight.rows)});
  if (rank_->wait_counter() != nullptr)
    rank_->ops().copy_words({flight.staging.waited_ns().data(), rank_->wait_counter(), sizeof(int64_t)});
  flight.landed->record();
}

bool StepRunner::oldest_is_done() const {
  return steps_in_flight() > 0 && flights_[collected_ % kStepsInFlight].landed->done();
}

StepReport StepRunner::collect() {
  const Flight& flight = flights_[collected_++ % kStepsInFlight];
  rank_->check_peers();
  const StepOutputs& outputs = flight.staging.outputs();
  const auto* sampled = outputs.sampled.data<Sampled>();
  StepReport report{.rank = rank_->shard().rank,
                    .sampled = {sampled, sampled + flight.rows},
                    .has_top_logprobs = flight.has_top_logprobs,
                    .experts_touched = *outputs.load.touched.data<int64_t>()};
  if (steps_in_flight() > 0 && !next_load_report_.passed()) return report;
  next_load_report_ = Deadline(kLoadReportInterval);
  const auto* expert_rows = outputs.load.rows.data<int64_t>();
  report.load = {static_cast<double>(*flight.staging.waited_ns().data<int64_t>()) / 1e9,
                 {expert_rows, expert_rows + outputs.load.rows.shape().elements()}};
  return report;
}

void StepRunner::admit(const Admission& admission) {
  const int slot = admission.slot;
  slots_.at(slot).sampling = admission.sampling;
  slots_[slot].pages.clear();
  upload_row(rank_->ops(), admission.tokens, host_slots_.history[slot], device_slots_.history[slot]);
  upload_row(rank_->ops(), admission.biases, host_slots_.biases[slot], device_slots_.biases[slot]);
}

/// Rows beyond the order's are padding.
void StepRunner::upload_inputs(const StepOrder& order, int rows, Flight& flight) {
  const StepInputs inputs = flight.staging.inputs(rows);
  auto* spans = inputs.spans.data<Span>();
  auto* settings = inputs.settings.data<SamplingRow>();
  auto new_page = order.new_pages.begin();
  flight.rows = static_cast<int>(order.rows.size());
  flight.has_top_logprobs = false;
  int row = 0;
  int token = 0;
  int page = 0;
  for (const OrderRow& given : order.rows) {
    Slot& slot = slots_[given.slot];
    spans[row] = {.slot = given.slot,
                  .first_token = token,
                  .token_count = given.token_count,
                  .length = given.length,
                  .first_page = page};
    settings[row] = slot.sampling;
    settings[row].wanted = given.samples;
    flight.has_top_logprobs = flight.has_top_logprobs || slot.sampling.top_logprobs > 0;
    while (std::ssize(slot.pages) * kPageTokens < given.length) slot.pages.push_back(*new_page++);
    std::ranges::copy(slot.pages, inputs.pages.data<int32_t>() + page);
    ++row;
    token += given.token_count;
    page += static_cast<int>(slot.pages.size());
  }
  for (; row < rows; ++row) {
    spans[row] = {.first_token = token++, .token_count = 1};
    settings[row] = {.wanted = 0};
  }
  rank_->ops().copy_words(
      {device_staging_.inputs(rows).spans.data(), inputs.spans.data(), inputs.bytes_with(page)});
}

Batch StepRunner::batch_of(int rows, int decode_count, int token_count) const {
  const StepInputs inputs = device_staging_.inputs(rows);
  return {inputs.spans, inputs.pages, decode_count, token_count};
}

void StepRunner::compute(const Batch& batch, const Traffic& traffic) const {
  const auto rows = static_cast<int>(batch.spans.size(0));
  const StepOutputs& outputs = device_staging_.outputs();
  rank_->ops().sample({.logits = rank_->forward(batch, traffic, device_slots_.history, outputs.load),
                       .spans = batch.spans,
                       .settings = device_staging_.inputs(rows).settings,
                       .biases = device_slots_.biases,
                       .history = device_slots_.history,
                       .out = outputs.sampled.first(rows)});
}

}  // namespace shunter
