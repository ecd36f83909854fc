// Masks for a step that is already planned, on real ranks.

#include <gmock/gmock.h>

#include <future>

#include "engine/executor/distributed_executor.h"
#include "engine/scheduler/dp_scheduler.h"
#include "engine/scheduler/request_check.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

// Both requests are alike. The second runs on node 1, where masks that are sent before a step arrive before
// it. The first one's never come in time, so each of its tokens is drawn again or waits for its mask.
TEST(LateMasks, ReachAnotherNodeAndThoseThatMissChangeNoToken) {
  constexpr int kTokens = 12;
  const ReservedPort port;
  const ModelFolder folder(splittable_config());
  EngineOptions options = folder.options("dummy");
  options.master_port = port.number;
  options.nnodes = options.data_parallel_size = 2;
  auto node_1 = std::async(std::launch::async, [own = options]() mutable {
    own.node_rank = 1;
    return std::make_unique<Engine>(own);
  });
  const auto executor = DistributedExecutor::start(resolve_settings(options),
                                                   std::make_shared<RequestQueue>(QueueLimits()), nullptr);
  const auto mask_after = [&](int32_t token) {
    return TokenMasks(executor->capacity().mask_words, 1U << static_cast<unsigned>((token + 1) % 32));
  };
  DpScheduler scheduler(2, executor->capacity());
  const Request request{
      .prompt = random_prompt(60, 0), .sampling = {.max_tokens = kTokens, .seed = 1}, .mask = mask_after(0)};
  RequestId id = 0;
  for (Sequence& sequence : check_requests({request, request}, executor->info())) {
    sequence.id = id++;
    scheduler.add(std::move(sequence));
  }

  std::array<std::vector<int32_t>, 2> tokens;
  const auto guide = [&](RequestId request_id) {
    return scheduler.guide(
        {request_id, std::make_shared<const TokenMasks>(mask_after(tokens.at(request_id).back()))});
  };
  for (int step = 0; !scheduler.idle(); ++step) {
    if (step % 2 == 0 && step > 0) guide(0);
    const auto plans = scheduler.schedule();
    if (plans.empty()) continue;
    if (step > 0 && step < kTokens) executor->send_masks({guide(1).value()});
    executor->launch(plans);
    std::vector<Output> outputs;
    scheduler.update_from_output(executor->collect(), outputs);
    for (const Output& output : outputs) tokens.at(output.request).push_back(output.token);
    ASSERT_EQ(tokens[1].size(), std::min(step + 1, kTokens));
    ASSERT_EQ(tokens[0].size(), step / 2 + 1);
  }
  EXPECT_EQ(tokens[0], tokens[1]);
  for (int index = 0; index < kTokens; ++index) EXPECT_EQ(tokens[1][index] % 32, index + 1);
}

}  // namespace
}  // namespace shunter
