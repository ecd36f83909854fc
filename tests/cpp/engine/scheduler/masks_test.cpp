// Guided sequences run ahead of their masks, and no other sequence waits for them.

#include <gmock/gmock.h>

#include <numeric>

#include "engine/executor/engine_loop.h"
#include "engine/support/fixtures.h"
#include "engine/support/toy_executor.h"

namespace shunter {
namespace {

constexpr int kSteps = 200;

/// Counts the steps that were launched while another was in flight.
class OverlapCounter final : public ToyExecutor {
 public:
  using ToyExecutor::ToyExecutor;

  void launch(std::span<const StepPlan* const> plans) override {
    overlapped += in_flight_++ > 0 ? 1 : 0;
    for (const StepPlan* plan : plans) rows += plan != nullptr ? std::ssize(plan->chunks) : 0;
    ToyExecutor::launch(plans);
  }
  [[nodiscard]] bool oldest_is_done() const override { return done; }
  StepResult collect() override {
    --in_flight_;
    done = false;
    return ToyExecutor::collect();
  }

  int overlapped = 0;
  int64_t rows = 0;
  bool done = false;

 private:
  int in_flight_ = 0;
};

struct GuidedRun {
  std::vector<int> tokens;  // By request.
  int overlapped = 0;
  int64_t rows = 0;
};

/// Runs the engine loop for kSteps steps on two DP ranks. Request i's masks take `delays[i]` steps to
/// compute, and it is not guided if that is -1. Masks that take 0 come after the next step was launched, as
/// on a GPU.
GuidedRun run_guided(const std::vector<int>& delays, bool recurrent = false, int drafts = 0) {
  const Capacity capacity{.sequence_length = 1024,
                          .sequences = 4,
                          .step_tokens = 64,
                          .pages = 64,
                          .drafts = drafts,
                          .mask_words = 1,
                          .recurrent = recurrent};
  RequestQueue queue({.waiting_requests = 8});
  DpScheduler scheduler(2, capacity);
  OverlapCounter executor(capacity, 2);
  LoopTurns turns(queue, scheduler, executor);
  std::vector<std::vector<int32_t>> texts;
  for (const int delay : delays) {
    Sequence sequence = toy_sequence(0, texts.emplace_back(random_prompt(3, texts.size())), 1000);
    sequence.guided = delay >= 0;
    if (sequence.guided) sequence.masks = toy_masks(texts.back());
    queue.submit({sequence});
  }

  GuidedRun run{.tokens = std::vector<int>(delays.size())};
  std::multimap<int64_t, Guidance> computing;
  const auto turn = [&] {
    queue.wake_loop();
    turns.take_turn();
    for (const Output& output : queue.poll(Seconds(0))) {
      std::vector<int32_t>& text = texts[output.request];
      require(output.token == ToyDevice::next_token(text), "request ", output.request, " went wrong");
      text.push_back(output.token);
      ++run.tokens[output.request];
      if (output.next_drafts)
        computing.emplace(scheduler.stats().steps + delays[output.request],
                          Guidance{output.request, toy_masks(text, *output.next_drafts)});
    }
  };
  while (scheduler.stats().steps < kSteps) {
    turn();
    if (scheduler.steps_in_flight() < kStepsInFlight) turn();
    while (!computing.empty() && computing.begin()->first <= scheduler.stats().steps)
      queue.guide(computing.extract(computing.begin()).mapped());
    executor.done = scheduler.steps_in_flight() > 0;
    turn();
  }
  run.overlapped = executor.overlapped;
  run.rows = executor.rows;
  return run;
}

TEST(GuidedSequences, GetATokenInEveryStepAndStepsStillOverlap) {
  const GuidedRun run = run_guided({0, -1, 0, -1});
  EXPECT_THAT(run.tokens, testing::Each(testing::Ge(kSteps - 1)));
  EXPECT_GE(run.overlapped, kSteps - 1);
}

TEST(GuidedSequences, KeepTheirDraftsWhileTheyRunAhead) {
  EXPECT_THAT(run_guided({0, -1}, false, 2).tokens, testing::Each(testing::Gt(1.8 * kSteps)));
}

TEST(GuidedSequences, SlowMasksDelayNoOtherAndWasteFewRows) {
  const GuidedRun run = run_guided({3, -1, 0, 1000});
  EXPECT_THAT(run.tokens, testing::ElementsAre(testing::Ge(kSteps / 6), kSteps, testing::Ge(kSteps - 1), 1));
  EXPECT_GE(run.overlapped, kSteps - 1);
  EXPECT_LE(run.rows, std::reduce(run.tokens.begin(), run.tokens.end()) + 20);
}

TEST(GuidedSequences, WithRecurrentStateWaitForMasksButDelayNoOther) {
  const GuidedRun mixed = run_guided({0, -1}, true);
  EXPECT_THAT(mixed.tokens, testing::ElementsAre(testing::Ge(kSteps / 3), kSteps));
  EXPECT_GE(mixed.overlapped, kSteps - 1);
  EXPECT_THAT(run_guided({0, 0, 0}, true).tokens, testing::Each(kSteps));
}

}  // namespace
}  // namespace shunter
