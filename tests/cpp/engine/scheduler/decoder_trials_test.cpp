// A decoder's scheduler on a small cache, with random arrivals, priorities, pauses, cancellations, failed
// transfers, local prefills and late masks.

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>
#include <set>

#include "base/check.h"
#include "engine/scheduler/scheduler.h"

namespace shunter {
namespace {

class DecoderTrial {
 public:
  explicit DecoderTrial(int seed)
      : random_(seed),
        scheduler_({.sequence_length = 4 * kPageTokens,
                    .sequences = 1 + below(6),
                    .step_tokens = 100,
                    .pages = 4 + below(8),
                    .mask_words = 1},
                   {}, {.role = EngineRole::kDecode}) {}

  /// Throws unless every request that was not cancelled ends, whoever stays paused.
  EngineStats run() {
    for (int turn = 0; turn < 500; ++turn) {
      if (below(10) == 0) submit();
      const RequestId id = next_id_ - 1 - below(10);
      if (below(20) == 0) cancel(id);
      if (below(20) == 0) scheduler_.reorder(id);
      if (below(10) == 0) set_paused(id, below(2) == 0);
      advance();
    }
    for (int turn = 0; !std::ranges::includes(paused_, unfinished_); ++turn) {
      require(turn < 100'000, "the scheduler is stuck");
      advance();
    }
    while (!unfinished_.empty()) cancel(*unfinished_.begin());
    for (int turn = 0; !scheduler_.idle(); ++turn) {
      require(turn < 1000, "a cancelled request keeps its slot");
      advance();
    }
    return scheduler_.stats();
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  void submit() {
    Sequence sequence(HashedTokens(std::vector<int32_t>(1 + below(3 * kPageTokens), below(3))));
    sequence.id = next_id_++;
    sequence.max_length = sequence.known_length() + 1 + below(kPageTokens);
    sequence.priority = below(4) == 0 ? below(3) - 1 : 0;
    sequence.max_local_prefill_tokens = below(3) * kPageTokens;
    sequence.guided = below(3) == 0;
    if (sequence.guided) sequence.masks = mask_;
    unfinished_.insert(sequence.id);
    scheduler_.add(std::move(sequence));
  }

  void cancel(RequestId id) {
    scheduler_.cancel(id);
    unfinished_.erase(id);
  }

  void set_paused(RequestId id, bool paused) {
    if (!unfinished_.contains(id)) return;
    scheduler_.set_paused(id, paused, Seconds(-1));
    paused_.erase(id);
    if (paused) paused_.insert(id);
  }

  void advance() {
    if (below(2) == 0) {
      for (const RequestId id : std::exchange(asking_, {})) scheduler_.guide({id, mask_});
    }
    const StepPlan* plan = below(3) > 0 ? scheduler_.schedule() : nullptr;
    if (plan != nullptr) {
      steps_.push_back(plan);
    } else if (!steps_.empty()) {
      collect();
    }
    for (const TransferCommand& one : scheduler_.take_transfer_commands()) {
      if (!one.command.abort) transfers_.emplace_back(one.command.transfer_id, one.request);
    }
    if (transfers_.empty() || below(4) > 0) return;
    std::swap(transfers_[below(static_cast<int>(transfers_.size()))], transfers_.back());
    const auto [transfer_id, id] = transfers_.back();
    transfers_.pop_back();
    const bool complete = below(4) > 0;
    scheduler_.finish_transfer(transfer_id, complete);
    if (!complete) scheduler_.reorder(id);
  }

  void collect() {
    std::vector<Sampled> sampled;
    for (const Chunk& chunk : steps_.front()->chunks) {
      const bool missed = chunk.sequence->guided && !chunk.sequence->masks;
      sampled.emplace_back().token = missed ? kMissedMasks : 0;
    }
    steps_.pop_front();
    std::vector<Output> outputs;
    scheduler_.update_from_output(sampled, outputs);
    for (const Output& output : outputs) {
      require(unfinished_.contains(output.request), "request ", output.request, " got a token after its end");
      if (output.finish != FinishReason::kNone) unfinished_.erase(output.request);
      if (output.next_drafts) asking_.push_back(output.request);
    }
  }

  std::mt19937 random_;
  Scheduler scheduler_;
  SharedMasks mask_ = std::make_shared<const TokenMasks>(1, 1);
  RequestId next_id_ = 0;
  std::set<RequestId> unfinished_;
  std::set<RequestId> paused_;
  std::vector<RequestId> asking_;  // The requests that wait for masks.
  std::deque<const StepPlan*> steps_;
  std::vector<std::pair<TransferId, RequestId>> transfers_;
};

TEST(DecoderTrials, NoRequestIsStuckAndNoPageIsLeftHeld) {
  constexpr int kTrials = 300;
  int64_t preemptions = 0;
  for (int seed = 0; seed < kTrials; ++seed) {
    EngineStats stats;
    ASSERT_NO_THROW(stats = DecoderTrial(seed).run()) << "seed " << seed;
    ASSERT_EQ(stats.pages_in_use, 0) << "seed " << seed;
    preemptions += stats.preemptions;
  }
  EXPECT_GT(preemptions, kTrials);
}

}  // namespace
}  // namespace shunter
