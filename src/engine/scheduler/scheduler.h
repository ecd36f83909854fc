#pragma once

#include <array>
#include <climits>
#include <memory>
#include <vector>

#include "engine/common/capacity.h"
#include "engine/kv_cache/kv_cache_manager.h"
#include "engine/scheduler/prompt_budget.h"
#include "engine/scheduler/role_policy.h"
#include "engine/scheduler/sequence_table.h"
#include "engine/scheduler/step_plan.h"

namespace shunter {

/// A front end that stalls for a moment pauses healthy requests, which should not lose their cache for that.
inline constexpr Seconds kPauseGrace{2};

/// A large model restores at least this many tokens from the host tier in the time that it computes one.
inline constexpr int kRestoreSpeedup = 16;

/// Totals of the two kinds of work that could grow with the load. Tests bound them.
struct SchedulerWork {
  int64_t sequences_scanned = 0;
  int64_t page_lookups = 0;
};

/// Decides what each step of one DP rank runs. It touches no device and no thread.
///
/// Decoding sequences go first, then prompts by priority and arrival, in chunks that fill the step. A prompt
/// that is at most half as long may pass one that needs more steps, or that waits for pages. When pages run
/// out, a paused sequence is preempted, or else the last in that order. Later it is restored from the host
/// tier, or else computed again. The first never is, so some sequence always advances.
///
/// A step is planned before the one ahead of it has ended. Three rules keep that safe:
/// - A sequence keeps its cache until every step and every KV transfer that includes it has ended.
/// - Preemption waits until no step in flight has its victim, so the host knows all of its tokens.
/// - A page is offered for reuse once its tokens are known and its writing is planned. Steps run in order,
///   and each layer writes its cache before it attends, so even prompts in one step can share pages.
///
/// With drafts, it plans as if all those in flight were rejected, and holds pages for all being accepted. A
/// sequence brings the step's width even to its last one, and what overshoots its end is dropped.
///
/// A sequence whose logits are not finite fails alone, and what it has computed is withdrawn from the prefix
/// cache. Those that took pages from steps still in flight may have read some of it, so they start again.
///
/// A guided sequence joins a step before its masks have come, since the device needs them only to sample. If
/// they are late, that token is dropped and drawn again, and for a while the sequence waits for its masks.
///
/// scheduler_planning.cpp has the methods that plan a step, and scheduler.cpp the rest.
class Scheduler {
 public:
  explicit Scheduler(const Capacity& capacity, const CacheSettings& cache = {},
                     const KvTransferSettings& kv_transfer = {},
                     std::shared_ptr<SequenceDirectory> directory = std::make_shared<SequenceDirectory>(),
                     HostTierSeat host = {});

  void add(Sequence sequence);
  // These four do what Engine's methods do, and ignore a request that is not here.
  void cancel(RequestId id);
  void set_paused(RequestId id, bool paused, Seconds grace = kPauseGrace);
  void reorder(RequestId id);
  /// Returns the masks if a step in flight needs them. The caller must send them to its ranks.
  std::optional<LateMasks> guide(Guidance guidance);

  /// No rank will touch the transfer's memory again. If it is `complete`, all of the cache has arrived,
  /// and the prefiller found `cached_tokens` of it in its prefix cache. `has_snapshot` is as in
  /// FinishedTransfer.
  void finish_transfer(TransferId transfer_id, bool complete, int cached_tokens = 0,
                       bool has_snapshot = false);
  /// The caller must fill in their DP rank, and run them before it launches the next step.
  std::vector<TransferCommand> take_transfer_commands();
  /// Some copies of the host tier have ended.
  void on_copies_ended();
  /// See `KvCacheManager::evict_all`. No request may be live.
  void evict_all(bool to_host) { cache_.evict_all(to_host); }

  [[nodiscard]] bool has_only_guided() const { return sequences_.guided_count() == sequences_.size(); }
  /// What is left of a short wait for the masks that the last step asked for. It is 0 once all have come.
  [[nodiscard]] Seconds wait_for_masks() const;

  [[nodiscard]] Demand demand() const;
  /// Plans the next step, which the caller must launch. Its chunks of prompts have at most `prompt_budget`
  /// tokens in all. Returns null if nothing can run until a step ends or work arrives.
  const StepPlan* schedule(int prompt_budget = INT_MAX, bool with_drafts = true);
  /// Takes the result of the oldest step in flight, and appends the tokens that it made to `outputs`.
  void update_from_output(std::span<const Sampled> sampled, std::vector<Output>& outputs,
                          PromptPredictions prompts = {});

  /// What the step that ended last has shown.
  [[nodiscard]] const DraftOutlook& draft_outlook() const { return draft_outlook_; }

  [[nodiscard]] int steps_in_flight() const { return static_cast<int>(launched_ - totals_.steps); }
  [[nodiscard]] bool idle() const { return sequences_.size() == 0; }
  [[nodiscard]] EngineStats stats() const;

  // A new request is routed by these three.
  [[nodiscard]] int64_t requests() const { return sequences_.size(); }
  /// The tokens that are still to be prefilled. Those of a queued request count even if they are cached.
  [[nodiscard]] int64_t prompt_backlog() const { return prefilling_tokens_ + sequences_.queued_tokens(); }
  /// See `KvCacheManager::estimate_cached_tokens`. Tokens on the host count for less, by what restoring
  /// costs.
  [[nodiscard]] int cached_tokens(TokenView prompt, int64_t least = 0) const;

  [[nodiscard]] SchedulerWork work() const { return {sequences_.scanned(), cache_.page_lookups()}; }

 private:
  bool grow_running();
  bool preempt_paused(bool respects_grace);
  void preempt(Sequence& sequence);
  void fail_overdue_transfers();
  void add_prompts(StepPlan& plan, int step_tokens);
  void add_shorter_prompts(StepPlan& plan, const Sequence& first, std::vector<Sequence*>& others,
                           int step_tokens);
  Sequence* admit_next(const Sequence* rival = nullptr);
  Sequence* admit_shorter(int priority, int most_tokens);
  bool waits_for_older(const Sequence& sequence);
  bool admit(Sequence& sequence);
  void wait_for_copies(Sequence& sequence);
  [[nodiscard]] AllocationLimits limits_for(const Sequence& sequence) const;
  [[nodiscard]] bool decodes(const Sequence& sequence) const;
  void add_chunk(StepPlan& plan, Sequence& sequence, int step_tokens);
  void update_prefilling();

  void keep_tokens(const Chunk& chunk, bool checks_drafts, std::span<const Sampled> sampled,
                   std::vector<Output>& outputs);
  void take_drafts(Sequence& sequence, std::span<const Sampled> drafts);
  void append_token(Sequence& sequence, const Sampled& sampled, std::vector<Output>& outputs);
  [[nodiscard]] SlotMasks masks_of(const Sequence& sequence, int64_t step) const;
  void ask_for_masks(Sequence& sequence, Output& output);
  static void drop_unmasked_token(Sequence& sequence);
  void commit_pages(Sequence& sequence);
  void fail(Sequence& sequence, std::vector<Output>& outputs);
  void end(Sequence& sequence);
  void release_if_unused(Sequence& sequence);
  void free_cache(Sequence& sequence);

  Capacity capacity_;
  KvCacheManager cache_;
  SequenceTable sequences_;
  SchedulerConnector connector_;
  std::unique_ptr<RolePolicy> policy_;
  std::array<StepPlan, kStepsInFlight> plans_;
  int64_t launched_ = 0;
  // The admitted sequences with some of a prompt left, as of the last plan, and the tokens that they have
  // left.
  std::vector<Sequence*> prefilling_;
  int64_t prefilling_tokens_ = 0;
  std::optional<std::pair<const Sequence*, bool>>
      waits_for_older_;               // It saves that method's answer for one plan.
  std::vector<Sequence*> leaving_;    // The step that is ending may have been the last use of their cache.
  std::vector<Sequence*> prefilled_;  // The same step has given them their first token.
  std::vector<Sequence*> restoring_;
  std::vector<CopyId> before_transfers_;  // A prefiller must not write to the cache until these have ended.
  int masks_awaited_ = 0;                 // These two are for the masks that the last step asked for.
  Deadline masks_due_{Seconds(0)};
  DraftOutlook draft_outlook_;
  EngineStats totals_;
};

}  // namespace shunter
