#include "engine/executor/engine_loop.h"

#include <gmock/gmock.h>

#include <cmath>
#include <ctime>
#include <latch>

#include "engine/support/fixtures.h"
#include "engine/support/toy_executor.h"

namespace shunter {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Capacity kCapacity{.sequence_length = 64, .sequences = 1, .step_tokens = 64, .pages = 1};

/// Calls `before_launch` on the engine loop's thread. `life` expires when it is destroyed.
class HookedExecutor final : public ToyExecutor {
 public:
  HookedExecutor(std::function<void()> before_launch, std::shared_ptr<void> life)
      : ToyExecutor(kCapacity), before_launch_(std::move(before_launch)), life_(std::move(life)) {}

  void launch(std::span<const StepPlan* const> plans) override {
    before_launch_();
    ToyExecutor::launch(plans);
  }

 private:
  std::function<void()> before_launch_;
  std::shared_ptr<void> life_;
};

class EngineLoopTest : public testing::Test {
 protected:
  void start(std::function<void()> before_launch, Seconds timeout = Seconds(60)) {
    const auto life = std::make_shared<int>();
    executor_life = life;
    queue = std::make_shared<RequestQueue>(QueueLimits{.waiting_requests = 2});
    loop = std::make_unique<EngineLoop>(queue, std::make_unique<DpScheduler>(1, kCapacity),
                                        std::make_unique<HookedExecutor>(std::move(before_launch), life),
                                        timeout);
  }

  void submit(int count) const { queue->submit(std::vector(count, toy_sequence(0, {1, 2, 3}, 5))); }

  std::shared_ptr<std::latch> gate = std::make_shared<std::latch>(1);
  std::weak_ptr<void> executor_life;
  std::shared_ptr<RequestQueue> queue;
  std::unique_ptr<EngineLoop> loop;
};

TEST_F(EngineLoopTest, ADeviceFailureReachesEveryCaller) {
  start([] { throw Error("an illegal address"); });
  submit(1);
  const auto fails = ThrowsMessage<Error>(HasSubstr("the engine has failed: an illegal address"));
  EXPECT_THAT([&] { queue->poll(Seconds(INFINITY)); }, fails);
  EXPECT_THAT([&] { submit(1); }, fails);
  loop.reset();
  EXPECT_TRUE(executor_life.expired());
}

TEST_F(EngineLoopTest, AStuckThreadDoesNotHangTheDestructor) {
  start([gate = gate] { gate->wait(); }, Seconds(0.05));
  submit(1);
  EXPECT_TRUE(eventually([&] { return queue->stats().running == 1; }));
  loop.reset();
  EXPECT_FALSE(executor_life.expired());
  gate->count_down();
  EXPECT_TRUE(eventually([&] { return executor_life.expired(); }));
}

TEST_F(EngineLoopTest, AnIdleThreadSleeps) {
  start([] {});
  const std::clock_t before = std::clock();
  EXPECT_TRUE(queue->poll(Seconds(0.3)).empty());
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);
}

TEST_F(EngineLoopTest, AFullQueueRefusesMoreUntilItDrains) {
  start([gate = gate] { gate->wait(); });
  submit(2);
  EXPECT_TRUE(eventually([&] { return queue->stats().running == 1; }));
  EXPECT_THROW(submit(2), Overloaded);
  EXPECT_THROW(submit(3), InvalidInput);
  submit(1);
  EXPECT_EQ(queue->stats().waiting, 2);
  gate->count_down();
  EXPECT_TRUE(eventually([&] { return queue->stats().generation_tokens == 15; }));
  EXPECT_NO_THROW(submit(2));
}

}  // namespace
}  // namespace shunter
