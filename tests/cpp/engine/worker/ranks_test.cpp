#include <gmock/gmock.h>

#include <cmath>
#include <ctime>
#include <numeric>

#include "device/device.h"
#include "engine/support/fixtures.h"
#include "engine/worker/device_placement.h"
#include "engine/worker/worker_pool.h"

namespace shunter {
namespace {

using testing::Each;
using testing::HasSubstr;

// The variable must be set before the driver starts, and an earlier test may start it.
const int kEnoughQueues = setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

class RanksTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (on_gpu() && !cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
  }

  static bool on_gpu() { return GetParam() == "cuda"; }

  static EngineOptions options_for(const ModelFolder& model, int tensor, int data) {
    EngineOptions options = model.options("dummy");
    options.tensor_parallel_size = tensor;
    options.data_parallel_size = data;
    if (!on_gpu()) return options;
    options.device = "cuda";
    options.dtype = "bfloat16";
    options.distributed_timeout_seconds = 10;
    return options;
  }

  static void expect_same_answers(const EngineOptions& options, const std::vector<Completion>& expected) {
    SCOPED_TRACE(testing::Message() << options.tensor_parallel_size << " x " << options.data_parallel_size);
    Engine engine(options);
    expect_alike(complete(engine, mixed_requests(kNewTokens)), expected, !on_gpu());
  }

  static std::vector<Completion> answers_of_one_rank(const ModelFolder& model) {
    Engine engine(model.options("dummy"));
    return complete(engine, mixed_requests(kNewTokens));
  }

  [[nodiscard]] const std::vector<Completion>& reference() const {
    static const std::vector<Completion> completions = answers_of_one_rank(folder);
    return completions;
  }

  static constexpr int kNewTokens = 12;
  ModelFolder folder{splittable_config()};
};

// 4 and 6 outnumber the KV heads. With 4, 6 and 8 ranks the last have too few experts or none.
TEST_P(RanksTest, EveryLayoutGivesTheAnswersOfOneRank) {
  for (const auto& [tensor, data] : {std::pair{2, 1}, {4, 1}, {6, 1}, {1, 2}, {1, 8}, {2, 2}, {4, 2}})
    expect_same_answers(options_for(folder, tensor, data), reference());
}

TEST_P(RanksTest, SoDoNodesThatReachEachOtherOverATransport) {
  for (const int tensor : {1, 2}) {
    EngineOptions options = options_for(folder, tensor, 4 / tensor);
    options.ranks_per_node = 2;
    options.transport = "local";
    options.enforce_eager = tensor == 2;
    expect_same_answers(options, reference());
  }
}

TEST_P(RanksTest, SoDoDpRanksThatPrefillDecodeAndPreemptAtDifferentTimes) {
  EngineOptions options = options_for(folder, 2, 2);
  options.max_num_seqs = 3;
  options.max_num_batched_tokens = 29;
  options.kv_cache_memory_bytes = 3 * (on_gpu() ? 48 : 96) << 10;
  options.enable_prefix_caching = false;
  Engine engine(options);
  ASSERT_EQ(engine.info().kv_cache_tokens, 3 * 64);
  // Each request starts in one page and soon needs a second.
  std::vector<Request> requests;
  for (uint64_t seed = 0; seed < 7; ++seed)
    requests.push_back({random_prompt(55 + static_cast<int>(seed), seed), {.max_tokens = 20, .seed = seed}});
  Engine alone(folder.options("dummy"));
  expect_alike(complete(engine, requests), complete(alone, requests), !on_gpu());
  EXPECT_GT(engine.stats().preemptions, 0);
  EXPECT_TRUE(eventually([&] { return engine.stats().pages_in_use == 0; }));
}

TEST_P(RanksTest, SoDoesAModelWithoutExperts) {
  const ModelFolder dense(splittable_config({{"model_type", "\"qwen3\""}}));
  expect_same_answers(options_for(dense, 2, 2), answers_of_one_rank(dense));
}

// There are enough sequences and few enough experts that a GPU sends decoding tokens in FP8 too.
TEST_P(RanksTest, SoDoFp8Weights) {
  const ModelFolder fp8(splittable_config({{"head_dim", "128"},
                                           {"num_attention_heads", "2"},
                                           {"num_experts", "4"},
                                           {"quantization_config", kBlockFp8}}));
  std::vector<Request> requests;
  for (uint64_t seed = 0; seed < 24; ++seed)
    requests.push_back({random_prompt(3, seed), {.max_tokens = 4, .seed = seed}});
  Engine alone(fp8.options("dummy"));
  const std::vector<Completion> expected = complete(alone, requests);
  for (const auto& [tensor, data] : {std::pair{2, 1}, {1, 2}, {2, 2}}) {
    Engine engine(options_for(fp8, tensor, data));
    expect_alike(complete(engine, requests), expected, !on_gpu(), 0.1);
  }
}

// In an engine's first steps its threads are furthest apart. On a shared GPU that shows any queue that two
// ranks have in common.
TEST_P(RanksTest, RanksThatRunAheadHoldUpNoOne) {
  for (int start = 0; start < (on_gpu() ? 30 : 2); ++start) {
    Engine engine(options_for(folder, 1, 8));
    EXPECT_EQ(complete(engine, {{{1}, {.max_tokens = 4}}})[0].tokens.size(), 4);
  }
}

TEST_P(RanksTest, IdleRanksServeOneRequestAndThenAllSleep) {
  Engine engine(options_for(folder, 1, 5));
  EXPECT_THAT(engine.load().peer_wait_seconds, Each(0));
  complete(engine, {{random_prompt(100, 0), {.max_tokens = 20}}});
  EXPECT_THAT(engine.stats().requests_by_replica, testing::ElementsAre(1, 0, 0, 0, 0));
  const EngineLoad load = engine.load();
  EXPECT_THAT(load.peer_wait_seconds, Each(testing::Gt(0)));
  ASSERT_EQ(load.expert_tokens.size(), 3);
  EXPECT_THAT(load.expert_tokens[1], Each(0));  // The dense layer.
  for (const int layer : {0, 2}) {
    EXPECT_THAT(load.expert_tokens[layer], Each(testing::Gt(0)));
    EXPECT_EQ(std::reduce(load.expert_tokens[layer].begin(), load.expert_tokens[layer].end()), 3 * 119);
  }

  // On a GPU the host tier pins memory in the background, until it is far enough ahead.
  for (int64_t pinned = -1; on_gpu() && pinned != engine.stats().offload.pinned_bytes;) {
    pinned = engine.stats().offload.pinned_bytes;
    EXPECT_TRUE(engine.poll(Seconds(2)).empty());
  }
  const std::clock_t before = std::clock();
  EXPECT_TRUE(engine.poll(Seconds(0.4)).empty());
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);
  EXPECT_EQ(engine.stats().steps, 20);
}

INSTANTIATE_TEST_SUITE_P(On, RanksTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST(Ranks, EveryLayoutCountsTheSameLoadOnEachExpert) {
  const ModelFolder folder(splittable_config());
  const auto load_with = [&](int tensor, int data) {
    EngineOptions options = folder.options("dummy");
    options.tensor_parallel_size = tensor;
    options.data_parallel_size = data;
    Engine engine(options);
    complete(engine, {{random_prompt(30, 0), {.max_tokens = 2, .seed = 0}}});
    return std::pair(engine.load().expert_tokens, engine.stats().experts_touched);
  };
  const auto alone = load_with(1, 1);
  EXPECT_EQ(load_with(4, 1), alone);
  EXPECT_EQ(load_with(2, 3), alone);
}

TEST(Ranks, EachHoldsOnlyItsShareOfTheWeights) {
  const ModelFolder folder(splittable_config({{"vocab_size", "8"}, {"num_experts", "32"}}));
  const auto bytes_with = [&](int tensor, int data) {
    const EngineOptions options{.model = folder.path(),
                                .device = "cpu",
                                .load_format = "dummy",
                                .tensor_parallel_size = tensor,
                                .data_parallel_size = data};
    return static_cast<double>(plan_model(resolve_settings(options), 1)->weight_bytes());
  };
  const double experts = 2 * 32 * 3 * 128 * 144 * 2;
  EXPECT_EQ(bytes_with(1, 1) - bytes_with(1, 4), experts * 3 / 4);
  EXPECT_LT(bytes_with(4, 1), bytes_with(1, 1) * 0.3);
}

TEST(Ranks, ALayoutThatDoesNotFitIsRefusedWithThoseThatDo) {
  const ModelFolder folder(splittable_config());
  EngineOptions options = folder.options("dummy");
  options.tensor_parallel_size = 3;
  EXPECT_EQ(
      refusal(options),
      "tensor_parallel_size is 3, but for this model, with 12 heads, 10 experts and 2 KV heads, it must be "
      "one of 1, 2, 4, 6");
  options.tensor_parallel_size = 4;
  options.data_parallel_size = 3;
  EXPECT_THAT(refusal(options), HasSubstr("12 ranks cannot share 10 experts: with tensor_parallel_size 4, "
                                          "data_parallel_size must be from 1 to 2"));
}

TEST(Ranks, AFailureAtStartUpEndsAllAtOnce) {
  const ModelFolder folder(splittable_config());
  EngineOptions options = folder.options("dummy");
  options.data_parallel_size = 4;
  options.ranks_per_node = 2;
  options.transport = "pigeon";
  EXPECT_THAT(refusal(options), testing::AllOf(testing::StartsWith("rank 0: "), HasSubstr("pigeon")));
}

TEST(Ranks, TakeAGpuEachOrShareThemEvenly) {
  const auto placement = [](int index, int ranks, int gpus) {
    const DevicePlacement found = place_among(index, ranks, gpus);
    return std::tuple(found.gpu.value_or(-1), found.share.part, found.share.parts, found.sharers);
  };
  EXPECT_EQ(placement(3, 4, 8), std::tuple(3, 0, 1, 1));
  EXPECT_EQ(placement(5, 8, 2), std::tuple(1, 1, 4, 4));
  EXPECT_EQ(placement(2, 3, 2), std::tuple(1, 0, 2, 2));
  EXPECT_EQ(placement(2, 3, 0), std::tuple(-1, 0, 1, 3));
}

}  // namespace
}  // namespace shunter
