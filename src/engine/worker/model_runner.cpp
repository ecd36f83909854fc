#include "engine/worker/model_runner.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "device/trace_range.h"
#include "ops/speculation.h"

namespace shunter {
namespace {

/// How often a rank reports its load while steps follow closely. The last step before a pause always does.
constexpr Seconds kLoadReportInterval{0.25};

/// Looking for masks takes about 9 us, which shows only in the shortest steps. So the graphs that decode up
/// to this many sequences have a twin for steps in which no row is guided.
constexpr int kMostUnguidedRows = 4;

void upload_row(Ops& ops, const auto& records, const Tensor& host, const Tensor& device) {
  if (records.empty()) return;
  const auto bytes = static_cast<int64_t>(std::span(records).size_bytes());
  std::memcpy(host.data(), records.data(), bytes);
  ops.copy_words({device.data(), host.data(), bytes});
}

}  // namespace

ModelRunner::ModelRunner(std::unique_ptr<Rank> rank, const Shape& load_shape, const DeviceSettings& device,
                         const SpeculationSettings& speculation)
    : rank_(std::move(rank)),
      drafting_{.drafts = speculation.drafts,
                .shortest_ngram = speculation.shortest_ngram,
                .longest_ngram = speculation.longest_ngram,
                .synthetic_rate = static_cast<float>(speculation.synthetic_acceptance_rate.value_or(-1))},
      state_saver_(*rank_),
      device_memory_(rank_->device().allocate(transfer_bytes(rank_->capacity(), load_shape, 1))),
      host_memory_(
          rank_->device().allocate_host(transfer_bytes(rank_->capacity(), load_shape, kStepsInFlight))),
      device_arena_(device_memory_.get(), transfer_bytes(rank_->capacity(), load_shape, 1)),
      host_arena_(host_memory_.get(), transfer_bytes(rank_->capacity(), load_shape, kStepsInFlight)),
      device_slots_(device_arena_, rank_->capacity()),
      host_slots_(host_arena_, rank_->capacity()),
      host_masks_(host_slots_.mask_headers, host_slots_.masks),
      device_staging_(device_arena_, rank_->capacity(), load_shape),
      slots_(rank_->capacity().sequences) {
  for (int in_flight = 0; in_flight < kStepsInFlight; ++in_flight) {
    in_flight_.push_back(
        {Staging(host_arena_, rank_->capacity(), load_shape), rank_->stream().create_event()});
  }
  if (rank_->shard().rank % rank_->shard().layout.tensor == 0) {
    const Shape shape{rank_->capacity().prompt_logits, rank_->info().vocab_size};
    const Shape scores{rank_->capacity().step_tokens, kWords<Sampled>};
    for (InFlightStep& in_flight : in_flight_) {
      in_flight.score_memory = rank_->device().allocate_host(scores.elements() * size_of(DType::kI32));
      in_flight.scores = {in_flight.score_memory.get(), DType::kI32, scores};
      if (rank_->capacity().prompt_logits == 0) continue;
      in_flight.logit_memory = rank_->device().allocate_host(shape.elements() * size_of(DType::kF32));
      in_flight.logits = {in_flight.logit_memory.get(), DType::kF32, shape};
    }
  }
  if (!device.replays_graphs) return;
  const TraceRange range("capture_graphs");
  graph_shapes_ = graph_shapes(rank_->capacity(), rank_->shard().layout.data);
  for (const GraphShape& shape : graph_shapes_) {
    const auto capture = [&](bool fetches_masks) {
      return rank_->stream().capture(
          [this, shape, fetches_masks] { compute(batch_of(shape), shape.dp_metadata, fetches_masks); });
    };
    graphs_.push_back(capture(true));
    const bool has_twin = shape.decode_rows <= kMostUnguidedRows && shape.prefill_rows == 0;
    unguided_graphs_.push_back(has_twin ? capture(false) : nullptr);
  }
}

void ModelRunner::warm_up(const Deadline& deadline) {
  if (rank_->device().kind() == DeviceKind::kCpu) return;
  const TraceRange range("warm_up");
  const auto run = [&](const Batch& batch, const std::function<void()>& step) {
    upload_inputs({}, batch, in_flight_[0]);
    step();
    in_flight_[0].done->record();
    in_flight_[0].done->wait(deadline);
    rank_->check_peers();
  };
  const Batch one = decoding_batch(1, rank_->capacity().decode_width());
  run(one, [&] { compute(one, {.tokens = 1, .spans = 1}, /*fetches_masks=*/true); });
  for (size_t index = 0; index < graphs_.size(); ++index) {
    run(batch_of(graph_shapes_[index]), graphs_[index]);
    if (unguided_graphs_[index]) run(batch_of(graph_shapes_[index]), unguided_graphs_[index]);
  }
  if (rank_->wait_counter() != nullptr) rank_->stream().zero(rank_->wait_counter(), sizeof(int64_t));
}

void ModelRunner::launch(const SchedulerOutput& scheduled) {
  InFlightStep& in_flight = in_flight_[launched_++ % kStepsInFlight];
  const std::optional<size_t> graph = choose_graph(graph_shapes_, scheduled, rank_->capacity());
  prepare_inputs(scheduled, graph ? batch_of(graph_shapes_[*graph]) : eager_batch(scheduled), in_flight);

  const TraceRange range("run_model");
  const bool guided = !in_flight.guided_rows.empty();
  if (graph) {
    rank_->await_copies(scheduled.awaited_copies);
    (guided || !unguided_graphs_[*graph] ? graphs_ : unguided_graphs_)[*graph]();
  } else {
    const int rows = in_flight.batch.span_count();
    in_flight.batch.host_spans = {in_flight.staging.inputs(rows).spans.data<Span>(),
                                  static_cast<size_t>(rows)};
    compute(in_flight.batch, scheduled.dp_metadata, guided,
            rank_->begin_layers(scheduled.kv_chunks, scheduled.awaited_copies),
            prompt_rows(scheduled, in_flight));
  }

  state_saver_.queue(scheduled, drafting_.drafts > 0 ? device_slots_.speculation_states : Tensor());

  const StepOutputs& outputs = device_staging_.outputs();
  rank_->ops().copy_words({in_flight.staging.outputs().load.touched.data(), outputs.load.touched.data(),
                           outputs.bytes_with(drafting_.sampled_rows(in_flight.batch))});
  if (rank_->wait_counter() != nullptr)
    rank_->ops().copy_words({in_flight.staging.waited_ns().data(), rank_->wait_counter(), sizeof(int64_t)});
  in_flight.done->record();
}

bool ModelRunner::oldest_is_done() const {
  return steps_in_flight() > 0 && in_flight_[collected_ % kStepsInFlight].done->done();
}

RunnerOutput ModelRunner::collect() {
  const TraceRange range("read_output");
  InFlightStep& in_flight = in_flight_[collected_++ % kStepsInFlight];
  rank_->check_peers();
  const StepOutputs& outputs = in_flight.staging.outputs();
  RunnerOutput output{.rank = rank_->shard().rank,
                      .sampled = samples_by_chunk(in_flight),
                      .has_top_logprobs = in_flight.has_top_logprobs,
                      .experts_touched = *outputs.load.touched.data<int64_t>()};
  for (const GuidedRow& row : in_flight.guided_rows) {
    if (!host_masks_.were_fetched(row.slot, row.ticket))
      output.sampled[static_cast<size_t>(row.chunk) * rank_->capacity().samples_each()].token = kMissedMasks;
  }
  if (KvConnector* connector = rank_->connector()) {  // Each row of a prefiller's step is a KV chunk.
    const size_t each = rank_->capacity().samples_each();
    connector->end_step([&](size_t row) { return std::isfinite(output.sampled[row * each].logprob); });
  }
  for (int row = 0, rows = std::exchange(in_flight.logit_count, 0); row < rows; ++row) {
    const float* logits = in_flight.logits[row].data<float>();
    output.prompts.logits.emplace_back(logits, logits + in_flight.logits.size(1));
  }
  if (const int rows = std::exchange(in_flight.score_count, 0); rows > 0)
    output.prompts.scores.assign(in_flight.scores.data<Sampled>(), in_flight.scores.data<Sampled>() + rows);
  if (steps_in_flight() > 0 && !next_load_report_.passed()) return output;
  next_load_report_ = Deadline(kLoadReportInterval);
  const auto* expert_rows = outputs.load.rows.data<int64_t>();
  output.load = {static_cast<double>(*in_flight.staging.waited_ns().data<int64_t>()) / 1e9,
                 {expert_rows, expert_rows + outputs.load.rows.shape().elements()}};
  return output;
}

PromptRows ModelRunner::prompt_rows(const SchedulerOutput& scheduled, InFlightStep& in_flight) const {
  if (!in_flight.scores) return {};
  for (const TokenRun& run : scheduled.logit_runs) in_flight.logit_count += run.count;
  for (const TokenRun& run : scheduled.score_runs) in_flight.score_count += run.count;
  return {.logit_runs = scheduled.logit_runs,
          .score_runs = scheduled.score_runs,
          .at_once = rank_->capacity().sequences,
          .logits = in_flight.logits,
          .scores = in_flight.scores};
}

std::vector<Sampled> ModelRunner::samples_by_chunk(const InFlightStep& in_flight) const {
  const Batch& batch = in_flight.batch;
  const auto* checked = in_flight.staging.outputs().sampled.data<Sampled>();
  const Sampled* drafted = checked + batch.scored_count();
  const ScoredRows scored = batch.scored();
  const int chunks = in_flight.decode_rows + in_flight.prefill_rows;
  std::vector<Sampled> samples;
  samples.reserve(static_cast<size_t>(chunks) * rank_->capacity().samples_each());
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const int row =
        chunk < in_flight.decode_rows ? chunk : batch.decode_count + chunk - in_flight.decode_rows;
    for (int place = 0; place <= drafting_.drafts; ++place)
      samples.push_back(place < scored.count_of(row) ? checked[scored.first_of(row) + place]
                                                     : Sampled{.token = -1});
    for (int draft = 0; draft < drafting_.drafts; ++draft)
      samples.push_back(draft < drafting_.made_in(batch) ? drafted[draft * batch.span_count() + row]
                                                         : Sampled{.token = -1});
  }
  return samples;
}

void ModelRunner::prepare_inputs(const SchedulerOutput& scheduled, const Batch& batch,
                                 InFlightStep& in_flight) {
  const TraceRange range("prepare_inputs");
  for (const NewSequence& sequence : scheduled.new_sequences) upload_new_sequence(sequence);
  for (const SlotMasks& row : scheduled.masks) host_masks_.write(row);
  upload_inputs(scheduled, batch, in_flight);
}

void ModelRunner::upload_new_sequence(const NewSequence& sequence) {
  const int slot = sequence.slot;
  slots_.at(slot).sampling = sequence.sampling;
  slots_[slot].pages.clear();
  upload_row(rank_->ops(), sequence.tokens, host_slots_.history[slot], device_slots_.history[slot]);
  upload_row(rank_->ops(), sequence.biases, host_slots_.biases[slot], device_slots_.biases[slot]);
  // A decoder's sequence starts with a decoding span, as does one whose masks were late. It has no drafts,
  // and its last token fills their places, so that nothing of the slot's last request goes through the model.
  if (const int drafts = rank_->capacity().drafts; sequence.decodes && drafts > 0) {
    const auto length = static_cast<int32_t>(sequence.tokens.size());
    upload_row(rank_->ops(), std::vector(drafts, sequence.tokens.back()),
               host_slots_.history[slot].slice(0, length, drafts),
               device_slots_.history[slot].slice(0, length, drafts));
    upload_row(rank_->ops(), std::vector{SpeculationState{.length = length}},
               host_slots_.speculation_states[slot], device_slots_.speculation_states[slot]);
  }
}

/// Padding fills up the decode spans of `batch`, and then its prefill spans.
void ModelRunner::upload_inputs(const SchedulerOutput& scheduled, const Batch& batch,
                                InFlightStep& in_flight) {
  const int rows = batch.span_count();
  const StepInputs inputs = in_flight.staging.inputs(rows);
  auto* spans = inputs.spans.data<Span>();
  auto* settings = inputs.settings.data<SamplingRow>();
  auto new_page = scheduled.new_pages.begin();
  in_flight.decode_rows = scheduled.decode_count;
  in_flight.prefill_rows = static_cast<int>(scheduled.rows.size()) - scheduled.decode_count;
  in_flight.batch = batch;
  in_flight.has_top_logprobs = false;
  in_flight.guided_rows.clear();
  int row = 0;
  int token = 0;
  int page = 0;
  const auto pad_up_to = [&](int end, int tokens_each) {
    for (; row < end; ++row, token += tokens_each) {
      spans[row] = {.first_token = token, .token_count = tokens_each};
      settings[row] = {.wanted = 0};
    }
  };
  for (const ScheduledRow& given : scheduled.rows) {
    if (row == scheduled.decode_count) pad_up_to(batch.decode_count, batch.decode_width);
    Slot& slot = slots_[given.slot];
    spans[row] = {.slot = given.slot,
                  .first_token = token,
                  .token_count = given.token_count,
                  .length = given.length,
                  .first_page = page,
                  .snapshots = given.snapshots};
    if (row < batch.decode_count) spans[row].snapshots.to[0] = {};  // The StateSaver writes that one.
    settings[row] = slot.sampling;
    settings[row].wanted = given.samples;
    settings[row].mask_ticket = given.mask_ticket;
    if (given.mask_ticket != 0)
      in_flight.guided_rows.push_back(
          {static_cast<int>(&given - scheduled.rows.data()), given.slot, given.mask_ticket});
    in_flight.has_top_logprobs = in_flight.has_top_logprobs || slot.sampling.top_logprobs > 0;
    while (std::ssize(slot.pages) < given.page_count) slot.pages.push_back(*new_page++);
    std::ranges::copy(slot.pages, inputs.pages.data<int32_t>() + page);
    ++row;
    token += given.token_count;
    page += static_cast<int>(slot.pages.size());
  }
  pad_up_to(batch.decode_count, batch.decode_width);
  pad_up_to(rows, 1);
  rank_->ops().copy_words(
      {device_staging_.inputs(rows).spans.data(), inputs.spans.data(), inputs.bytes_with(page)});
}

Batch ModelRunner::batch_of(int rows, int decode_count, int token_count, int decode_width) const {
  const StepInputs inputs = device_staging_.inputs(rows);
  return {inputs.spans, inputs.pages, decode_count, token_count, decode_width};
}

Batch ModelRunner::batch_of(const GraphShape& shape) const {
  return batch_of(shape.decode_rows + shape.prefill_rows, shape.decode_rows, shape.tokens,
                  shape.decode_width);
}

Batch ModelRunner::decoding_batch(int rows, int decode_width) const {
  return batch_of(rows, rows, rows * decode_width, decode_width);
}

Batch ModelRunner::eager_batch(const SchedulerOutput& scheduled) const {
  // Even a DP rank with nothing to run serves the others' tokens, in each micro-batch.
  const int least = scheduled.dp_metadata.micro_batch_tokens > 0 ? 2 : 1;
  const auto rows = static_cast<int>(scheduled.rows.size());
  return rows < least ? decoding_batch(least, scheduled.decode_width)
                      : batch_of(rows, scheduled.decode_count, scheduled.token_count, scheduled.decode_width);
}

void ModelRunner::compute(const Batch& batch, const DpMetadata& dp_metadata, bool fetches_masks,
                          const std::function<void(int64_t)>& on_cached, const PromptRows& prompt) const {
  const StepOutputs& outputs = device_staging_.outputs();
  rank_->queue_step(batch, dp_metadata, outputs.load,
                    {.settings = device_staging_.inputs(batch.span_count()).settings,
                     .biases = device_slots_.biases,
                     .mask_headers = host_slots_.mask_headers,
                     .host_masks = host_slots_.masks,
                     .masks = fetches_masks ? device_slots_.masks : Tensor(),
                     .history = device_slots_.history,
                     .speculation_states = device_slots_.speculation_states,
                     .drafting = drafting_,
                     .out = outputs.sampled,
                     .prompt = prompt},
                    on_cached);
}

}  // namespace shunter
