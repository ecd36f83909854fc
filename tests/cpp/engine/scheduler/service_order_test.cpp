// Who goes first: short prompts, priorities and pauses.

#include <gmock/gmock.h>

#include <map>
#include <random>

#include "engine/support/fixtures.h"
#include "engine/support/scheduler_rig.h"

namespace shunter {
namespace {

using testing::ElementsAre;

/// Runs one step at a time on a device that computes nothing, and notes when each request starts and ends.
class Timeline {
 public:
  explicit Timeline(const Capacity& capacity, EngineRole role = EngineRole::kBoth)
      : scheduler(capacity, {}, {.role = role}) {}

  RequestId add(int length, int max_tokens = 1, int priority = 0) {
    Sequence sequence = toy_sequence(next_id_, random_prompt(length, next_id_), max_tokens);
    sequence.priority = priority;
    scheduler.add(std::move(sequence));
    return next_id_++;
  }

  void run(int steps = 1) {
    for (; steps > 0; --steps) {
      ++now;
      const StepPlan* plan = scheduler.schedule();
      for (const TransferCommand& load : scheduler.take_transfer_commands())
        scheduler.finish_transfer(load.command.transfer_id, true);
      if (plan == nullptr) continue;
      std::vector<Output> outputs;
      scheduler.update_from_output(std::vector<Sampled>(plan->chunks.size()), outputs);
      for (const Output& output : outputs) {
        first_token.try_emplace(output.request, now);
        if (output.finish != FinishReason::kNone) ended.push_back(output.request);
      }
    }
  }

  Scheduler scheduler;
  int now = 0;
  std::map<RequestId, int> first_token;
  std::vector<RequestId> ended;

 private:
  RequestId next_id_ = 0;
};

constexpr Capacity kAmple{.sequence_length = 8192, .sequences = 32, .step_tokens = 100, .pages = 1024};

TEST(ServiceOrder, AShortPromptPassesAnyNumberOfLongOnes) {
  Timeline timeline(kAmple);
  for (int count = 0; count < 5; ++count) timeline.add(4000);
  for (const int steps : {2, 50, 70}) {
    timeline.run(steps);
    const RequestId medium = timeline.add(200);
    const RequestId tiny = timeline.add(2);
    const int arrival = timeline.now;
    timeline.run(5);
    EXPECT_EQ(timeline.first_token.at(tiny), arrival + 1);
    EXPECT_EQ(timeline.first_token.at(medium), arrival + 5);
  }
}

TEST(ServiceOrder, APromptThatIsMostlyCachedCountsAsShort) {
  Timeline timeline(kAmple);
  timeline.add(3000);
  timeline.run(30);
  timeline.add(4000);
  Sequence again = toy_sequence(9, random_prompt(3000, 0), 1);
  again.cached_on_arrival = timeline.scheduler.cached_tokens(again.text.view());
  timeline.scheduler.add(again);
  timeline.run(2);
  EXPECT_THAT(timeline.ended, ElementsAre(0, 9));
}

TEST(ServiceOrder, PromptsOfLikeLengthRunOneAfterAnother) {
  Timeline timeline(kAmple);
  const std::vector<int> lengths{1000, 1000, 900, 1100, 700, 1000};
  for (const int length : lengths) timeline.add(length);
  timeline.run(57);
  int tokens = 0;
  for (RequestId id = 0; id < std::ssize(lengths); ++id)
    EXPECT_EQ(timeline.first_token.at(id), (tokens += lengths[id]) / kAmple.step_tokens);
}

TEST(ServiceOrder, ASmallPromptPassesOneThatWaitsForPagesUntilItWouldDelayIt) {
  for (const EngineRole role : {EngineRole::kBoth, EngineRole::kDecode}) {
    Timeline timeline({.sequence_length = 2048, .sequences = 8, .step_tokens = 2048, .pages = 32}, role);
    timeline.add(500, 100);
    const RequestId large = timeline.add(2000);
    timeline.run(2);
    const RequestId small = timeline.add(2);
    timeline.run(2);
    EXPECT_THAT(timeline.ended, ElementsAre(small));
    // These overlap, so the large one would never find the cache empty if they could always pass.
    for (; timeline.now < 150; timeline.run(10)) timeline.add(2, 30);
    EXPECT_LE(timeline.first_token.at(large), 100 + 30 + 3);
  }
}

// Every request ahead of it takes at most its own time, half as fast, and then that of one which passed it.
TEST(ServiceOrder, NoFloodOfShortPromptsStarvesALongOne) {
  constexpr int kLongestOutput = 20;
  for (int seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    const auto from = [&](int least, int most) {
      return least + static_cast<int>(random() % (most - least + 1));
    };
    const int slots = from(2, 12);
    const Capacity capacity{.sequence_length = 2048,
                            .sequences = slots,
                            .step_tokens = slots + from(20, 200),
                            .pages = from(32, 60)};
    Timeline timeline(capacity);
    const int least_share = (capacity.step_tokens - slots) / 2;
    std::map<RequestId, int> deadlines;
    int bound = kLongestOutput;
    for (int count = from(1, 4); count > 0; --count) {
      const int length = from(500, 2000);
      bound += ceil_div(length, least_share) + 2 * kLongestOutput + slots;
      deadlines[timeline.add(length, from(1, kLongestOutput))] = bound;
    }
    for (; timeline.now < bound; timeline.run()) {
      while (timeline.scheduler.stats().waiting < 2 * slots)
        timeline.add(from(1, least_share), from(1, kLongestOutput));
    }
    for (const auto& [id, deadline] : deadlines) {
      ASSERT_TRUE(timeline.first_token.contains(id)) << "seed " << seed;
      EXPECT_LE(timeline.first_token[id], deadline) << "seed " << seed;
    }
    EXPECT_LT(timeline.first_token.upper_bound(deadlines.rbegin()->first)->second, bound) << "seed " << seed;
  }
}

TEST(ServiceOrder, ALowerPriorityIsSoonerWhateverItsLength) {
  Timeline timeline(kAmple);
  const RequestId started = timeline.add(1000);
  timeline.run(2);
  const RequestId last = timeline.add(2, 1, 5);
  const RequestId urgent = timeline.add(1000, 1, -1);
  timeline.run(10);
  EXPECT_THAT(timeline.ended, ElementsAre(urgent));
  timeline.run(10);
  EXPECT_THAT(timeline.ended, ElementsAre(urgent, started, last));
}

TEST(ServiceOrder, TheHighestPriorityIsPreemptedEvenIfItCameFirst) {
  for (const int priority : {0, 1}) {
    Timeline timeline({.sequence_length = 128, .sequences = 2, .step_tokens = 200, .pages = 2});
    timeline.add(60, 20, priority);
    timeline.run();
    timeline.add(60, 20);
    timeline.run(50);
    EXPECT_THAT(timeline.ended, ElementsAre(priority, 1 - priority));
    EXPECT_EQ(timeline.scheduler.stats().preemptions, 1);
  }
}

TEST(ServiceOrder, AShortPauseCostsASequenceNothing) {
  Timeline timeline({.sequence_length = 64, .sequences = 1, .step_tokens = 64, .pages = 8});
  const RequestId paused = timeline.add(10, 5);
  const RequestId other = timeline.add(10, 5);
  timeline.run();
  timeline.scheduler.set_paused(paused, true, Seconds(3600));
  timeline.run(10);
  timeline.scheduler.set_paused(paused, false);
  timeline.run(10);
  EXPECT_THAT(timeline.ended, ElementsAre(paused, other));
  EXPECT_EQ(timeline.scheduler.stats().preemptions, 0);
}

TEST(ServiceOrder, APausedSequenceGivesUpItsSlotOrItsPagesToAnother) {
  for (const auto& [slots, pages] : {std::pair(1, 8), std::pair(4, 1)}) {
    Timeline timeline({.sequence_length = 64, .sequences = slots, .step_tokens = 64, .pages = pages});
    const RequestId paused = timeline.add(10, 5);
    timeline.run();
    timeline.scheduler.set_paused(paused, true, Seconds(-1));
    timeline.run(10);
    EXPECT_EQ(timeline.scheduler.stats().preemptions, 0);
    const RequestId other = timeline.add(10, 5);
    timeline.run(20);
    EXPECT_THAT(timeline.ended, ElementsAre(other));
    timeline.scheduler.set_paused(paused, false);
    timeline.run(4);
    EXPECT_THAT(timeline.ended, ElementsAre(other, paused));
  }
}

TEST(ServiceOrder, ARunningSequenceTakesAPausedOnesPagesAtOnce) {
  Timeline timeline({.sequence_length = 128, .sequences = 2, .step_tokens = 200, .pages = 2});
  const RequestId paused = timeline.add(10, 5);
  const RequestId growing = timeline.add(60, 20);
  timeline.run();
  timeline.scheduler.set_paused(paused, true, Seconds(3600));
  timeline.run(19);
  EXPECT_THAT(timeline.ended, ElementsAre(growing));
}

}  // namespace
}  // namespace shunter
