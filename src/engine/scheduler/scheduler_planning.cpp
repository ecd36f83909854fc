// The half of Scheduler that plans a step: who gets cache, who loses it, and whose tokens run.

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/integers.h"
#include "engine/scheduler/scheduler.h"

namespace shunter {
namespace {

/// A prompt passes another only if that one is at least this many times as long. When the two share steps
/// equally, it is the least ratio at which their mean time to first token gains.
constexpr int kPassingRatio = 2;

void take_copies(std::vector<CopyId>& jobs, StepPlan& plan) {
  plan.awaited_copies.insert(plan.awaited_copies.end(), jobs.begin(), jobs.end());
  jobs.clear();
}

}  // namespace

Demand Scheduler::demand() const {
  Demand demand{.decoding =
                    sequences_.count(SequenceState::kRunning) - static_cast<int>(sequences_.paused().size())};
  for (const Sequence* sequence : restoring_)
    demand.decoding -= sequence->state() == SequenceState::kRunning && !sequence->paused ? 1 : 0;
  const auto add_prompt = [&](const Sequence& sequence, int tokens) {
    ++demand.prompts;
    demand.prompt_tokens += tokens;
    demand.first_arrival = std::min(demand.first_arrival, sequence.arrival_step);
  };
  for (const Sequence* sequence : prefilling_) {
    if (sequence->backlog() == 0) continue;
    --demand.decoding;
    add_prompt(*sequence, sequence->backlog());
  }
  // A request that waits for a slot or for pages would gain nothing from longer chunks.
  int slots = capacity_.sequences - sequences_.admitted_count();
  int pages = capacity_.pages - cache_.pages_in_use();
  for (const Sequence* sequence : sequences_.queued()) {
    pages -= ceil_div(sequence->uncached_length(), kPageTokens);
    if (--slots < 0 || pages < 0) break;
    add_prompt(*sequence, sequence->uncached_length());
  }
  return demand;
}

const StepPlan* Scheduler::schedule(int prompt_budget, bool with_drafts) {
  if (steps_in_flight() == kStepsInFlight || !grow_running()) return nullptr;
  fail_overdue_transfers();
  waits_for_older_.reset();
  while (policy_->admits_before_step() && admit_next() != nullptr) {
  }

  StepPlan& plan = plans_[launched_ % kStepsInFlight];
  plan.chunks.clear();
  plan.masks.clear();
  plan.awaited_copies.clear();
  plan.token_count = plan.logit_count = plan.late_mask_rows = 0;
  plan.decode_width = with_drafts ? capacity_.decode_width() : 1;
  prefilling_.clear();
  for (Sequence* sequence : sequences_.admitted()) {
    if (decodes(*sequence)) {
      add_chunk(plan, *sequence, capacity_.step_tokens);
    } else if (sequence->backlog() > 0) {
      prefilling_.push_back(sequence);
    }
  }
  // A later chunk of one token does not count as decoding. It may share a page that this very step fills, and
  // decode attention reads earlier tokens without waiting for the step's writes.
  plan.decode_count = static_cast<int>(plan.chunks.size());
  add_prompts(plan, plan.token_count + std::min(prompt_budget, capacity_.step_tokens - plan.token_count));
  update_prefilling();

  if (plan.chunks.empty()) return nullptr;
  take_copies(cache_.row_stores(), plan);
  if (!cache_.have_ended(plan.awaited_copies)) cache_.hurry(plan.awaited_copies);
  ++launched_;
  cache_.advance_step();
  return &plan;
}

/// Gives every running sequence room for its next token. Returns false if that must wait for a step to end.
bool Scheduler::grow_running() {
  const auto all_have_room = [&] {
    const std::span<Sequence* const> admitted = sequences_.admitted();
    for (size_t index = 0; index < admitted.size(); ++index) {
      if (index + kPrefetchRows < admitted.size()) admitted[index + kPrefetchRows]->prefetch_for_planning();
      Sequence& sequence = *admitted[index];
      if (sequence.backlog() > 0 && !cache_.grow(sequence.kv, sequence.cache_length())) return false;
    }
    return true;
  };
  while (!all_have_room()) {
    if (preempt_paused(/*respects_grace=*/false)) continue;
    if (steps_in_flight() > 0) return false;
    // There is always a victim, because the sequence that needs room is running.
    Sequence* last = nullptr;
    for (Sequence* sequence : sequences_.admitted()) {
      if (sequence->state() == SequenceState::kRunning && (last == nullptr || ComesFirst()(last, sequence)))
        last = sequence;
    }
    require(last != nullptr, "no running request can be preempted");
    preempt(*last);
  }
  return true;
}

/// Returns false if no paused sequence can give up its cache yet.
bool Scheduler::preempt_paused(bool respects_grace) {
  const auto& paused = sequences_.paused();
  const auto victim = std::find_if(paused.rbegin(), paused.rend(), [&](const Sequence* sequence) {
    return sequence->steps_in_flight == 0 && (!respects_grace || sequence->pause_grace.passed());
  });
  if (victim == paused.rend()) return false;
  preempt(**victim);
  return true;
}

void Scheduler::preempt(Sequence& sequence) {
  if (sequence.on_device) sequence.saved_tail = cache_.save_tail(sequence.kv, sequence.scheduled);
  free_cache(sequence);
  sequences_.set_state(sequence, SequenceState::kWaiting);
  ++totals_.preemptions;
}

void Scheduler::fail_overdue_transfers() {
  if (sequences_.count(SequenceState::kWaitingForRemoteKv) == 0) return;
  std::vector<Sequence*> overdue;
  for (Sequence* sequence : sequences_.admitted()) {
    if (sequence->state() == SequenceState::kWaitingForRemoteKv && sequence->remote_kv_due.passed())
      overdue.push_back(sequence);
  }
  for (Sequence* sequence : overdue) {
    connector_.abort(*sequence, text("no prefiller sent the prompt's KV cache within ",
                                     sequence->remote_kv_due.budget().count(), " s"));
    end(*sequence);
    release_if_unused(*sequence);
  }
}

/// Fills the step up to `step_tokens` with prompts, admitted or queued, in the order of service.
void Scheduler::add_prompts(StepPlan& plan, int step_tokens) {
  std::vector<Sequence*> others = prefilling_;  // The next to be served is last.
  std::ranges::sort(others.rbegin(), others.rend(), ComesFirst());
  while (plan.token_count < step_tokens &&
         (plan.logit_count == 0 || plan.logit_count < capacity_.prompt_logits)) {
    Sequence* first =
        policy_->admits_before_step() ? nullptr : admit_next(others.empty() ? nullptr : others.back());
    if (first == nullptr) {
      if (others.empty()) return;
      first = others.back();
      others.pop_back();
    }
    // The first prompt keeps half of the room, so it never starves. Rows of prompt logits are not shared out.
    const int room = step_tokens - plan.token_count;
    if (first->backlog() > room && capacity_.prompt_logits == 0)
      add_shorter_prompts(plan, *first, others, plan.token_count + room / 2);
    if (first->backlog() > 0) add_chunk(plan, *first, step_tokens);
  }
}

/// Fills the step up to `step_tokens` with the prompts that may pass `first`, from the shortest.
void Scheduler::add_shorter_prompts(StepPlan& plan, const Sequence& first, std::vector<Sequence*>& others,
                                    int step_tokens) {
  const int most_tokens = first.backlog() / kPassingRatio;
  while (plan.token_count < step_tokens) {
    const auto shortest = std::ranges::min_element(others, {}, [](const Sequence* other) {
      return std::tuple(other->priority, other->backlog(), other->arrival);
    });
    const bool passes = shortest != others.end() && (*shortest)->priority == first.priority &&
                        (*shortest)->backlog() <= most_tokens;
    Sequence* next = policy_->admits_before_step()
                         ? nullptr
                         : admit_shorter(first.priority, passes ? (*shortest)->backlog() - 1 : most_tokens);
    if (next == nullptr) {
      if (!passes) return;
      next = *shortest;
      others.erase(shortest);
    }
    if (next->backlog() > 0) add_chunk(plan, *next, step_tokens);
  }
}

/// Admits the first queued sequence, unless `rival` comes before it. Without a rival, a shorter one may pass
/// a first that has no room.
Sequence* Scheduler::admit_next(const Sequence* rival) {
  if (!cache_.has_free_slot() && sequences_.paused().empty()) return nullptr;
  for (Sequence* first : sequences_.queued()) {
    if (rival != nullptr && ComesFirst()(rival, first)) break;
    if (!policy_->may_admit(*first, totals_.steps)) continue;
    if (admit(*first)) return first;
    if (rival != nullptr || first->shortfall.pages == 0 || !waits_for_older(*first)) break;
    return admit_shorter(first->priority, first->uncached_length() / kPassingRatio);
  }
  return nullptr;
}

/// Admits the shortest queued sequence, if it has this priority and at most `most_tokens` to prefill.
Sequence* Scheduler::admit_shorter(int priority, int most_tokens) {
  for (Sequence* shortest : sequences_.queued_by_length()) {
    if (shortest->priority != priority || shortest->uncached_length() > most_tokens) break;
    const Sequence* first = *sequences_.queued().begin();
    if (first != shortest && first->shortfall.pages > 0 && !waits_for_older(*first)) break;
    if (policy_->may_admit(*shortest, totals_.steps)) return admit(*shortest) ? shortest : nullptr;
  }
  return nullptr;
}

/// Whether a sequence would lack pages even if none had passed it. Once it would not, no more may pass, so it
/// waits only for the sequences that came before it and for those that have passed it by then.
bool Scheduler::waits_for_older(const Sequence& sequence) {
  if (waits_for_older_ && waits_for_older_->first == &sequence) return waits_for_older_->second;
  int64_t missing = sequence.shortfall.pages + cache_.pages_in_use() - sequence.shortfall.pages_in_use;
  bool has_older = false;
  for (const Sequence* other : sequences_.admitted()) {
    has_older = has_older || other->arrival <= sequence.arrival;
    if (other->arrival > sequence.arrival) missing -= std::ssize(other->kv.pages) - other->kv.reused_pages;
  }
  return waits_for_older_.emplace(&sequence, has_older && missing > 0).second;
}

/// Admits a sequence if its whole prompt has room, so that no prefill stalls halfway.
bool Scheduler::admit(Sequence& sequence) {
  const TokenView tokens = sequence.text.view().first(sequence.cache_length());
  std::optional<KvAllocation> allocation;
  while (!(allocation = cache_.allocate(tokens, limits_for(sequence), &sequence.shortfall))) {
    if (sequence.shortfall.awaits_store || !preempt_paused(/*respects_grace=*/true)) return false;
  }

  sequence.kv = std::move(*allocation);
  const int cached = sequence.kv.reused_tokens;
  sequence.scheduled = cached;
  sequence.sent_pages = 0;
  sequence.has_sampled = sequence.on_device = false;
  sequence.drafts.clear();
  if (!sequence.cached_prompt_tokens) {
    sequence.cached_prompt_tokens = std::min(cached, sequence.sampling.prompt_length);
    const Seconds queued = std::chrono::steady_clock::now() - sequence.submitted;
    sequence.queued_seconds = static_cast<float>(queued.count());
    sequence.waiting_tokens.reset();
    totals_.prompt_tokens += sequence.known_length();
    totals_.cached_prompt_tokens += cached;
  } else if (sequence.state() == SequenceState::kWaitingToRetry) {
    sequence.cached_prompt_tokens = std::min(*sequence.cached_prompt_tokens, cached);
  }
  sequences_.set_state(sequence, policy_->on_admitted(sequence));
  wait_for_copies(sequence);
  prefilling_.push_back(&sequence);
  return true;
}

/// A step waits for its sequences' copies layer by layer, and every DP rank waits with it. So a sequence
/// stays out of the steps until its copies have ended, unless it is alone or its own chunk would hide them.
void Scheduler::wait_for_copies(Sequence& sequence) {
  const KvAllocation& kv = sequence.kv;
  if (sequence.state() == SequenceState::kWaitingForRemoteKv) {
    before_transfers_.insert(before_transfers_.end(), kv.earlier_copies.begin(), kv.earlier_copies.end());
    before_transfers_.insert(before_transfers_.end(), cache_.row_stores().begin(), cache_.row_stores().end());
  }
  const int chunk = std::min(sequence.cache_length() - sequence.scheduled, capacity_.step_tokens);
  if (sequences_.live_requests() == 1 || kv.awaited_blocks * kPageTokens <= kRestoreSpeedup * chunk) return;
  sequence.restoring = true;
  restoring_.push_back(&sequence);
}

AllocationLimits Scheduler::limits_for(const Sequence& sequence) const {
  AllocationLimits limits{.tail = sequence.saved_tail.get()};
  if (sequence.wants_logits()) limits.max_cached_tokens = sequence.logits_begin;
  AdmittedLoad admitted{.sequences = sequences_.admitted_count()};
  const auto add_prompt = [&](int tokens) {
    if (tokens <= 1) return;
    ++admitted.prompts;
    admitted.prompt_tokens += tokens;
  };
  if (sequence.max_local_prefill_tokens > 0) {
    for (const Sequence* other : prefilling_) add_prompt(other->backlog());
    // These have no backlog until their copies have ended.
    for (const Sequence* other : restoring_) {
      if (other->state() == SequenceState::kRunning) add_prompt(other->known_length() - other->scheduled);
    }
  }
  policy_->tighten_limits(limits, sequence, admitted);
  return limits;
}

bool Scheduler::decodes(const Sequence& sequence) const {
  return sequence.backlog() == 1 && (sequence.has_sampled || (capacity_.drafts == 0 && sequence.on_device));
}

void Scheduler::add_chunk(StepPlan& plan, Sequence& sequence, int step_tokens) {
  const int backlog = sequence.backlog();
  const bool decoding = decodes(sequence);
  const int drafts = decoding ? plan.decode_width - 1 : 0;
  int count = std::min(backlog, step_tokens - plan.token_count);
  const int logits_limit = sequence.logits_begin + capacity_.prompt_logits - plan.logit_count;
  if (sequence.wants_logits() && !sequence.scores_prompt && logits_limit < sequence.logits_end)
    count = std::min(count, logits_limit - sequence.scheduled);
  const bool samples = count == backlog && sequence.may_sample();
  const bool masked = samples && sequence.guided;
  if (masked) {
    sequence.sampling_step = launched_;
    if (sequence.has_masks()) {
      plan.masks.push_back(masks_of(sequence, launched_));
    } else {
      ++plan.late_mask_rows;
    }
  }
  sequence.scheduled += count;
  ++sequence.steps_in_flight;
  if (samples) ++sequence.tokens_in_flight;
  commit_pages(sequence);
  sequence.has_sampled = samples;
  const int first_logit = sequence.logits_begin;
  sequence.logits_begin = std::clamp(sequence.scheduled, first_logit, sequence.logits_end);

  Snapshots snapshots{};  // Only a first chunk reads one.
  if (count > 1 || !sequence.on_device)
    snapshots = cache_.plan_snapshots(sequence.kv, sequence.text.view(), sequence.scheduled - count,
                                      sequence.scheduled);
  if (sequence.sends_kv && count == backlog && sequence.reservation &&
      sequence.reservation->snapshot.row != 0)
    cache_.hold_snapshot(sequence.kv, sequence.text.view(), sequence.reservation->snapshot.length,
                         totals_.steps);
  if (decoding && samples && cache_.needs_snapshots()) {
    const int most = sequence.scheduled + sequence.tokens_in_flight * capacity_.drafts;
    snapshots.to[0] =
        cache_.plan_decode_snapshot(sequence.kv, sequence.scheduled, most, sequences_.admitted_count());
  }
  if (!sequence.on_device) sequence.saved_tail.reset();
  take_copies(sequence.kv.awaited_loads, plan);
  take_copies(sequence.kv.earlier_copies, plan);
  const int pages = ceil_div(sequence.scheduled + capacity_.slack(), kPageTokens);
  plan.chunks.push_back({.sequence = &sequence,
                         .slot = sequence.kv.slot,
                         .token_count = count + drafts,
                         .length = sequence.scheduled + drafts,
                         .samples = samples,
                         .new_slot = !std::exchange(sequence.on_device, true),
                         .known_pages = std::exchange(sequence.sent_pages, pages),
                         .page_count = pages,
                         .snapshots = snapshots,
                         .first_logit = first_logit,
                         .logit_count = sequence.logits_begin - first_logit,
                         .mask_ticket = masked ? mask_ticket(launched_) : 0,
                         .sends_kv = sequence.sends_kv});
  if (!sequence.scores_prompt) plan.logit_count += plan.chunks.back().logit_count;
  plan.token_count += count + drafts;
}

void Scheduler::update_prefilling() {
  std::erase_if(prefilling_,
                [&](const Sequence* sequence) { return sequence->backlog() == 0 || decodes(*sequence); });
  prefilling_tokens_ = 0;
  for (const Sequence* sequence : prefilling_) prefilling_tokens_ += sequence->backlog() - 1;
}

}  // namespace shunter
