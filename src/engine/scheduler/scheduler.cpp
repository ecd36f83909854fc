#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.h"
#include "base/integers.h"

namespace shunter {
namespace {

constexpr const char* kNotFinite =
    "the model's logits are not finite for this request: a weight that it uses is NaN or infinite, or its "
    "activations overflowed";
constexpr const char* kNoTokenLeft =
    "no token is left that the request's structured output, allowed_token_ids and bad_words all permit";

Output output_of(const Sequence& sequence, const Sampled& sampled) {
  Output output{.request = sequence.id,
                .token = sampled.token,
                .logprob = sampled.logprob,
                .cached_tokens = sequence.cached_prompt_tokens.value_or(0),
                .queued_seconds = sequence.queued_seconds};
  for (int rank = 0; rank < sequence.sampling.top_logprobs && sampled.top_tokens[rank] >= 0; ++rank) {
    output.top_logprobs.emplace_back(sampled.top_tokens[rank], sampled.top_logprobs[rank]);
  }
  return output;
}

/// The first row always counts. A later row whose token is -1 followed a rejected draft, and does not.
bool all_finite(std::span<const Sampled> rows) {
  return std::ranges::all_of(rows, [&](const Sampled& row) {
    return !std::isnan(row.logprob) || (row.token < 0 && &row != rows.data());
  });
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity, const CacheSettings& cache,
                     const KvTransferSettings& kv_transfer)
    : capacity_(capacity),
      cache_(capacity, cache),
      policy_(make_role_policy(kv_transfer, capacity.recurrent, cache_, connector_)) {
  totals_.accepted_by_position.resize(capacity.drafts);
  for (StepPlan& plan : plans_) plan.chunks.reserve(capacity.sequences);
}

void Scheduler::add(Sequence sequence) { policy_->on_arrival(sequences_.add(std::move(sequence))); }

void Scheduler::cancel(RequestId id) {
  Sequence* sequence = sequences_.find(id);
  if (sequence == nullptr) return;
  connector_.abort(*sequence);
  end(*sequence);
  release_unused();
}

void Scheduler::set_paused(RequestId id, bool paused) {
  if (Sequence* sequence = sequences_.find(id)) sequence->paused = paused;
}

void Scheduler::reorder(RequestId id) {
  Sequence* sequence = sequences_.find(id);
  if (sequence == nullptr || sequence->state() != SequenceState::kWaitingForRemoteKv) return;
  // The old transfer may still write, so the request starts again in other memory.
  connector_.abort(*sequence);
  sequences_.restart(*sequence);
  release_unused();
}

void Scheduler::guide(Guidance& guidance) {
  Sequence* sequence = sequences_.find(guidance.request);
  if (sequence == nullptr || !sequence->masks_due) return;
  sequence->masks.swap(guidance.masks);
  sequence->masks_due.reset();
}

void Scheduler::finish_transfer(TransferId transfer_id, bool complete) {
  Sequence* sequence = connector_.close(transfer_id);
  if (sequence == nullptr) return;
  if (!has_ended(sequence->state())) {
    const SequenceState next = policy_->after_transfer(*sequence, complete);
    if (has_ended(next)) {
      end(*sequence);
    } else if (next != sequence->state()) {
      sequences_.set_state(*sequence, next);
    }
  }
  release_unused();
}

bool Scheduler::needs_output_first() const {
  if (!sequences_.has_guided()) return false;
  return std::ranges::any_of(sequences_.admitted(), [](const Sequence& sequence) {
    return sequence.guided && sequence.tokens_in_flight > 0 && !has_ended(sequence.state());
  });
}

Seconds Scheduler::wait_for_masks() const {
  Seconds longest{0};
  if (!sequences_.has_guided()) return longest;
  for (const Sequence& sequence : sequences_.admitted()) {
    if (sequence.masks_due && !has_ended(sequence.state()))
      longest = std::max(longest, sequence.masks_due->left());
  }
  return longest;
}

Demand Scheduler::demand() const {
  Demand demand;
  const auto add_prompt = [&](const Sequence& sequence, int tokens) {
    ++demand.prompts;
    demand.prompt_tokens += tokens;
    demand.first_arrival = std::min(demand.first_arrival, sequence.arrival_step);
  };
  for (const Sequence& sequence : sequences_.admitted()) {
    if (decodes(sequence)) {
      ++demand.decoding;
    } else if (sequence.backlog() > 0) {
      add_prompt(sequence, sequence.backlog());
    }
  }
  // A request that waits for a slot or for pages would gain nothing from longer chunks.
  int64_t slots = capacity_.sequences - std::ssize(sequences_.admitted());
  int pages = capacity_.pages - cache_.pages_in_use();
  for (const Sequence& sequence : sequences_.queued()) {
    const int tokens = sequence.known_length() - sequence.cached_on_arrival;
    pages -= ceil_div(tokens, kPageTokens);
    if (--slots < 0 || pages < 0) break;
    add_prompt(sequence, tokens);
  }
  return demand;
}

const StepPlan* Scheduler::schedule(int prompt_budget) {
  if (steps_in_flight() == kStepsInFlight || !grow_running()) return nullptr;
  fail_overdue_transfers();
  const bool admits_first = policy_->admits_before_step();
  while (admits_first && admit_next() != nullptr) {
  }

  StepPlan& plan = plans_[launched_ % kStepsInFlight];
  plan.chunks.clear();
  plan.token_count = plan.logit_count = 0;
  std::vector<Sequence*> prefilling;
  for (Sequence& sequence : sequences_.admitted()) {
    if (decodes(sequence)) {
      add_chunk(plan, sequence, capacity_.step_tokens);
    } else if (sequence.backlog() > 0) {
      prefilling.push_back(&sequence);
    }
  }
  // A later chunk of one token does not count as decoding. It may share a page that this very step fills, and
  // decode attention reads earlier tokens without waiting for the step's writes.
  plan.decode_count = static_cast<int>(plan.chunks.size());
  const int step_tokens =
      plan.token_count + std::min(prompt_budget, capacity_.step_tokens - plan.token_count);
  const auto has_room = [&] {
    return plan.token_count < step_tokens &&
           (plan.logit_count == 0 || plan.logit_count < capacity_.prompt_logits);
  };
  for (Sequence* sequence : prefilling) {
    if (has_room()) add_chunk(plan, *sequence, step_tokens);
  }
  while (!admits_first && has_room()) {
    Sequence* sequence = admit_next();
    if (sequence == nullptr) break;
    if (sequence->backlog() > 0) add_chunk(plan, *sequence, step_tokens);
  }

  if (plan.chunks.empty()) return nullptr;
  ++launched_;
  cache_.advance_step();
  return &plan;
}

void Scheduler::update_from_output(std::span<const Sampled> sampled, std::vector<Output>& outputs,
                                   PromptPredictions prompts) {
  const StepPlan& plan = plans_[totals_.steps++ % kStepsInFlight];
  auto next_logits = prompts.logits.begin();
  auto next_score = prompts.scores.begin();
  for (size_t row = 0; row < plan.chunks.size(); ++row) {
    const Chunk& chunk = plan.chunks[row];
    Sequence& sequence = *chunk.sequence;
    --sequence.steps_in_flight;
    const size_t each = capacity_.samples_each();
    const std::span<const Sampled> own = sampled.subspan(row * each, each);
    const std::span<const Sampled> scores(next_score, sequence.scores_prompt ? chunk.logit_count : 0);
    // A sequence whose cache is withdrawn may owe its NaNs to another, and has nothing left to spoil.
    if (!sequence.kv.withdrawn &&
        !(all_finite(own.first(chunk.samples ? capacity_.decode_width() : 1)) && all_finite(scores)))
      fail(sequence, outputs);
    const bool counts = sequence.state() == SequenceState::kRunning;
    if (sequence.state() == SequenceState::kSuspect)
      sequence.logits_begin = std::min(sequence.logits_begin, chunk.first_logit);

    for (int index = 0; index < chunk.logit_count; ++index) {
      Output output = sequence.scores_prompt
                          ? output_of(sequence, *next_score++)
                          : Output{.request = sequence.id,
                                   .token = sequence.text.tokens()[chunk.first_logit + index + 1],
                                   .logits = std::move(*next_logits++)};
      if (sequence.scores_prompt)  // A scored row reports a rank in place of its token.
        output.rank = std::exchange(output.token, sequence.text.tokens()[chunk.first_logit + index + 1]);
      output.in_prompt = true;
      if (counts) outputs.push_back(std::move(output));
    }
    if (!chunk.samples) continue;
    --sequence.tokens_in_flight;
    if (counts) keep_tokens(sequence, own, outputs);
  }
  release_unused();
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  // An aborted transfer counts as waiting too, because it still holds a slot.
  stats.waiting = static_cast<int>(sequences_.queued().size()) +
                  sequences_.count(SequenceState::kWaitingForRemoteKv) +
                  sequences_.count(SequenceState::kAbortingRemoteKv);
  stats.running = sequences_.size() - stats.waiting;
  stats.pages_in_use = cache_.pages_in_use();
  stats.pages_total = capacity_.pages;
  return stats;
}

int64_t Scheduler::prompt_backlog() const {
  int64_t tokens = 0;
  for (const Sequence& sequence : sequences_.admitted()) tokens += std::max(sequence.backlog() - 1, 0);
  for (const Sequence& sequence : sequences_.queued()) tokens += sequence.known_length();
  return tokens;
}

/// Gives every running sequence room for its next token. Returns false if that must wait for a step to end.
bool Scheduler::grow_running() {
  const auto has_room = [&](Sequence& sequence) {
    return sequence.backlog() == 0 || cache_.grow(sequence.kv, sequence.cache_length());
  };
  while (!std::ranges::all_of(sequences_.admitted(), has_room)) {
    if (steps_in_flight() > 0) return false;
    preempt_newest();
  }
  return true;
}

/// There is always a victim, because the sequence that needs room is running.
void Scheduler::preempt_newest() {
  std::list<Sequence>& admitted = sequences_.admitted();
  Sequence& newest =
      *std::ranges::find(admitted.rbegin(), admitted.rend(), SequenceState::kRunning, &Sequence::state);
  cache_.free(newest.kv);
  sequences_.set_state(newest, SequenceState::kWaiting);
  ++totals_.preemptions;
}

void Scheduler::fail_overdue_transfers() {
  if (sequences_.count(SequenceState::kWaitingForRemoteKv) == 0) return;
  for (Sequence& sequence : sequences_.admitted()) {
    if (sequence.state() != SequenceState::kWaitingForRemoteKv || !sequence.remote_kv_due.passed()) continue;
    connector_.abort(sequence, text("no prefiller sent the prompt's KV cache within ",
                                    sequence.remote_kv_due.budget().count(), " s"));
    end(sequence);
  }
  release_unused();
}

/// Admits the next queued sequence if its whole prompt has room, so that no prefill stalls halfway.
Sequence* Scheduler::admit_next() {
  if (!cache_.has_free_slot()) return nullptr;
  std::list<Sequence>& queued = sequences_.queued();
  const auto next = std::ranges::find_if(queued, [&](Sequence& sequence) {
    return !sequence.paused && policy_->may_admit(sequence, totals_.steps);
  });
  if (next == queued.end()) return nullptr;
  Sequence& sequence = *next;
  std::optional<KvAllocation> allocation =
      cache_.allocate(sequence.text.view().first(sequence.cache_length()), limits_for(sequence));
  if (!allocation) return nullptr;

  sequence.kv = std::move(*allocation);
  const int cached = sequence.kv.reused_pages * kPageTokens;
  sequence.scheduled = cached;
  sequence.sent_pages = 0;
  sequence.has_sampled = sequence.on_device = false;
  sequence.drafts.clear();
  if (!sequence.cached_prompt_tokens) {
    sequence.cached_prompt_tokens = std::min(cached, sequence.sampling.prompt_length);
    sequence.queued_seconds =
        static_cast<float>(Seconds(std::chrono::steady_clock::now() - sequence.submitted).count());
    sequence.waiting_tokens.reset();
    totals_.prompt_tokens += sequence.known_length();
    totals_.cached_prompt_tokens += cached;
  } else if (sequence.state() == SequenceState::kWaitingToRetry) {
    sequence.cached_prompt_tokens = std::min(*sequence.cached_prompt_tokens, cached);
  }
  sequences_.set_state(sequence, policy_->on_admitted(sequence));
  return &sequence;
}

AllocationLimits Scheduler::limits_for(const Sequence& sequence) const {
  AllocationLimits limits;
  if (sequence.wants_logits()) {
    limits.max_cached_tokens = sequence.logits_begin;
  } else if (sequence.masks_due && cache_.needs_snapshots()) {
    // Its last token must wait for masks, but a snapshot must be read in this step. So one more must run.
    limits.max_cached_tokens = sequence.known_length() - 2;
  }
  policy_->tighten_limits(limits, sequence, static_cast<int>(sequences_.admitted().size()));
  return limits;
}

bool Scheduler::decodes(const Sequence& sequence) const {
  return sequence.backlog() == 1 && (capacity_.drafts == 0 || sequence.has_sampled);
}

void Scheduler::add_chunk(StepPlan& plan, Sequence& sequence, int step_tokens) {
  const int drafts = decodes(sequence) ? capacity_.drafts : 0;
  int count = std::min(sequence.backlog(), step_tokens - plan.token_count);
  const int logits_limit = sequence.logits_begin + capacity_.prompt_logits - plan.logit_count;
  if (sequence.wants_logits() && !sequence.scores_prompt && logits_limit < sequence.logits_end)
    count = std::min(count, logits_limit - sequence.scheduled);
  const bool samples = count == sequence.backlog() && sequence.may_sample();
  // Masks past the first are for drafts that the host has seen, and a preemption loses those.
  const int64_t masks = samples && sequence.guided ? std::ssize(sequence.masks) / capacity_.mask_words : 0;
  sequence.scheduled += count;
  ++sequence.steps_in_flight;
  if (samples) ++sequence.tokens_in_flight;
  commit_pages(sequence);
  sequence.has_sampled = samples;
  const int first_logit = sequence.logits_begin;
  sequence.logits_begin = std::clamp(sequence.scheduled, first_logit, sequence.logits_end);

  const int pages = ceil_div(sequence.scheduled + capacity_.slack(), kPageTokens);
  plan.chunks.push_back({.sequence = &sequence,
                         .token_count = count + drafts,
                         .length = sequence.scheduled + drafts,
                         .samples = samples,
                         .new_slot = !std::exchange(sequence.on_device, true),
                         .known_pages = std::exchange(sequence.sent_pages, pages),
                         .page_count = pages,
                         .snapshots = cache_.plan_snapshots(sequence.kv, sequence.text.view(),
                                                            sequence.scheduled - count, sequence.scheduled),
                         .first_logit = first_logit,
                         .logit_count = sequence.logits_begin - first_logit,
                         .mask_count = static_cast<int>(std::min(masks, std::ssize(sequence.drafts) + 1))});
  if (!sequence.scores_prompt) plan.logit_count += plan.chunks.back().logit_count;
  plan.token_count += count + drafts;
}

void Scheduler::keep_tokens(Sequence& sequence, std::span<const Sampled> sampled,
                            std::vector<Output>& outputs) {
  if (!sequence.drafts.empty()) ++totals_.drafts;
  for (int place = 0; place <= capacity_.drafts && sampled[place].token >= 0 && !has_ended(sequence.state());
       ++place) {
    if (std::isinf(sampled[place].logprob)) {
      policy_->report_failure(sequence, kNoTokenLeft, outputs);
      return end(sequence);
    }
    if (place > 0) ++sequence.scheduled;  // The token before was a draft, and is in the cache.
    Output& output = outputs.emplace_back(append_token(sequence, sampled[place]));
    if (place >= std::ssize(sequence.drafts)) continue;
    output.draft = sequence.drafts[place];
    if (sampled[place + 1].token >= 0) ++totals_.accepted_by_position[place];
  }
  sequence.drafts.clear();
  for (const Sampled& draft : sampled.last(capacity_.drafts))
    sequence.drafts.emplace_back(draft.token, draft.logprob);
  if (!sequence.guided || has_ended(sequence.state())) return;
  sequence.masks.clear();
  sequence.masks_due.emplace(kMaskTimeout);
  std::vector<int32_t>& next_drafts = outputs.back().next_drafts.emplace();
  for (const auto& [token, logprob] : sequence.drafts) next_drafts.push_back(token);
}

Output Scheduler::append_token(Sequence& sequence, const Sampled& sampled) {
  sequence.text.append(sampled.token);
  commit_pages(sequence);
  ++totals_.generation_tokens;

  Output output = output_of(sequence, sampled);
  if (std::ranges::count(sequence.stop_tokens, sampled.token) > 0) {
    output.finish = FinishReason::kStop;
  } else if (sequence.known_length() == sequence.max_length) {
    output.finish = FinishReason::kLength;
  }
  if (output.finish != FinishReason::kNone) end(sequence);
  return output;
}

void Scheduler::commit_pages(Sequence& sequence) {
  // Decoding takes no snapshots, and without one its pages are of no use to others.
  if (cache_.needs_snapshots() && sequence.has_sampled) return;
  cache_.commit(sequence.kv, sequence.text.view(), sequence.scheduled);
}

/// Handles NaNs in the step that has just ended. Even a cancelled sequence has offered its pages to others.
void Scheduler::fail(Sequence& sequence, std::vector<Output>& outputs) {
  cache_.withdraw(sequence.kv);
  if (!has_ended(sequence.state())) {
    policy_->report_failure(sequence, kNotFinite, outputs);
    end(sequence);
  }
  for (Sequence& other : sequences_.admitted()) {
    if (other.kv.ready_step < totals_.steps) continue;
    cache_.withdraw(other.kv);
    // One that waits for remote KV becomes suspect when that has arrived.
    if (other.state() == SequenceState::kRunning) sequences_.set_state(other, SequenceState::kSuspect);
  }
}

/// A queued sequence is destroyed at once. Any other is left to `release_unused`.
void Scheduler::end(Sequence& sequence) {
  if (is_queued(sequence.state())) {
    connector_.close(sequence.transfer_id);
    return sequences_.erase(sequence);
  }
  const bool loading = sequence.state() == SequenceState::kWaitingForRemoteKv;
  sequences_.set_state(sequence, loading ? SequenceState::kAbortingRemoteKv : SequenceState::kEnded);
}

/// Frees the cache of ended and suspect sequences that no step or transfer uses, and queues the latter again.
void Scheduler::release_unused() {
  const int staying =
      sequences_.count(SequenceState::kRunning) + sequences_.count(SequenceState::kWaitingForRemoteKv);
  if (staying == std::ssize(sequences_.admitted())) return;
  std::vector<Sequence*> released;
  for (Sequence& sequence : sequences_.admitted()) {
    const bool leaves = has_ended(sequence.state()) || sequence.state() == SequenceState::kSuspect;
    if (!leaves || sequence.steps_in_flight > 0 || sequence.transfer_id != 0) continue;
    cache_.free(sequence.kv);
    released.push_back(&sequence);
  }
  // Each goes to the front of the queue, so going backwards keeps their order.
  for (; !released.empty(); released.pop_back()) {
    Sequence& sequence = *released.back();
    has_ended(sequence.state()) ? sequences_.erase(sequence)
                                : sequences_.set_state(sequence, SequenceState::kWaitingToRetry);
  }
}

}  // namespace shunter
