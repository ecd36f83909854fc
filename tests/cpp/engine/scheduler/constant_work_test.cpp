// The scheduler's work for an arrival, a cancellation or a mask does not grow with the load. It is counted
// here, and `shunter bench planner` times it.

#include <gtest/gtest.h>

#include "engine/scheduler/dp_scheduler.h"
#include "engine/support/fixtures.h"
#include "engine/support/toy_executor.h"

namespace shunter {
namespace {

constexpr int kSystemPages = 250;

class ConstantWorkTest : public testing::Test {
 protected:
  void start(int dp_ranks, const Capacity& capacity) {
    scheduler.emplace(dp_ranks, capacity);
    for (int rank = 0; rank < dp_ranks; ++rank) add(system, 1);
    while (!scheduler->idle()) step();
  }

  RequestId add(const HashedTokens& text, int max_tokens, bool guided = false) {
    Sequence sequence(text);
    sequence.id = next_id;
    sequence.max_length = sequence.known_length() + max_tokens;
    sequence.guided = guided;
    if (guided) sequence.masks = mask;
    scheduler->add(std::move(sequence));
    return next_id++;
  }

  void step() {
    StepResult result;
    for (const StepPlan* plan : scheduler->schedule())
      result.sampled.emplace_back(plan != nullptr ? plan->chunks.size() : 0);
    std::vector<Output> outputs;
    scheduler->update_from_output(std::move(result), outputs);
  }

  SchedulerWork work_of(const std::function<void()>& action) const {
    const SchedulerWork before = scheduler->work();
    action();
    const SchedulerWork after = scheduler->work();
    return {after.sequences_scanned - before.sequences_scanned, after.page_lookups - before.page_lookups};
  }

  const HashedTokens system{random_prompt(kSystemPages * kPageTokens + 1, 0)};
  const SharedMasks mask = std::make_shared<const TokenMasks>(1, 1);
  std::optional<DpScheduler> scheduler;
  RequestId next_id = 0;
};

TEST_F(ConstantWorkTest, InputsScanNoSequencesAt64RanksOf256) {
  constexpr int kRanks = 64;
  start(
      kRanks,
      {.sequence_length = 1 << 15, .sequences = 256, .step_tokens = 1 << 14, .pages = 600, .mask_words = 1});
  const RequestId first = next_id;
  for (int count = 0; count < kRanks * 255; ++count)
    add(HashedTokens(std::vector{count}), 50, count % 10 == 0);
  step();
  ASSERT_EQ(scheduler->stats().running, kRanks * 255);

  const SchedulerWork arrival = work_of([&] { add(system, 5); });
  EXPECT_EQ(arrival.sequences_scanned, 0);
  EXPECT_LE(arrival.page_lookups, kRanks + 10);
  const SchedulerWork others = work_of([&] {
    for (RequestId id = first; id < first + 1000; id += 10) {
      scheduler->guide({id, mask});
      scheduler->cancel(id + 1);
      scheduler->set_paused(id + 2, true);
      scheduler->reorder(id + 3);
    }
  });
  EXPECT_EQ(std::pair(others.sequences_scanned, others.page_lookups), std::pair(int64_t{0}, int64_t{0}));

  // A step passes over its sequences twice, and matches the new prompt on one DP rank.
  const SchedulerWork one_step = work_of([&] { step(); });
  EXPECT_LE(one_step.sequences_scanned, 2 * kRanks * 256);
  EXPECT_EQ(one_step.page_lookups, kSystemPages);
  EXPECT_EQ(scheduler->stats().cached_prompt_tokens, kSystemPages * kPageTokens);
}

TEST_F(ConstantWorkTest, APromptThatWaitsForPagesIsNotMatchedInEachStep) {
  start(1, {.sequence_length = 1 << 15, .sequences = 4, .step_tokens = 1 << 14, .pages = kSystemPages + 8});
  add(system, 60);
  std::vector<int32_t> longer = system.tokens();
  longer.resize(longer.size() + size_t{7} * kPageTokens, 1);
  add(HashedTokens(longer), 1);
  step();
  const SchedulerWork waiting = work_of([&] {
    for (int count = 0; count < 50; ++count) step();
  });
  EXPECT_EQ(scheduler->stats().waiting, 1);
  EXPECT_LE(waiting.page_lookups, 50);
  while (!scheduler->idle()) step();
  EXPECT_EQ(scheduler->stats().generation_tokens, 1 + 60 + 1);
}

}  // namespace
}  // namespace shunter
