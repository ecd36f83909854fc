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

/// Decides what each step of one DP rank runs. It touches no device and no thread.
///
/// Decoding sequences go first, then prompts in order of arrival, in chunks that fill the step. When pages
/// run out, the newest sequence is preempted and is computed again later. The oldest never is, so some
/// sequence always advances.
///
/// A step is planned before the one ahead of it has ended. Three rules keep that safe:
/// - A sequence keeps its cache until every step and every KV transfer that includes it has ended.
/// - Preemption waits until nothing is in flight, so the host knows every token of its victim.
/// - A page is offered for reuse once its tokens are known and its writing is planned. Steps run in order,
///   and each layer writes its cache before it attends, so even prompts in one step can share pages.
///
/// With drafts, it plans as if all those in flight were rejected, and holds pages for all being accepted. A
/// sequence brings its full count even to its last step, and what overshoots its end is dropped.
///
/// A sequence whose logits are not finite fails alone, and what it has computed is withdrawn from the prefix
/// cache. Those that took pages from steps still in flight may have read some of it, so they start again.
///
/// A guided sequence samples only once the host has seen all its tokens and has answered with masks.
class Scheduler {
 public:
  explicit Scheduler(const Capacity& capacity, const CacheSettings& cache = {},
                     const KvTransferSettings& kv_transfer = {});

  void add(Sequence sequence);
  // These four do what Engine's methods do, and ignore a request that is not here.
  void cancel(RequestId id);
  void set_paused(RequestId id, bool paused);
  void reorder(RequestId id);
  void guide(Guidance& guidance);

  /// No rank will touch the transfer's memory again. If it is `complete`, all of the cache has arrived.
  void finish_transfer(TransferId transfer_id, bool complete);
  /// The caller must fill in their DP rank, and run them before it launches the next step.
  std::vector<TransferCommand> take_transfer_commands() { return connector_.take_commands(); }

  /// Whether a guided sequence would miss a step that was planned before those in flight have ended.
  [[nodiscard]] bool needs_output_first() const;
  /// How much longer the next step should wait for masks, if at all.
  [[nodiscard]] Seconds wait_for_masks() const;

  [[nodiscard]] Demand demand() const;
  /// Plans the next step, which the caller must launch. Its chunks of prompts have at most `prompt_budget`
  /// tokens in all. Returns null if nothing can run until a step ends or work arrives.
  const StepPlan* schedule(int prompt_budget = INT_MAX);
  /// Takes the result of the oldest step in flight, and appends the tokens that it made to `outputs`.
  void update_from_output(std::span<const Sampled> sampled, std::vector<Output>& outputs,
                          PromptPredictions prompts = {});

  [[nodiscard]] int steps_in_flight() const { return static_cast<int>(launched_ - totals_.steps); }
  [[nodiscard]] bool idle() const { return sequences_.size() == 0; }
  [[nodiscard]] EngineStats stats() const;

  // A new request is routed by these three.
  [[nodiscard]] int64_t requests() const { return sequences_.size(); }
  /// The tokens that are still to be prefilled. Those of a queued request count even if they are cached.
  [[nodiscard]] int64_t prompt_backlog() const;
  [[nodiscard]] int cached_tokens(TokenView prompt) const { return cache_.find_cached_prefix(prompt).tokens; }

 private:
  bool grow_running();
  void preempt_newest();
  void fail_overdue_transfers();
  Sequence* admit_next();
  [[nodiscard]] AllocationLimits limits_for(const Sequence& sequence) const;
  [[nodiscard]] bool decodes(const Sequence& sequence) const;
  void add_chunk(StepPlan& plan, Sequence& sequence, int step_tokens);
  void keep_tokens(Sequence& sequence, std::span<const Sampled> sampled, std::vector<Output>& outputs);
  Output append_token(Sequence& sequence, const Sampled& sampled);
  void commit_pages(Sequence& sequence);
  void fail(Sequence& sequence, std::vector<Output>& outputs);
  void end(Sequence& sequence);
  void release_unused();

  Capacity capacity_;
  KvCacheManager cache_;
  SequenceTable sequences_;
  SchedulerConnector connector_;
  std::unique_ptr<RolePolicy> policy_;
  std::array<StepPlan, kStepsInFlight> plans_;
  int64_t launched_ = 0;
  EngineStats totals_;
};

}  // namespace shunter
