#include "shunter/engine.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "device/device.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

std::vector<Request> workload() { return mixed_requests(70); }

class EngineTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (!exact()) options.dtype = "bfloat16";
    if (GetParam() != "cuda") return;
    if (!cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
    options.device = "cuda";
  }

  static bool exact() { return GetParam() == "cpu_float32"; }
  void limit_pages(int pages) { options.kv_cache_memory_bytes = int64_t{pages} * (exact() ? 64 : 32) * 1024; }

  /// The reference runs each request alone, in one piece, in float32 on the CPU.
  [[nodiscard]] const std::vector<Completion>& reference() const {
    static const std::vector<Completion> completions = [&] {
      EngineOptions alone = folder.options("dummy");
      alone.max_num_seqs = 1;
      alone.enable_prefix_caching = false;
      Engine engine(alone);
      return complete(engine, workload());
    }();
    return completions;
  }

  void expect_reference(const std::vector<Completion>& completions) const {
    expect_alike(completions, reference(), exact());
  }

  static void expect_idle(const Engine& engine) {
    EXPECT_TRUE(eventually([&] { return engine.stats().running + engine.stats().waiting == 0; }));
    EXPECT_EQ(engine.stats().pages_in_use, 0);
  }

  ModelFolder folder{small_config({{"max_position_embeddings", "8192"}})};
  EngineOptions options = folder.options("dummy");
};

TEST_P(EngineTest, BatchingChangesNothing) {
  options.enable_prefix_caching = false;
  for (const bool eager : {false, true}) {
    options.enforce_eager = eager;
    Engine engine(options);
    expect_reference(complete(engine, workload()));
    EXPECT_EQ(engine.stats().steps, 70);
    EXPECT_EQ(engine.stats().generation_tokens, 7 * 70);
  }
}

TEST_P(EngineTest, ChunkingChangesNothing) {
  options.max_num_batched_tokens = 13;
  Engine engine(options);
  expect_reference(complete(engine, workload()));
}

TEST_P(EngineTest, PrefixReuseChangesNothing) {
  Engine engine(options);
  const std::vector<Completion> first = complete(engine, workload());
  expect_reference(first);
  EXPECT_EQ(first[0].cached_tokens, 0);
  EXPECT_EQ(first[4].cached_tokens, 64);  // The first request fills them in the same step.

  const std::vector<Completion> again = complete(engine, workload());
  expect_reference(again);
  EXPECT_EQ(again[0].cached_tokens, 128);

  std::vector<int32_t> conversation = workload()[0].prompt;
  conversation.insert(conversation.end(), first[0].tokens.begin(), first[0].tokens.end());
  EXPECT_EQ(complete(engine, {{conversation, {.max_tokens = 1}}})[0].cached_tokens, 192);
}

TEST_P(EngineTest, PreemptionChangesNothing) {
  limit_pages(6);
  for (const bool reuse : {false, true}) {
    options.enable_prefix_caching = reuse;
    Engine engine(options);
    ASSERT_EQ(engine.stats().pages_total, 6);
    expect_reference(complete(engine, workload()));
    EXPECT_GT(engine.stats().preemptions, 0);
    expect_idle(engine);
  }
}

TEST_P(EngineTest, AStopTokenIsTheLastAndTheRestCarryOn) {
  Engine engine(options);
  std::vector<Request> requests = workload();
  requests.push_back({{1}, {.logit_bias = {{7, 100}}, .stop_token_ids = {3, 7}}});
  std::vector<Completion> completions = complete(engine, requests);
  EXPECT_EQ(completions.back().tokens, std::vector<int32_t>{7});
  EXPECT_EQ(completions.back().finish, FinishReason::kStop);
  completions.pop_back();
  expect_reference(completions);
  EXPECT_EQ(engine.stats().generation_tokens, 7 * 70 + 1);
}

TEST_P(EngineTest, OneSequenceCanFillTheWholeCache) {
  limit_pages(2);
  Engine engine(options);
  ASSERT_EQ(engine.info().max_model_len, 128);
  for (const Completion& completion : complete(engine, {{random_prompt(60, 0)}, {random_prompt(60, 1)}})) {
    EXPECT_EQ(completion.tokens.size(), 68);
    EXPECT_EQ(completion.finish, FinishReason::kLength);
  }
}

TEST_P(EngineTest, TopLogprobsStartWithTheGreedyToken) {
  Engine engine(options);
  engine.submit({{{1, 2}, {.max_tokens = 1, .temperature = 0, .top_logprobs = 3}}});
  const std::vector<Output> outputs = engine.poll(Seconds(60));
  ASSERT_EQ(outputs.size(), 1);
  ASSERT_EQ(outputs[0].top_logprobs.size(), 3);
  EXPECT_EQ(outputs[0].top_logprobs[0].first, outputs[0].token);
  EXPECT_NEAR(outputs[0].top_logprobs[0].second, outputs[0].logprob, 1e-5);
}

TEST_P(EngineTest, CancellingInAnyStateStopsTheWorkAndFreesThePages) {
  options.max_num_batched_tokens = 1;
  Engine engine(options);
  const auto ids = engine.submit({{random_prompt(8000, 0)}, {{1}}, {{2}}});
  const auto reaches = [&](int waiting) {
    return eventually([&] { return engine.stats().waiting == waiting; });
  };
  ASSERT_TRUE(reaches(2));
  engine.cancel(ids[2]);  // It is queued.
  ASSERT_TRUE(reaches(1));
  engine.cancel(ids[0]);  // It is in prefill.
  const std::vector<Output> outputs = engine.poll(Seconds(60));
  ASSERT_FALSE(outputs.empty());
  EXPECT_EQ(outputs[0].request, ids[1]);
  engine.cancel(ids[1]);  // It is decoding.
  engine.cancel(ids[1]);
  engine.cancel(1000);
  expect_idle(engine);
  EXPECT_EQ(engine.stats().prompt_tokens, 8001);
  EXPECT_LT(engine.stats().steps, 8000);
}

TEST_P(EngineTest, OtherThreadsComingAndGoingChangeNothing) {
  limit_pages(12);
  Engine engine(options);
  std::vector<std::jthread> clients;
  clients.reserve(3);
  for (int client = 0; client < 3; ++client) {
    clients.emplace_back([&, client] {
      for (int turn = 0; turn < 20; ++turn) {
        const auto ids = engine.submit({{random_prompt(1 + 5 * turn, client)}});
        std::this_thread::sleep_for(std::chrono::milliseconds(turn % 4));
        EXPECT_LE(engine.stats().pages_in_use, 12);
        engine.cancel(ids[0]);
      }
    });
  }
  expect_reference(complete(engine, workload()));
  clients.clear();
  expect_idle(engine);
}

TEST_P(EngineTest, ABusyEngineStopsAtOnce) {
  auto engine = std::make_unique<Engine>(options);
  engine->submit(std::vector<Request>(1000, {{1}}));
  ASSERT_FALSE(engine->poll(Seconds(60)).empty());
  const Deadline soon(Seconds(10));
  engine.reset();
  EXPECT_FALSE(soon.passed());
}

TEST_P(EngineTest, RandomWeightsRouteAlmostUniformly) {
  const ModelFolder deep(small_config({{"num_hidden_layers", "12"},
                                       {"vocab_size", "20000"},
                                       {"num_experts", "32"},
                                       {"quantization_config", kBlockFp8}}));
  options.model = deep.path();
  Engine engine(options);
  std::vector<Request> requests(12);
  for (int index = 0; index < 12; ++index) requests[index] = {{index}, {.max_tokens = 10, .temperature = 0}};
  complete(engine, requests);
  const double uniform = 10 * 12 * 32 * (1 - std::pow(1 - 2.0 / 32, 12));
  EXPECT_NEAR(static_cast<double>(engine.stats().experts_touched) / uniform, 1, 0.1);
}

INSTANTIATE_TEST_SUITE_P(On, EngineTest, testing::Values("cpu_float32", "cpu_bfloat16", "cuda"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace shunter
