#pragma once

#include <array>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "engine/common/capacity.h"
#include "engine/kv_cache/page_pool.h"
#include "engine/kv_transfer/transfer_command.h"
#include "engine/scheduler/step_plan.h"

namespace shunter {

/// Decides what each step of one replica runs. It touches no device and no thread.
///
/// Decoding sequences go first, then prompts in order of arrival, in chunks that fill the step. When pages
/// run out, the newest sequence gives up its own and is computed again later. The oldest never has to, so
/// some sequence always advances.
///
/// A step is planned before the one ahead of it has landed. Three rules keep that safe:
/// - A sequence keeps its slot and its pages until every step that includes it has landed.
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
///
/// A prefiller computes all tokens of a sequence but the last, and never samples. A decoder computes only the
/// last, unless the prompt is to be scored: it reserves pages, orders their contents, and does so again after
/// a preemption. Both keep a sequence's slot and pages until its hand-off is settled.
class Scheduler {
 public:
  Scheduler(const Capacity& capacity, bool reuse_prefixes);

  void add(std::unique_ptr<Sequence> sequence);
  void cancel(RequestId id);
  /// As in Engine.
  void reorder(RequestId id);
  void finish_transfer(TransferId transfer_id, bool complete);
  /// They must be run before the next launch. Their commands do not name the replica.
  std::vector<TransferCommand> take_transfer_commands() { return std::exchange(transfer_commands_, {}); }

  /// Takes the masks, if their sequence is here and waits for them.
  void guide(Guidance& guidance);
  /// Whether a guided sequence would miss a step that was planned before those in flight have landed.
  [[nodiscard]] bool needs_output_first() const;
  /// How much longer the next step should wait for masks, if at all.
  [[nodiscard]] Seconds wait_for_masks() const;

  /// The next step, which the caller must launch. Null if nothing can run until a step lands or work arrives.
  const StepPlan* schedule();
  /// Takes the result of the oldest step in flight, and appends the tokens that it made to `outputs`.
  void update_from_output(std::span<const Sampled> sampled, std::vector<Output>& outputs,
                          PromptPredictions prompts = {});

  [[nodiscard]] int steps_in_flight() const { return static_cast<int>(launched_ - totals_.steps); }
  [[nodiscard]] bool idle() const { return running_.empty() && waiting_.empty(); }
  [[nodiscard]] EngineStats stats() const;

  // What a new request would find here.
  [[nodiscard]] int64_t requests() const { return std::ssize(running_) + std::ssize(waiting_); }
  /// Tokens that are still to be prefilled. Those of a waiting request count even if they are cached.
  [[nodiscard]] int64_t prompt_backlog() const;
  [[nodiscard]] int cached_tokens(SaltedTokens prompt) const { return pool_.cached(prompt); }

 private:
  bool grow_tables();
  void preempt_newest();
  bool admit_next();
  std::deque<std::unique_ptr<Sequence>>::iterator next_to_admit();
  [[nodiscard]] std::optional<int> most_cached(const Sequence& sequence) const;
  void add_chunk(StepPlan& plan, Sequence& sequence);
  [[nodiscard]] bool decodes(const Sequence& sequence) const;
  Snapshots plan_snapshots(Sequence& sequence, int count, bool new_slot);
  void keep_tokens(Sequence& sequence, std::span<const Sampled> sampled, std::vector<Output>& outputs);
  Output accept(Sequence& sequence, const Sampled& sampled);
  void fail(Sequence& sequence, std::vector<Output>& outputs);
  void publish_pages(Sequence& sequence);
  void release(Sequence& sequence);
  /// Frees the sequences that have ended, and queues the suspect ones again, once nothing uses their memory.
  void retire_ended();
  void end(Sequence& sequence);
  void open_handoff(Sequence& sequence, Reservation reservation);
  void order_prefills();

  Capacity capacity_;
  PagePool pool_;
  std::vector<int> free_slots_;
  // Both are in order of arrival, and all that run arrived before all that wait, hand-offs aside.
  std::vector<std::unique_ptr<Sequence>> running_;
  std::deque<std::unique_ptr<Sequence>> waiting_;
  std::array<StepPlan, kStepsInFlight> plans_;
  int64_t launched_ = 0;
  TransferId last_transfer_id_ = 0;
  std::vector<TransferCommand> transfer_commands_;
  EngineStats totals_;
};

}  // namespace shunter
