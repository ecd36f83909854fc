#include "engine/scheduler/prompt_budget.h"

#include <gmock/gmock.h>

#include <map>
#include <random>

#include "engine/scheduler/dp_scheduler.h"
#include "engine/support/fixtures.h"
#include "engine/support/toy_executor.h"

namespace shunter {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr Capacity kWide{.sequence_length = 2048, .sequences = 256, .step_tokens = 4096, .pages = 256};
constexpr int64_t kNow = 100;

Demand with_prompt(int decoding, int64_t tokens, int64_t waited = 0) {
  return {.decoding = decoding, .prompts = 1, .prompt_tokens = tokens, .first_arrival = kNow - waited};
}

std::vector<int> budgets(const std::vector<Demand>& demands) { return prompt_budgets(demands, kNow, kWide); }

TEST(PromptBudget, IsTheWholeStepForOneRankOrWhileFewDecode) {
  EXPECT_THAT(budgets({with_prompt(200, 3000)}), Each(4096));
  EXPECT_THAT(budgets({with_prompt(0, 3000), {}, {}, {}}), Each(4096));
  EXPECT_THAT(budgets({with_prompt(1, 3000), with_prompt(2, 3000), {}, {}}), Each(4096));
}

TEST(PromptBudget, IsTheWholeStepIfShortOnesPayForAFullExchange) {
  Capacity capacity = kWide;
  capacity.has_fixed_exchange_cost = true;
  EXPECT_THAT(prompt_budgets(std::vector{with_prompt(12, 3000), with_prompt(30, 900)}, kNow, capacity),
              Each(4096));
}

TEST(PromptBudget, FillsEveryRanksStepToTheSameSize) {
  EXPECT_THAT(budgets({with_prompt(12, 3000), with_prompt(30, 900)}), ElementsAre(512 - 17, 512 - 33));
}

TEST(PromptBudget, GrowsWithALongPromptAndWithTheNumberOfPrompts) {
  EXPECT_THAT(budgets({with_prompt(100, 64000), with_prompt(100, 900)}), Each(2176 - 129));
  const Demand crowded{.decoding = 12, .prompts = 4, .prompt_tokens = 6000, .first_arrival = kNow};
  EXPECT_THAT(budgets({crowded, crowded}), Each(2048 - 17));
}

TEST(PromptBudget, HoldsLongPromptsUntilMostRanksHaveOneOrTheyHaveWaited) {
  const Demand decodes{.decoding = 12};
  const Demand fresh = with_prompt(12, 3000);
  EXPECT_THAT(budgets({fresh, fresh, decodes, decodes}), Each(0));
  EXPECT_THAT(budgets({fresh, fresh, fresh, decodes}), Each(495));
  EXPECT_THAT(budgets({fresh, with_prompt(12, 3000, 16), decodes, decodes}), Each(495));
  EXPECT_THAT(budgets({fresh, with_prompt(12, 400), decodes, decodes}), Each(495));
}

TEST(PromptBudget, CountsOnlyTheRequestsThatHaveRoom) {
  Scheduler scheduler({.sequence_length = 512, .sequences = 3, .step_tokens = 100, .pages = 8});
  for (int id = 0; id < 4; ++id) scheduler.add(toy_sequence(id, random_prompt(150, id), 1));
  EXPECT_EQ(scheduler.demand().prompts, 2);
  EXPECT_EQ(scheduler.schedule(0), nullptr);
  EXPECT_EQ(scheduler.schedule(70)->token_count, 70);
  EXPECT_EQ(scheduler.demand().prompt_tokens, 2 * 150 - 70);
}

TEST(PromptBudget, ChangesNoTokenAndDelaysAPromptByABoundedNumberOfSteps) {
  int64_t longest_wait = 0;
  for (int seed = 0; seed < 4; ++seed) {
    std::mt19937 random(seed);
    const int dp_size = 2 + seed;
    DpScheduler scheduler(dp_size, kWide);
    ToyExecutor executor(kWide, dp_size);
    std::vector<std::vector<int32_t>> texts;
    std::map<RequestId, int64_t> arrivals;
    const auto add = [&](int length, int max_tokens) {
      arrivals[std::ssize(texts)] = scheduler.stats().steps;
      texts.push_back(random_prompt(length, texts.size()));
      scheduler.add(toy_sequence(std::ssize(texts) - 1, texts.back(), max_tokens));
    };
    for (int count = 0; count < 20; ++count) add(3, 100);
    while (!scheduler.idle()) {
      if (random() % 12 == 0) add(1 + static_cast<int>(random() % 1500), 2);
      executor.launch(scheduler.schedule());
      std::vector<Output> outputs;
      scheduler.update_from_output(executor.collect(), outputs);
      for (const Output& output : outputs) {
        ASSERT_EQ(output.token, ToyDevice::next_token(texts[output.request]));
        texts[output.request].push_back(output.token);
        if (const auto arrival = arrivals.extract(output.request))
          longest_wait = std::max(longest_wait, scheduler.stats().steps - arrival.mapped());
      }
    }
  }
  EXPECT_THAT(longest_wait, testing::AllOf(testing::Gt(16), testing::Le(16 + 4)));
}

}  // namespace
}  // namespace shunter
