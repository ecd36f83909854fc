#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace shunter {

Scheduler::Scheduler(const Capacity& capacity, bool reuse_prefixes)
    : capacity_(capacity), pool_(capacity.pages, reuse_prefixes) {
  for (int slot = capacity.sequences - 1; slot >= 0; --slot) free_slots_.push_back(slot);
  for (StepPlan& plan : plans_) plan.chunks.reserve(capacity.sequences);
}

void Scheduler::add(std::unique_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }

void Scheduler::cancel(RequestId id) {
  std::erase_if(waiting_, [&](const auto& sequence) { return sequence->id == id; });
  for (const auto& sequence : running_) {
    if (sequence->id == id) sequence->ended = true;
  }
  retire_ended();
}

const StepPlan* Scheduler::schedule() {
  if (steps_in_flight() == kStepsInFlight || !grow_tables()) return nullptr;
  StepPlan& plan = plans_[launched_ % kStepsInFlight];
  plan.chunks.clear();
  plan.decode_count = plan.token_count = 0;
  const auto has_room = [&] { return plan.token_count < capacity_.step_tokens; };

  for (const auto& sequence : running_) {
    if (sequence->backlog() == 1) add_chunk(plan, *sequence, /*new_slot=*/false);
  }
  for (const auto& sequence : running_) {
    if (sequence->backlog() > 1 && has_room()) add_chunk(plan, *sequence, /*new_slot=*/false);
  }
  while (has_room() && admit_next()) add_chunk(plan, *running_.back(), /*new_slot=*/true);

  if (plan.chunks.empty()) return nullptr;
  ++launched_;
  return &plan;
}

void Scheduler::land(std::span<const Sampled> sampled, std::vector<Output>& outputs) {
  const StepPlan& plan = plans_[totals_.steps++ % kStepsInFlight];
  for (size_t row = 0; row < plan.chunks.size(); ++row) {
    Sequence& sequence = *plan.chunks[row].sequence;
    --sequence.steps_in_flight;
    if (!plan.chunks[row].samples) continue;
    --sequence.tokens_in_flight;
    if (!sequence.ended) outputs.push_back(accept(sequence, sampled[row]));
  }
  retire_ended();
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.running = static_cast<int>(running_.size());
  stats.waiting = static_cast<int>(waiting_.size());
  stats.pages_in_use = pool_.held();
  stats.pages_total = capacity_.pages;
  return stats;
}

int64_t Scheduler::prompt_backlog() const {
  int64_t tokens = 0;
  for (const auto& sequence : running_) tokens += std::max(sequence->backlog() - 1, 0);
  for (const auto& sequence : waiting_) tokens += sequence->known_length();
  return tokens;
}

/// Gives every running sequence room for its next token. False if that must wait for a step to land.
bool Scheduler::grow_tables() {
  for (size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    const bool has_room = sequence.scheduled + sequence.backlog() <= sequence.table.capacity();
    if (has_room || pool_.extend(sequence.table)) {
      ++index;
    } else if (steps_in_flight() > 0) {
      return false;
    } else {
      preempt_newest();
    }
  }
  return true;
}

void Scheduler::preempt_newest() {
  release(*running_.back());
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  ++totals_.preemptions;
}

/// Starts the first waiting sequence if there are pages for its whole prompt, so no prefill stalls halfway.
bool Scheduler::admit_next() {
  if (waiting_.empty() || free_slots_.empty()) return false;
  Sequence& sequence = *waiting_.front();
  const std::optional<int> cached = pool_.open(sequence.table, sequence.tokens);
  if (!cached) return false;

  sequence.scheduled = *cached;
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  if (!sequence.cached_prompt_tokens) {
    sequence.cached_prompt_tokens = cached;
    totals_.prompt_tokens += sequence.known_length();
    totals_.cached_prompt_tokens += *cached;
  }
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

void Scheduler::add_chunk(StepPlan& plan, Sequence& sequence, bool new_slot) {
  const int count = std::min(sequence.backlog(), capacity_.step_tokens - plan.token_count);
  const bool samples = count == sequence.backlog();
  sequence.scheduled += count;
  ++sequence.steps_in_flight;
  if (samples) ++sequence.tokens_in_flight;
  publish_pages(sequence);

  plan.chunks.push_back({&sequence, count, sequence.scheduled, samples, new_slot});
  plan.token_count += count;
  if (plan.token_count == std::ssize(plan.chunks)) ++plan.decode_count;
}

Output Scheduler::accept(Sequence& sequence, const Sampled& sampled) {
  sequence.tokens.push_back(sampled.token);
  publish_pages(sequence);
  ++totals_.generation_tokens;

  Output output{.request = sequence.id,
                .token = sampled.token,
                .logprob = sampled.logprob,
                .cached_tokens = sequence.cached_prompt_tokens.value_or(0)};
  for (int rank = 0; rank < sequence.sampling.top_logprobs && sampled.top_tokens[rank] >= 0; ++rank) {
    output.top_logprobs.emplace_back(sampled.top_tokens[rank], sampled.top_logprobs[rank]);
  }
  if (std::ranges::count(sequence.stop_tokens, sampled.token) > 0) {
    output.finish = FinishReason::kStop;
  } else if (sequence.known_length() == sequence.max_length) {
    output.finish = FinishReason::kLength;
  }
  sequence.ended = output.finish != FinishReason::kNone;
  return output;
}

void Scheduler::publish_pages(Sequence& sequence) {
  const int settled = std::min(sequence.scheduled, sequence.known_length());
  pool_.publish(sequence.table, std::span(sequence.tokens).first(settled));
}

void Scheduler::release(Sequence& sequence) {
  pool_.close(sequence.table);
  free_slots_.push_back(sequence.slot);
}

void Scheduler::retire_ended() {
  for (auto& sequence : running_) {
    if (!sequence->ended || sequence->steps_in_flight > 0) continue;
    release(*sequence);
    sequence.reset();
  }
  std::erase(running_, nullptr);
}

}  // namespace shunter
