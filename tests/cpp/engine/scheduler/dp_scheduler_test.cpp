#include "engine/scheduler/dp_scheduler.h"

#include <gmock/gmock.h>

#include <random>

#include "engine/scheduler/scheduler_output.h"
#include "engine/support/fixtures.h"
#include "engine/support/toy_executor.h"

namespace shunter {
namespace {

using testing::ElementsAre;

constexpr Capacity kLarge{.sequence_length = 4096, .sequences = 32, .step_tokens = 4096, .pages = 512};

struct DpRig {
  DpRig(int count, const Capacity& capacity) : scheduler(count, capacity), executor(capacity, count) {}

  void add(const std::vector<int32_t>& prompt, int max_tokens) {
    scheduler.add(toy_sequence(std::ssize(texts), prompt, max_tokens));
    texts.push_back(prompt);
  }

  bool launch() {
    const auto plans = scheduler.steps_in_flight() < executor.depth() ? scheduler.schedule()
                                                                      : std::span<const StepPlan* const>();
    if (!plans.empty()) executor.launch(plans);
    return !plans.empty();
  }

  void collect() {
    std::vector<Output> outputs;
    if (scheduler.steps_in_flight() > 0) scheduler.update_from_output(executor.collect(), outputs);
    for (const Output& output : outputs) {
      ASSERT_EQ(output.token, ToyDevice::next_token(texts[output.request]));
      texts[output.request].push_back(output.token);
    }
  }

  void finish() {
    while (!scheduler.idle()) {
      if (!launch()) collect();
    }
  }

  [[nodiscard]] std::vector<int64_t> given() const { return scheduler.stats().requests_by_replica; }

  DpScheduler scheduler;
  ToyExecutor executor;
  std::vector<std::vector<int32_t>> texts;
};

TEST(DpScheduler, RequestsGoToTheLeastLoaded) {
  DpRig rig(3, kLarge);
  rig.add(random_prompt(2000, 0), 1);
  for (int seed = 1; seed <= 6; ++seed) rig.add(random_prompt(10, seed), 50);
  EXPECT_THAT(rig.given(), ElementsAre(1, 3, 3));
  rig.launch();
  rig.collect();
  for (int seed = 7; seed <= 9; ++seed) rig.add(random_prompt(10, seed), 50);
  EXPECT_THAT(rig.given(), ElementsAre(4, 3, 3));
}

TEST(DpScheduler, ACachedPrefixDrawsRequestsUntilItsDpRankIsTooBusy) {
  DpRig rig(2, kLarge);
  rig.add(random_prompt(5, 1), 1);
  rig.add(random_prompt(1025, 0), 1);
  rig.finish();
  const auto add_running = [&] {
    rig.add(random_prompt(1025, 0), 100);
    rig.launch();
    rig.collect();
  };
  for (int count = 0; count < 4; ++count) add_running();
  EXPECT_THAT(rig.given(), ElementsAre(1, 5));
  EXPECT_EQ(rig.scheduler.stats().cached_prompt_tokens, 4 * 1024);
  add_running();
  EXPECT_THAT(rig.given(), ElementsAre(2, 5));
}

TEST(DpScheduler, NoScheduleChangesOrLosesAToken) {
  int64_t preemptions = 0;
  for (int seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    DpRig rig(2 + seed % 3,
              {.sequence_length = 256, .sequences = 3, .step_tokens = 3 + seed * 3, .pages = 4});
    int64_t wanted = 0;
    for (int turn = 0; turn < 300; ++turn) {
      if (random() % 12 == 0) {
        const int max_tokens = 1 + static_cast<int>(random() % 90);
        rig.add(random_prompt(1 + static_cast<int>(random() % 150), random() % 3), max_tokens);
        wanted += max_tokens;
      }
      if (random() % 3 == 0 || !rig.launch()) rig.collect();
    }
    rig.finish();
    ASSERT_EQ(rig.scheduler.stats().generation_tokens, wanted) << "seed " << seed;
    ASSERT_EQ(rig.scheduler.stats().pages_in_use, 0) << "seed " << seed;
    preemptions += rig.scheduler.stats().preemptions;
  }
  EXPECT_GT(preemptions, 20);
}

TEST(SchedulerOutputs, CarryOnlyWhatIsNewAndAreRefusedIfCutShort) {
  DpScheduler scheduler(2, kLarge);
  scheduler.add(toy_sequence(0, random_prompt(128, 0), 9));
  const std::vector<SchedulerOutput> prefill = make_scheduler_outputs(scheduler.schedule(), kLarge);
  const std::vector<SchedulerOutput> decode = make_scheduler_outputs(scheduler.schedule(), kLarge);
  EXPECT_THAT(prefill[0].new_pages, ElementsAre(0, 1));
  EXPECT_THAT(decode[0].new_pages, ElementsAre(2));
  EXPECT_TRUE(decode[0].new_sequences.empty() && prefill[1].rows.empty());
  EXPECT_TRUE(prefill[1].dp_metadata.prefill_mode && !decode[1].dp_metadata.prefill_mode);
  EXPECT_EQ(std::pair(prefill[1].most_decode_rows, decode[1].most_decode_rows), std::pair(0, 1));

  const transfer::Bytes bytes = encode(7, prefill[0]);
  const auto [dp_rank, order] = decode_scheduler_output(bytes);
  EXPECT_EQ(order.new_sequences.at(0).tokens, random_prompt(128, 0));
  EXPECT_EQ(encode(dp_rank, order), bytes);
  for (size_t size = 0; size < bytes.size(); size += 7)
    EXPECT_THROW(decode_scheduler_output(std::span(bytes).first(size)), Error);
}

}  // namespace
}  // namespace shunter
