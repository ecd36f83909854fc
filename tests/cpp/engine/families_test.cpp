// Each kind of cache under drafts, micro-batches and every schedule, against one request at a time.

#include <gmock/gmock.h>

#include "base/check.h"
#include "device/device.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

using Case = std::tuple<std::string, std::string>;  // A device and a family.

class FamilyTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (!on_gpu()) return;
    if (!cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
    options.device = "cuda";
    options.dtype = "bfloat16";
    options.max_num_seqs = 8;
    options.kv_cache_memory_bytes = 64 << 20;
    options.distributed_timeout_seconds = 10;
  }

  static bool on_gpu() { return std::get<0>(GetParam()) == "cuda"; }
  static std::vector<Request> workload() { return mixed_requests(24); }

  /// The reference prefills in one piece, without drafts, in float32 on the CPU.
  [[nodiscard]] const std::vector<Completion>& reference() const {
    static std::map<std::pair<Case, std::string>, std::vector<Completion>> known;
    std::vector<Completion>& completions = known[{GetParam(), options.kv_cache_dtype}];
    if (!completions.empty()) return completions;
    EngineOptions alone = folder.options("dummy");
    alone.kv_cache_dtype = options.kv_cache_dtype;
    alone.max_num_seqs = 1;
    alone.enable_prefix_caching = false;
    Engine engine(alone);
    return completions = complete(engine, workload());
  }

  std::vector<Completion> expect_reference(Engine& engine) const {
    std::vector<Completion> completions = complete(engine, workload());
    expect_alike(completions, reference(), !on_gpu(), options.kv_cache_dtype == "fp8" ? 0.1F : 0.05F);
    return completions;
  }

  ModelFolder folder{family_config(std::get<1>(GetParam()), on_gpu())};
  EngineOptions options = folder.options("dummy");
};

// Shared noise makes even a random MTP layer right now and then.
TEST_P(FamilyTest, DraftsAreAcceptedAndRejectedAndChangeNothing) {
  for (const int drafts : {1, 3}) {
    options.num_speculative_tokens = drafts;
    Engine engine(options);
    expect_reference(engine);
    const EngineStats stats = engine.stats();
    EXPECT_THAT(stats.accepted_by_position, testing::SizeIs(drafts));
    EXPECT_GT(stats.accepted_by_position.front(), stats.drafts / 10);
    EXPECT_LT(stats.accepted_by_position.front(), stats.drafts * 9 / 10);
    EXPECT_EQ(stats.generation_tokens, 7 * 24);
  }
}

TEST_P(FamilyTest, ChunkingAndPrefixReuseChangeNothing) {
  options.max_num_batched_tokens = 45;
  for (const int drafts : {0, 2}) {
    options.num_speculative_tokens = drafts;
    Engine engine(options);
    expect_reference(engine);
    EXPECT_EQ(expect_reference(engine)[0].cached_tokens, 128);
  }
}

TEST_P(FamilyTest, PreemptionChangesNothing) {
  for (const int drafts : {0, 1}) {
    options.num_speculative_tokens = drafts;
    options.kv_cache_memory_bytes = 16 << 20;
    options.kv_cache_memory_bytes =
        options.kv_cache_memory_bytes * 7 / 2 / Engine(options).stats().pages_total;
    Engine engine(options);
    ASSERT_EQ(engine.stats().pages_total, 3);
    // Each request starts in one page and soon needs a second.
    std::vector<Request> requests;
    for (uint64_t seed = 0; seed < 5; ++seed)
      requests.push_back(
          {random_prompt(55 + static_cast<int>(seed), seed), {.max_tokens = 20, .seed = seed}});
    Engine alone(folder.options("dummy"));
    expect_alike(complete(engine, requests), complete(alone, requests), !on_gpu(), 0.05F);
    EXPECT_GT(engine.stats().preemptions, 0);
  }
}

TEST_P(FamilyTest, DraftsChangeNothingOverSeveralRanks) {
  options.num_speculative_tokens = 2;
  for (const auto& [tensor, data] : {std::pair{2, 1}, {1, 2}, {2, 2}}) {
    options.tensor_parallel_size = tensor;
    options.data_parallel_size = data;
    Engine engine(options);
    expect_reference(engine);
  }
}

// DP ranks run out of requests at different times, and one with a single row or none must still alternate.
TEST_P(FamilyTest, MicroBatchesChangeNothing) {
  options.data_parallel_size = 2;
  options.transport = "local";
  options.dbo_decode_token_threshold = 1;
  for (const int drafts : {0, 1}) {
    options.num_speculative_tokens = drafts;
    options.tensor_parallel_size = options.ranks_per_node = 1 + drafts;
    Engine engine(options);
    ASSERT_EQ(engine.info().dbo_decode_token_threshold, 1);
    expect_reference(engine);
  }
}

TEST_P(FamilyTest, AnFp8CacheHoldsMoreAndIsTheSameUnderAnySchedule) {
  options.kv_cache_memory_bytes = 16 << 20;
  options.num_speculative_tokens = 1;
  options.max_num_batched_tokens = 45;
  const int64_t plain_tokens = Engine(options).info().kv_cache_tokens;
  options.kv_cache_dtype = "fp8";
  Engine engine(options);
  EXPECT_GT(engine.info().kv_cache_tokens, plain_tokens * 7 / 4);
  expect_reference(engine);
}

TEST_P(FamilyTest, ASyntheticRateIsWhatGetsAccepted) {
  options.num_speculative_tokens = 1;
  options.synthetic_acceptance_rate = 0.8;
  Engine engine(options);
  complete(engine, {{{1}, {.max_tokens = 400, .temperature = 0, .seed = 0}}});
  const EngineStats stats = engine.stats();
  EXPECT_NEAR(static_cast<double>(stats.accepted_by_position[0]) / static_cast<double>(stats.drafts), 0.8,
              0.08);
}

INSTANTIATE_TEST_SUITE_P(On, FamilyTest,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("qwen3_moe", "deepseek_v3", "qwen3_5_moe_text")),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

}  // namespace
}  // namespace shunter
