// What a front end uses to keep up with the engine, and to carry a request over from another.

#include <gmock/gmock.h>
#include <poll.h>

#include <map>
#include <thread>

#include "engine/scheduler/request_check.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

using testing::HasSubstr;

class FlowControlTest : public testing::Test {
 protected:
  static bool is_ready(const Engine& engine, int milliseconds) {
    pollfd watched{.fd = engine.ready_descriptor(), .events = POLLIN};
    return poll(&watched, 1, milliseconds) == 1;
  }

  /// Waits until the engine has taken no step for a while.
  static void settle(const Engine& engine) {
    for (int64_t steps = -1; std::exchange(steps, engine.stats().steps) != engine.stats().steps;)
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }

  ModelFolder folder{small_config({{"max_position_embeddings", "8192"}})};
  EngineOptions options = folder.options("dummy");
};

TEST_F(FlowControlTest, ARequestGoesOnAfterTheTokensOfAnEarlierRun) {
  Engine engine(options);
  Request request{random_prompt(60, 0),
                  {.max_tokens = 40, .frequency_penalty = 1.5F, .presence_penalty = 2, .seed = 7}};
  const std::vector<int32_t> whole = complete(engine, {request})[0].tokens;
  for (const int made : {1, 17, 39}) {
    request.output_tokens = {whole.begin(), whole.begin() + made};
    EXPECT_EQ(complete(engine, {request})[0].tokens, std::vector(whole.begin() + made, whole.end()));
  }
  request.output_tokens = whole;
  EXPECT_THAT(refusal([&] { engine.submit({request}); }), HasSubstr("output_tokens has 40 tokens"));
  request.output_tokens = {-1};
  EXPECT_THAT(refusal([&] { engine.submit({request}); }), HasSubstr("output_tokens has token id -1"));
}

TEST_F(FlowControlTest, TheDescriptorIsReadableExactlyWhileAPollWouldNotWait) {
  Engine engine(options);
  EXPECT_FALSE(is_ready(engine, 0));
  engine.submit({{{1}, {.max_tokens = 1}}});
  EXPECT_TRUE(is_ready(engine, 60'000) && is_ready(engine, 0));
  EXPECT_EQ(engine.poll(Seconds(0)).size(), 1);
  EXPECT_FALSE(is_ready(engine, 0));
  engine.close();
  EXPECT_TRUE(is_ready(engine, 0));
}

TEST_F(FlowControlTest, APausedRequestGetsNoStepUntilItIsUnpaused) {
  Engine engine(options);
  const RequestId paused = engine.submit({{{1}}}).front();
  engine.pause(paused);
  complete(engine, {{{2}, {.max_tokens = 3}}});
  const int64_t before = engine.stats().generation_tokens;
  complete(engine, {{{2}, {.max_tokens = 5}}});
  EXPECT_EQ(engine.stats().generation_tokens, before + 5);
  engine.unpause(paused);
  EXPECT_EQ(engine.poll(Seconds(60)).at(0).request, paused);
}

TEST_F(FlowControlTest, APausedRequestGivesUpItsSlotOnlyAfterAWhile) {
  options.max_num_seqs = 1;
  Engine engine(options);
  // It never gets a second mask, so it cannot end before the pause.
  const TokenMasks any_token((engine.info().vocab_size + 31) / 32, ~0U);
  const RequestId paused = engine.submit({{.prompt = {1}, .mask = any_token}}).front();
  ASSERT_TRUE(is_ready(engine, 60'000));
  const Deadline too_soon(Seconds(1));
  engine.pause(paused);
  complete(engine, {{{2}, {.max_tokens = 1}}});
  EXPECT_TRUE(too_soon.passed());
  EXPECT_EQ(engine.stats().preemptions, 1);
}

TEST_F(FlowControlTest, TheEngineWaitsWhileItsOutputsAreNotPolled) {
  options.max_prompt_logits = 64;
  Engine engine(options);
  const int64_t bound = 8192 * sizeof(Output) / (engine.info().vocab_size * sizeof(float)) + 64;
  const auto ids =
      engine.submit(std::vector<Request>(bound / 50, {random_prompt(100, 0), {.max_tokens = 1}, true}));
  ASSERT_TRUE(is_ready(engine, 60'000));
  settle(engine);
  EXPECT_LE(std::ssize(engine.poll(Seconds(0))), bound);
  EXPECT_EQ(finish(engine, {ids.back()})[0].finish, FinishReason::kLength);
}

TEST_F(FlowControlTest, WaitingTokensAreLimitedAndASharedPromptCountsOnce) {
  options.max_num_seqs = 1;
  options.max_waiting_tokens = 250;
  Engine engine(options);
  engine.submit({{random_prompt(300, 0)}});  // An empty queue takes a prompt that is over the limit.
  ASSERT_TRUE(is_ready(engine, 60'000));
  const Request choice{.shared_prompt = std::make_shared<const std::vector<int32_t>>(random_prompt(200, 1))};
  const std::vector<RequestId> choices = engine.submit(std::vector(8, choice));
  EXPECT_THAT(
      [&] { engine.submit({{random_prompt(51, 2)}}); },
      testing::ThrowsMessage<Overloaded>(HasSubstr("200 are waiting, and max_waiting_tokens is 250")));
  engine.submit({{random_prompt(50, 2)}});
  for (const RequestId id : choices) engine.cancel(id);
  ASSERT_TRUE(eventually([&] { return engine.stats().waiting <= 1; }));
  EXPECT_NO_THROW(engine.submit({choice}));
}

TEST_F(FlowControlTest, PriorityCountsOnlyUnderItsPolicy) {
  options.max_num_seqs = 1;
  for (const auto& [policy, first] : {std::pair("fcfs", 0), std::pair("priority", 1)}) {
    options.scheduling_policy = policy;
    Engine engine(options);
    engine.submit({{.prompt = {1}, .priority = 2}, {.prompt = {2}, .priority = -2}});
    EXPECT_EQ(engine.poll(Seconds(60)).at(0).request, first);
  }
  options.scheduling_policy = "shortest";
  EXPECT_THAT(refusal(options), HasSubstr("must be one of fcfs, priority"));
}

TEST_F(FlowControlTest, APrefillerServesOrdersByTheirRequestsPriority) {
  options.scheduling_policy = "priority";
  options.transport = "tcp";
  options.role = EngineRole::kDecode;
  Engine decoder(options);
  options.role = EngineRole::kPrefill;
  options.max_num_batched_tokens = 16;
  Engine prefiller(options);
  const std::vector<int32_t> text = random_prompt(3000, 0);
  decoder.submit({{.prompt = text}, {.prompt = {text.begin(), text.begin() + 1025}, .priority = 1}});
  std::map<int, std::vector<std::byte>> orders;  // By length.
  while (orders.size() < 2) {
    const std::vector<HandoffEvent> events = decoder.poll_handoffs(Seconds(60));
    ASSERT_FALSE(events.empty());
    for (const HandoffEvent& event : events) orders[event.tokens] = event.order;
  }
  // The short prompt finds all its pages cached only if it does not pass, as it would at an equal priority.
  prefiller.fill(orders.at(3000));
  prefiller.fill(orders.at(1025));
  ASSERT_TRUE(eventually([&] { return prefiller.stats().prompt_tokens == 3000 + 1025; }));
  EXPECT_EQ(prefiller.stats().cached_prompt_tokens, 1024 - 64);
}

TEST(SharedPrompts, AreHeldAndHashedOnceForEachSalt) {
  const Request choice{.shared_prompt = std::make_shared<const std::vector<int32_t>>(200, 1)};
  Request salted = choice;
  salted.cache_salt = "a";
  std::vector<Sequence> sequences =
      check_requests({choice, choice, salted}, {.vocab_size = 10, .max_model_len = 1000});
  for (const Sequence& sequence : sequences) EXPECT_EQ(&sequence.text.tokens(), choice.shared_prompt.get());
  EXPECT_EQ(&sequences[0].text.page_hashes(), &sequences[1].text.page_hashes());
  EXPECT_NE(sequences[0].text.page_hashes(), sequences[2].text.page_hashes());
  sequences[0].text.append(2);
  EXPECT_EQ(std::pair(sequences[0].known_length(), sequences[1].known_length()), std::pair(201, 200));
}

}  // namespace
}  // namespace shunter
