#include "engine/scheduler/role_policy.h"

#include <algorithm>
#include <utility>

#include "base/integers.h"

namespace shunter {
namespace {

/// A decoder leaves a continuation to a prefiller if its own steps have so little room that it would need
/// more than this many, for that prompt and those that it has already taken on.
constexpr int kMostLocalPrefillSteps = 32;

/// A prefiller computes all but the last token of a prompt, sends the cache to a decoder, and never
/// samples.
class PrefillerPolicy final : public RolePolicy {
 public:
  PrefillerPolicy(const KvCacheManager& cache, SchedulerConnector& connector)
      : cache_(cache), connector_(connector) {}

  void on_arrival(Sequence& sequence) override {
    sequence.sends_kv = true;
    connector_.start_save(sequence, sequence.reservation.value());
  }

  /// Pages leave while they are computed, and those of a suspect sequence could not be called back. So a
  /// prompt that would share pages of a step in flight waits until that step has ended.
  bool may_admit(Sequence& sequence, int64_t finished_steps) override {
    if (sequence.admit_after_step > finished_steps) return false;
    sequence.admit_after_step =
        cache_.find_cached_prefix(sequence.text.view().first(sequence.cache_length())).ready_step;
    return sequence.admit_after_step <= finished_steps;
  }

  [[nodiscard]] SequenceState after_transfer(const Sequence& /*sequence*/, bool /*complete*/) const override {
    return SequenceState::kEnded;
  }

  void report_failure(const Sequence& sequence, const char* cause,
                      std::vector<Output>& /*outputs*/) override {
    connector_.abort(sequence, cause);
  }

 private:
  const KvCacheManager& cache_;
  SchedulerConnector& connector_;
};

/// A decoder reserves pages for a prompt and has a prefiller fill them, and does so again after a preemption.
/// It computes only the last token, unless the request is a short continuation of a cached prefix, or wants
/// the prompt's log-probabilities.
class DecoderPolicy final : public RolePolicy {
 public:
  DecoderPolicy(Seconds prefill_timeout, const Capacity& capacity, const KvCacheManager& cache,
                SchedulerConnector& connector)
      : prefill_timeout_(prefill_timeout), capacity_(capacity), cache_(cache), connector_(connector) {}

  [[nodiscard]] bool admits_before_step() const override { return true; }

  void tighten_limits(AllocationLimits& limits, const Sequence& sequence,
                      const AdmittedLoad& admitted) const override {
    // Pages that a prefiller is filling cannot be preempted, so each other sequence is left one to grow into.
    limits.spare_pages = admitted.sequences;
    limits.receives_state = !sequence.wants_logits() && !is_short_continuation(sequence, admitted);
  }

  SequenceState on_admitted(Sequence& sequence) override {
    if (!sequence.kv.receives_state) return SequenceState::kRunning;
    // The last token runs here as a step of decoding, with made-up drafts. So sampling never leaves the
    // decoder, and every step can replay a graph.
    const int length = sequence.known_length() - 1;
    const int cached = std::exchange(sequence.scheduled, length);
    sequence.has_sampled = true;
    if (length == 0 || (cached == length && !capacity_.recurrent)) return SequenceState::kRunning;
    const auto pages = sequence.kv.pages.begin();
    sequence.remote_kv_due = Deadline(prefill_timeout_);
    connector_.start_load(sequence,
                          {.slot = sequence.kv.slot,
                           .first_page = cached / kPageTokens,
                           .pages = {pages + cached / kPageTokens, pages + ceil_div(length, kPageTokens)},
                           .snapshot = sequence.kv.transferred_snapshot});
    return SequenceState::kWaitingForRemoteKv;
  }

  /// After an incomplete transfer the sequence goes on waiting, for `Engine::reorder` or its deadline.
  [[nodiscard]] SequenceState after_transfer(const Sequence& sequence, bool complete) const override {
    if (!complete) return SequenceState::kWaitingForRemoteKv;
    return sequence.kv.withdrawn ? SequenceState::kSuspect : SequenceState::kRunning;
  }

 private:
  [[nodiscard]] bool is_short_continuation(const Sequence& sequence, const AdmittedLoad& admitted) const {
    const int decoding = admitted.sequences - admitted.prompts;
    const int64_t room = capacity_.step_tokens - decoding * capacity_.decode_width();
    const int64_t most = std::min<int64_t>(sequence.max_local_prefill_tokens,
                                           room * kMostLocalPrefillSteps - admitted.prompt_tokens);
    if (most <= 0) return false;
    const int cached = cache_.estimate_cached_tokens(sequence.text.view(), sequence.known_length() - most);
    // Without recurrent state, a last token alone needs no hand-off either, and runs as a step of decoding.
    return cached > 0 && (capacity_.recurrent || cached < sequence.known_length() - 1);
  }

  Seconds prefill_timeout_;
  Capacity capacity_;
  const KvCacheManager& cache_;
  SchedulerConnector& connector_;
};

}  // namespace

std::unique_ptr<RolePolicy> make_role_policy(const KvTransferSettings& settings, const Capacity& capacity,
                                             const KvCacheManager& cache, SchedulerConnector& connector) {
  if (settings.role == EngineRole::kPrefill) return std::make_unique<PrefillerPolicy>(cache, connector);
  if (settings.role == EngineRole::kDecode)
    return std::make_unique<DecoderPolicy>(settings.prefill_timeout, capacity, cache, connector);
  return std::make_unique<RolePolicy>();
}

}  // namespace shunter
