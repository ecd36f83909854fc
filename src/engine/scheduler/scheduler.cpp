#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.h"
#include "engine/scheduler/request_bans.h"

namespace shunter {
namespace {

constexpr const char* kNotFinite =
    "the model's logits are not finite for this request: a weight that it uses is NaN or infinite, or its "
    "activations overflowed";

/// The limit of `Scheduler::wait_for_masks`.
constexpr Seconds kMaskTimeout{0.002};
/// Late masks waste up to two rows. A sequence whose masks are always late tries again after this many
/// tokens.
constexpr int kMostMissPenalty = 64;

uint64_t stop_bit(int32_t token) { return uint64_t{1} << (static_cast<unsigned>(token) % 64); }

Output output_of(const Sequence& sequence, const Sampled& sampled) {
  Output output{.request = sequence.id,
                .token = sampled.token,
                .logprob = sampled.logprob,
                .cached_tokens = sequence.cached_prompt_tokens.value_or(0),
                .queued_seconds = sequence.queued_seconds};
  if (!sequence.wants_top_logprobs) return output;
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
                     const KvTransferSettings& kv_transfer, std::shared_ptr<SequenceDirectory> directory,
                     HostTierSeat host)
    : capacity_(capacity),
      cache_(capacity, cache, std::move(host)),
      sequences_(std::move(directory)),
      policy_(make_role_policy(kv_transfer, capacity, cache_, connector_)) {
  totals_.accepted_by_position.resize(capacity.drafts);
  for (StepPlan& plan : plans_) plan.chunks.reserve(capacity.sequences);
}

void Scheduler::add(Sequence sequence) {
  if (!capacity_.runs_ahead_of_masks()) sequence.tokens_behind_masks = INT_MAX;
  for (const int32_t token : sequence.stop_tokens) sequence.stop_filter |= stop_bit(token);
  sequence.wants_top_logprobs = sequence.sampling.top_logprobs > 0;
  policy_->on_arrival(sequences_.add(std::move(sequence)));
}

void Scheduler::cancel(RequestId id) {
  Sequence* sequence = sequences_.find(id);
  if (sequence == nullptr) return;
  connector_.abort(*sequence);
  const bool holds_cache = !is_queued(sequence->state());
  end(*sequence);
  if (holds_cache) release_if_unused(*sequence);
}

void Scheduler::set_paused(RequestId id, bool paused, Seconds grace) {
  // A prefiller's pages are on their way to a decoder, so it must never give them up to another request.
  Sequence* sequence = sequences_.find(id);
  if (sequence == nullptr || sequence->sends_kv || sequence->paused == paused) return;
  sequence->pause_grace = Deadline(grace);
  sequences_.set_paused(*sequence, paused);
}

void Scheduler::reorder(RequestId id) {
  Sequence* sequence = sequences_.find(id);
  if (sequence == nullptr || sequence->state() != SequenceState::kWaitingForRemoteKv) return;
  // The old transfer may still write, so the request starts again in other memory.
  connector_.abort(*sequence);
  sequences_.restart(*sequence);
  release_if_unused(*sequence);
}

std::optional<LateMasks> Scheduler::guide(Guidance guidance) {
  Sequence* sequence = sequences_.find(guidance.request);
  if (sequence == nullptr || !sequence->guided || sequence->masks) return std::nullopt;
  sequence->masks = std::move(guidance.masks);
  if (sequence->masks_asked_step == totals_.steps) --masks_awaited_;
  if (sequence->tokens_in_flight == 0) return std::nullopt;
  return LateMasks{sequence->dp_rank,
                   masks_of(*sequence, sequence->sampling_step - sequence->tokens_in_flight + 1),
                   std::move(sequence->spent_masks)};
}

void Scheduler::finish_transfer(TransferId transfer_id, bool complete, int cached_tokens, bool has_snapshot) {
  Sequence* sequence = connector_.close(transfer_id);
  if (sequence == nullptr) return;
  const bool holds_cache = !is_queued(sequence->state());
  if (!has_ended(sequence->state())) {
    // The prefiller has computed whatever it lacked, even if the decoder had it.
    if (complete && sequence->known_length() == sequence->sampling.prompt_length)
      sequence->cached_prompt_tokens = cached_tokens;
    const SequenceState next = policy_->after_transfer(*sequence, complete);
    if (next == SequenceState::kRunning) {
      commit_pages(*sequence);
      cache_.finish_transferred_snapshot(sequence->kv, sequence->text.view(), has_snapshot);
    }
    if (has_ended(next)) {
      end(*sequence);
    } else if (next != sequence->state()) {
      sequences_.set_state(*sequence, next);
    }
  }
  if (holds_cache) release_if_unused(*sequence);
}

std::vector<TransferCommand> Scheduler::take_transfer_commands() {
  return cache_.have_ended(before_transfers_) ? connector_.take_commands() : std::vector<TransferCommand>();
}

void Scheduler::on_copies_ended() {
  std::erase_if(restoring_, [&](Sequence* sequence) {
    KvAllocation& kv = sequence->kv;
    sequence->restoring = !cache_.have_ended(kv.awaited_loads) || !cache_.have_ended(kv.earlier_copies);
    if (!sequence->restoring && sequence->backlog() > 0) prefilling_.push_back(sequence);
    return !sequence->restoring;
  });
}

int Scheduler::cached_tokens(TokenView prompt, int64_t least) const {
  const int cached = cache_.estimate_cached_tokens(prompt, least);
  if (cached == 0 || !cache_.has_host_tier()) return cached;
  return cached -
         (cached - cache_.estimate_cached_tokens(prompt, 0, /*counts_host=*/false)) / kRestoreSpeedup;
}

Seconds Scheduler::wait_for_masks() const {
  return masks_awaited_ > 0 ? std::max(masks_due_.left(), Seconds(0)) : Seconds(0);
}

void Scheduler::update_from_output(std::span<const Sampled> sampled, std::vector<Output>& outputs,
                                   PromptPredictions prompts) {
  const StepPlan& plan = plans_[totals_.steps++ % kStepsInFlight];
  masks_awaited_ = 0;
  draft_outlook_ = {};
  auto next_logits = prompts.logits.begin();
  auto next_score = prompts.scores.begin();
  for (size_t row = 0; row < plan.chunks.size(); ++row) {
    if (const size_t ahead = row + kPrefetchRows; ahead < plan.chunks.size()) {
      plan.chunks[ahead].sequence->prefetch_for_output();
      __builtin_prefetch(&sampled[ahead * capacity_.samples_each()]);
    }
    const Chunk& chunk = plan.chunks[row];
    Sequence& sequence = *chunk.sequence;
    --sequence.steps_in_flight;
    if (sequence.void_steps > 0) {
      --sequence.void_steps;
      if (sequence.state() != SequenceState::kRunning) leaving_.push_back(&sequence);
      continue;
    }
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
    if (chunk.samples) --sequence.tokens_in_flight;
    // Other DP ranks need not wait for the end of a long answer to reuse its prompt.
    if (chunk.samples && std::cmp_greater_equal(row, plan.decode_count) && cache_.shares_host_tier())
      prefilled_.push_back(&sequence);
    if (chunk.samples && counts) {
      const bool is_wide = std::cmp_less(row, plan.decode_count) && plan.decode_width > 1;
      own.front().token == kMissedMasks
          ? drop_unmasked_token(sequence)
          : keep_tokens(chunk, is_wide && !sequence.drafts.empty(), own, outputs);
    }
    if (sequence.state() != SequenceState::kRunning) leaving_.push_back(&sequence);
  }
  cache_.finish_step();
  for (const Sequence* sequence : prefilled_) cache_.offer_to_host(sequence->kv, sequence->text.view());
  prefilled_.clear();
  for (Sequence* sequence : leaving_) release_if_unused(*sequence);
  leaving_.clear();
  if (masks_awaited_ > 0) masks_due_ = Deadline(kMaskTimeout);
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  // An aborted transfer counts as waiting too, because it still holds a slot.
  stats.waiting = sequences_.size() - sequences_.admitted_count() +
                  sequences_.count(SequenceState::kWaitingForRemoteKv) +
                  sequences_.count(SequenceState::kAbortingRemoteKv);
  stats.running = sequences_.size() - stats.waiting;
  stats.pages_in_use = cache_.pages_in_use();
  stats.pages_total = capacity_.pages;
  return stats;
}

void Scheduler::keep_tokens(const Chunk& chunk, bool checks_drafts, std::span<const Sampled> sampled,
                            std::vector<Output>& outputs) {
  Sequence& sequence = *chunk.sequence;
  if (checks_drafts) {
    ++totals_.drafts;
    ++draft_outlook_.checked;
  }
  for (int place = 0; place <= capacity_.drafts && sampled[place].token >= 0 && !has_ended(sequence.state());
       ++place) {
    if (std::isinf(sampled[place].logprob)) {
      policy_->report_failure(sequence, kNoTokenLeft, outputs);
      return end(sequence);
    }
    if (place > 0) ++sequence.scheduled;  // The token before was a draft, and is in the cache.
    append_token(sequence, sampled[place], outputs);
    if (place >= std::ssize(sequence.drafts)) continue;
    sequence.draft_record.note(sequence.drafts[place].first == sampled[place].token);
    if (checks_drafts) outputs.back().draft = sequence.drafts[place];
    if (sampled[place + 1].token < 0) continue;
    ++totals_.accepted_by_position[place];
    ++draft_outlook_.accepted;
  }
  if (const SnapshotTarget due = sequence.kv.due_snapshot;
      due.row != 0 && sequence.known_length() > due.length)
    cache_.finish_decode_snapshot(sequence.kv, sequence.text.view(), chunk.snapshots.to[0].row == due.row,
                                  totals_.steps);
  if (has_ended(sequence.state())) return;
  if (capacity_.drafts > 0) take_drafts(sequence, sampled.last(capacity_.drafts));
  if (sequence.guided) ask_for_masks(sequence, outputs.back());
}

/// A step makes all of a sequence's drafts, or none.
void Scheduler::take_drafts(Sequence& sequence, std::span<const Sampled> drafts) {
  sequence.drafts.clear();
  ++draft_outlook_.sequences;
  draft_outlook_.pages += sequence.sent_pages;
  if (drafts.front().token < 0) return;
  for (const Sampled& draft : drafts) sequence.drafts.emplace_back(draft.token, draft.logprob);
  ++draft_outlook_.drafting;
  draft_outlook_.expected += sequence.draft_record.expected_of(capacity_.drafts);
}

void Scheduler::append_token(Sequence& sequence, const Sampled& sampled, std::vector<Output>& outputs) {
  sequence.text.append(sampled.token);
  commit_pages(sequence);
  ++totals_.generation_tokens;

  Output& output = outputs.emplace_back(output_of(sequence, sampled));
  if ((sequence.stop_filter & stop_bit(sampled.token)) != 0 &&
      std::ranges::count(sequence.stop_tokens, sampled.token) > 0) {
    output.finish = FinishReason::kStop;
  } else if (sequence.known_length() == sequence.max_length) {
    output.finish = FinishReason::kLength;
  }
  if (output.finish != FinishReason::kNone) end(sequence);
}

/// Masks past the first are for drafts that the host has seen, and a sequence that starts again has lost
/// those.
SlotMasks Scheduler::masks_of(const Sequence& sequence, int64_t step) const {
  SlotMasks row{sequence.kv.slot, mask_ticket(step), sequence.masks};
  const int64_t words = (std::ssize(sequence.drafts) + 1) * capacity_.mask_words;
  if (words < std::ssize(*row.masks))
    row.masks = std::make_shared<const TokenMasks>(row.masks->begin(), row.masks->begin() + words);
  return row;
}

void Scheduler::ask_for_masks(Sequence& sequence, Output& output) {
  sequence.spent_masks = std::exchange(sequence.masks, nullptr);
  sequence.masks_asked_step = totals_.steps;
  ++masks_awaited_;
  sequence.tokens_behind_masks > 0 ? --sequence.tokens_behind_masks : sequence.miss_penalty /= 2;
  std::vector<int32_t>& next_drafts = output.next_drafts.emplace();
  for (const auto& [token, logprob] : sequence.drafts) next_drafts.push_back(token);
}

/// The last known token will run again. Its next step uploads the tokens anew, over the one that was drawn.
void Scheduler::drop_unmasked_token(Sequence& sequence) {
  sequence.void_steps = std::exchange(sequence.tokens_in_flight, 0);
  sequence.scheduled = sequence.known_length() - 1;
  sequence.sent_pages = 0;
  sequence.on_device = false;
  sequence.drafts.clear();
  sequence.miss_penalty = std::clamp(2 * sequence.miss_penalty, 1, kMostMissPenalty);
  sequence.tokens_behind_masks = sequence.miss_penalty;
}

void Scheduler::commit_pages(Sequence& sequence) {
  if (cache_.has_pages_to_commit(sequence.kv, sequence.scheduled))
    cache_.commit(sequence.kv, sequence.text.view(), sequence.scheduled);
}

/// Handles NaNs in the step that has just ended. Even a cancelled sequence has offered its pages to others.
void Scheduler::fail(Sequence& sequence, std::vector<Output>& outputs) {
  cache_.withdraw(sequence.kv);
  if (!has_ended(sequence.state())) {
    policy_->report_failure(sequence, kNotFinite, outputs);
    end(sequence);
  }
  for (Sequence* other : sequences_.admitted()) {
    if (other->kv.ready_step < totals_.steps) continue;
    cache_.withdraw(other->kv);
    // One that waits for remote KV becomes suspect when that has arrived.
    if (other->state() != SequenceState::kRunning) continue;
    sequences_.set_state(*other, SequenceState::kSuspect);
    if (other->steps_in_flight == 0) leaving_.push_back(other);
  }
}

/// A queued sequence is destroyed at once. Any other is left to `release_if_unused`.
void Scheduler::end(Sequence& sequence) {
  if (is_queued(sequence.state())) {
    connector_.close(sequence.transfer_id);
    return sequences_.erase(sequence);
  }
  const bool loading = sequence.state() == SequenceState::kWaitingForRemoteKv;
  sequences_.set_state(sequence, loading ? SequenceState::kAbortingRemoteKv : SequenceState::kEnded);
}

/// Frees the cache of an ended or suspect sequence that no step or transfer uses, and queues the latter
/// again.
void Scheduler::release_if_unused(Sequence& sequence) {
  const bool leaves = has_ended(sequence.state()) || sequence.state() == SequenceState::kSuspect;
  if (!leaves || sequence.steps_in_flight > 0 || sequence.transfer_id != 0) return;
  free_cache(sequence);
  has_ended(sequence.state()) ? sequences_.erase(sequence)
                              : sequences_.set_state(sequence, SequenceState::kWaitingToRetry);
}

void Scheduler::free_cache(Sequence& sequence) {
  if (std::erase(prefilling_, &sequence) > 0) update_prefilling();
  if (std::exchange(sequence.restoring, false)) std::erase(restoring_, &sequence);
  if (sequence.on_device) cache_.offer_to_host(sequence.kv, sequence.text.view());
  cache_.free(sequence.kv);
}

}  // namespace shunter
