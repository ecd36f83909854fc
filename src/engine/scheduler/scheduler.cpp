#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shunter {
namespace {

constexpr const char* kNotFinite =
    "the model's logits are not finite for this request: a weight that it uses is NaN or infinite, or its "
    "activations overflowed";

Output output_of(const Sequence& sequence, const Sampled& sampled) {
  Output output{.request = sequence.id,
                .token = sampled.token,
                .logprob = sampled.logprob,
                .cached_tokens = sequence.cached_prompt_tokens.value_or(0)};
  for (int rank = 0; rank < sequence.sampling.top_logprobs && sampled.top_tokens[rank] >= 0; ++rank) {
    output.top_logprobs.emplace_back(sampled.top_tokens[rank], sampled.top_logprobs[rank]);
  }
  return output;
}

/// The first row always counts. A later one with a token of -1 followed a rejected draft.
bool all_finite(std::span<const Sampled> rows) {
  return std::ranges::all_of(rows, [&](const Sampled& row) {
    return std::isfinite(row.logprob) || (row.token < 0 && &row != rows.data());
  });
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity, bool reuse_prefixes)
    : capacity_(capacity), pool_(capacity, reuse_prefixes) {
  totals_.accepted_by_position.resize(capacity.drafts);
  for (int slot = capacity.sequences - 1; slot >= 0; --slot) free_slots_.push_back(slot);
  for (StepPlan& plan : plans_) plan.chunks.reserve(capacity.sequences);
}

void Scheduler::add(std::unique_ptr<Sequence> sequence) {
  if (sequence->reservation) open_handoff(*sequence, *sequence->reservation);
  waiting_.push_back(std::move(sequence));
}

void Scheduler::cancel(RequestId id) {
  const auto end_if_named = [&](const auto& sequence) {
    if (sequence->id == id) end(*sequence);
    return sequence->id == id;
  };
  std::erase_if(waiting_, end_if_named);
  std::ranges::for_each(running_, end_if_named);
  retire_ended();
}

void Scheduler::guide(Guidance& guidance) {
  const auto give_if_named = [&](const auto& sequence) {
    if (sequence->id != guidance.request || !sequence->masks_due) return;
    sequence->masks.swap(guidance.masks);
    sequence->masks_due.reset();
  };
  std::ranges::for_each(running_, give_if_named);
  // Only a sequence that has run can wait for masks, and preemption puts those at the front.
  for (auto next = waiting_.begin(); next != waiting_.end() && (*next)->cached_prompt_tokens; ++next)
    give_if_named(*next);
}

bool Scheduler::needs_output_first() const {
  return std::ranges::any_of(running_, [](const auto& sequence) {
    return sequence->guided && sequence->tokens_in_flight > 0 && !sequence->ended;
  });
}

Seconds Scheduler::wait_for_masks() const {
  Seconds longest{0};
  for (const auto& sequence : running_) {
    if (sequence->masks_due && !sequence->ended) longest = std::max(longest, sequence->masks_due->left());
  }
  return longest;
}

const StepPlan* Scheduler::schedule() {
  if (steps_in_flight() == kStepsInFlight || !grow_tables()) return nullptr;
  if (capacity_.role == EngineRole::kDecode) order_prefills();
  StepPlan& plan = plans_[launched_ % kStepsInFlight];
  plan.chunks.clear();
  plan.token_count = plan.logit_count = 0;
  const auto has_room = [&] {
    return plan.token_count < capacity_.step_tokens &&
           (plan.logit_count == 0 || plan.logit_count < capacity_.prompt_logits);
  };

  for (const auto& sequence : running_) {
    if (decodes(*sequence)) add_chunk(plan, *sequence);
  }
  // A later chunk of one token does not count. It may share a page that this very step fills, and decode
  // attention reads earlier tokens without waiting for the step's writes.
  plan.decode_count = static_cast<int>(plan.chunks.size());
  for (const auto& sequence : running_) {
    if (sequence->backlog() > 0 && !decodes(*sequence) && has_room()) add_chunk(plan, *sequence);
  }
  while (capacity_.role != EngineRole::kDecode && has_room() && admit_next()) {
    if (running_.back()->backlog() > 0) add_chunk(plan, *running_.back());
  }

  if (plan.chunks.empty()) return nullptr;
  ++launched_;
  pool_.start_step();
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
    if (!sequence.suspect &&
        !(all_finite(own.first(chunk.samples ? capacity_.decode_width() : 1)) && all_finite(scores)))
      fail(sequence, outputs);
    const bool counts = !sequence.ended && !sequence.suspect;
    if (sequence.suspect) sequence.logits_begin = std::min(sequence.logits_begin, chunk.first_logit);

    for (int index = 0; index < chunk.logit_count; ++index) {
      Output output = sequence.scores_prompt ? output_of(sequence, *next_score++)
                                             : Output{.request = sequence.id,
                                                      .token = sequence.tokens[chunk.first_logit + index + 1],
                                                      .logits = std::move(*next_logits++)};
      output.in_prompt = true;
      if (counts) outputs.push_back(std::move(output));
    }
    if (!chunk.samples) continue;
    --sequence.tokens_in_flight;
    if (counts) keep_tokens(sequence, own, outputs);
  }
  retire_ended();
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.waiting = static_cast<int>(waiting_.size());
  // An abandoned order counts too, because it still holds a slot.
  for (const auto& sequence : running_) ++(sequence->awaited ? stats.waiting : stats.running);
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
    const bool has_room = sequence.backlog() == 0 || sequence.reservation ||
                          sequence.length() + capacity_.slack() <= sequence.table.capacity();
    if (has_room) {
      ++index;
    } else if (!pool_.extend(sequence.table)) {
      if (steps_in_flight() > 0) return false;
      preempt_newest();
    }
  }
  return true;
}

void Scheduler::preempt_newest() {
  auto newest = running_.end() - 1;
  while ((*newest)->awaited) --newest;  // Their pages are being written. The one that needs room is not such.
  release(**newest);
  waiting_.push_front(std::move(*newest));
  running_.erase(newest);
  ++totals_.preemptions;
}

/// A prefiller's pages leave while they are computed, and it could not call back those of a suspect sequence.
/// So there a prompt that would share pages of a step in flight lets others pass until that step has landed.
std::deque<std::unique_ptr<Sequence>>::iterator Scheduler::next_to_admit() {
  if (capacity_.role != EngineRole::kPrefill) return waiting_.begin();
  return std::ranges::find_if(waiting_, [&](const auto& sequence) {
    if (sequence->awaited_step <= totals_.steps)
      sequence->awaited_step = pool_.found_step(sequence->salted().first(sequence->tokens.size() - 1));
    return sequence->awaited_step <= totals_.steps;
  });
}

/// Starts the next waiting sequence if there are pages for its whole prompt, so no prefill stalls halfway.
bool Scheduler::admit_next() {
  if (free_slots_.empty()) return false;
  const auto next = next_to_admit();
  if (next == waiting_.end()) return false;
  Sequence& sequence = **next;
  const SaltedTokens tokens =
      sequence.salted().first(sequence.tokens.size() - (sequence.reservation ? 1 : 0));
  // A decoder cannot take back pages that it has ordered, so it leaves each sequence one to grow into.
  const int spare = capacity_.role == EngineRole::kDecode ? static_cast<int>(running_.size()) : 0;
  const std::optional<int> cached = pool_.open(sequence.table, tokens, spare, most_cached(sequence));
  if (!cached) return false;

  sequence.scheduled = *cached;
  sequence.reached_pages = 0;
  sequence.has_sampled = sequence.on_device = false;
  sequence.drafts.clear();
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  if (!sequence.cached_prompt_tokens) {
    sequence.cached_prompt_tokens = cached;
    totals_.prompt_tokens += sequence.known_length();
    totals_.cached_prompt_tokens += *cached;
  }
  if (std::exchange(sequence.suspect, false))
    sequence.cached_prompt_tokens = std::min(sequence.cached_prompt_tokens, cached);
  running_.push_back(std::move(*next));
  waiting_.erase(next);
  return true;
}

std::optional<int> Scheduler::most_cached(const Sequence& sequence) const {
  if (!sequence.wants_logits()) return std::nullopt;
  // A decoder's pages have no snapshots of the state that follows them.
  return capacity_.role == EngineRole::kDecode && capacity_.recurrent ? 0 : sequence.logits_begin;
}

bool Scheduler::decodes(const Sequence& sequence) const {
  return sequence.backlog() == 1 && (capacity_.drafts == 0 || sequence.has_sampled);
}

void Scheduler::add_chunk(StepPlan& plan, Sequence& sequence) {
  const bool new_slot = !std::exchange(sequence.on_device, true);
  const int drafts = decodes(sequence) ? capacity_.drafts : 0;
  int count = std::min(sequence.backlog(), capacity_.step_tokens - plan.token_count);
  const int logits_limit = sequence.logits_begin + capacity_.prompt_logits - plan.logit_count;
  if (sequence.wants_logits() && !sequence.scores_prompt && logits_limit < sequence.logits_end)
    count = std::min(count, logits_limit - sequence.scheduled);
  const bool samples = count == sequence.backlog() && sequence.may_sample();
  // Masks past the first are for drafts that the host has seen, and a preemption loses those.
  const int64_t masks = samples && sequence.guided ? std::ssize(sequence.masks) / capacity_.mask_words : 0;
  sequence.scheduled += count;
  ++sequence.steps_in_flight;
  if (samples) ++sequence.tokens_in_flight;
  publish_pages(sequence);
  sequence.has_sampled = samples;
  const int first_logit = sequence.logits_begin;
  sequence.logits_begin = std::clamp(sequence.scheduled, first_logit, sequence.logits_end);

  const int pages = ceil_div(sequence.scheduled + capacity_.slack(), kPageTokens);
  plan.chunks.push_back({.sequence = &sequence,
                         .token_count = count + drafts,
                         .length = sequence.scheduled + drafts,
                         .samples = samples,
                         .new_slot = new_slot,
                         .known_pages = std::exchange(sequence.reached_pages, pages),
                         .page_count = pages,
                         .snapshots = plan_snapshots(sequence, count, new_slot),
                         .first_logit = first_logit,
                         .logit_count = sequence.logits_begin - first_logit,
                         .mask_count = static_cast<int>(std::min(masks, std::ssize(sequence.drafts) + 1))});
  if (!sequence.scores_prompt) plan.logit_count += plan.chunks.back().logit_count;
  plan.token_count += count + drafts;
}

/// For a chunk of `count` tokens that has just been scheduled. It can keep one state. The best is where its
/// prompt parts from an earlier one, as more are likely to. Otherwise a next turn will want the prompt's end.
Snapshots Scheduler::plan_snapshots(Sequence& sequence, int count, bool new_slot) {
  Snapshots snapshots{.from_row = new_slot ? sequence.table.snapshot : 0};
  if (!capacity_.needs_snapshots() || count == 1) return snapshots;
  for (const int length :
       {sequence.table.seen_before, (sequence.known_length() - 1) / kPageTokens * kPageTokens}) {
    if (snapshots.to_row != 0 || length <= sequence.scheduled - count || length > sequence.scheduled)
      continue;
    snapshots.to_row = pool_.take_snapshot(sequence.table, sequence.salted(), length);
    snapshots.to_length = length;
  }
  return snapshots;
}

void Scheduler::keep_tokens(Sequence& sequence, std::span<const Sampled> sampled,
                            std::vector<Output>& outputs) {
  if (!sequence.drafts.empty()) ++totals_.drafts;
  for (int place = 0; place <= capacity_.drafts && sampled[place].token >= 0 && !sequence.ended; ++place) {
    if (place > 0) ++sequence.scheduled;  // The token before was a draft, and is in the cache.
    Output& output = outputs.emplace_back(accept(sequence, sampled[place]));
    if (place >= std::ssize(sequence.drafts)) continue;
    output.draft = sequence.drafts[place];
    if (sampled[place + 1].token >= 0) ++totals_.accepted_by_position[place];
  }
  sequence.drafts.clear();
  for (const Sampled& draft : sampled.last(capacity_.drafts))
    sequence.drafts.emplace_back(draft.token, draft.logprob);
  if (!sequence.guided || sequence.ended) return;
  sequence.masks.clear();
  sequence.masks_due.emplace(kMaskTimeout);
  std::vector<int32_t>& next_drafts = outputs.back().next_drafts.emplace();
  for (const auto& [token, logprob] : sequence.drafts) next_drafts.push_back(token);
}

Output Scheduler::accept(Sequence& sequence, const Sampled& sampled) {
  sequence.tokens.push_back(sampled.token);
  publish_pages(sequence);
  ++totals_.generation_tokens;

  Output output = output_of(sequence, sampled);
  if (std::ranges::count(sequence.stop_tokens, sampled.token) > 0) {
    output.finish = FinishReason::kStop;
  } else if (sequence.known_length() == sequence.max_length) {
    output.finish = FinishReason::kLength;
  }
  sequence.ended = output.finish != FinishReason::kNone;
  return output;
}

/// For the step that is landing. Even a cancelled sequence has offered its pages to others.
void Scheduler::fail(Sequence& sequence, std::vector<Output>& outputs) {
  for (const auto& other : running_) {
    if (other.get() != &sequence && other->table.found_step < totals_.steps) continue;
    other->suspect = true;
    pool_.withdraw(other->table);
  }
  if (std::exchange(sequence.ended, true)) return;
  if (sequence.reservation) {
    transfer_commands_.push_back({.command = {.transfer_id = sequence.transfer_id, .abort = true},
                                  .request = sequence.id,
                                  .failure = kNotFinite});
  } else {
    outputs.push_back(
        {.request = sequence.id, .token = -1, .finish = FinishReason::kError, .error = kNotFinite});
  }
}

void Scheduler::publish_pages(Sequence& sequence) {
  // Decoding takes no snapshots, and without one its pages are of no use to others.
  if (capacity_.needs_snapshots() && sequence.has_sampled) return;
  pool_.publish(sequence.table, sequence.salted(), sequence.scheduled);
}

void Scheduler::release(Sequence& sequence) {
  pool_.close(sequence.table);
  free_slots_.push_back(sequence.slot);
}

void Scheduler::retire_ended() {
  std::ptrdiff_t requeued = 0;
  for (auto& sequence : running_) {
    const bool leaves = sequence->ended || (sequence->suspect && !sequence->awaited);
    if (!leaves || sequence->steps_in_flight > 0 || sequence->transfer_id != 0) continue;
    release(*sequence);
    if (!sequence->ended) waiting_.insert(waiting_.begin() + requeued++, std::move(sequence));
    sequence.reset();
  }
  std::erase(running_, nullptr);
}

}  // namespace shunter
