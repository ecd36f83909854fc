// Transfers each kind of cache from a prefiller to a decoder, and compares the output with a combined
// engine's.

#include <gmock/gmock.h>

#include <future>

#include "device/device.h"
#include "engine/kv_transfer/fake_router.h"

namespace shunter {
namespace {

using Case = std::tuple<std::string, std::string>;  // The device and the model family.

class KvTransferTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (on_gpu() && !cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
    for (EngineOptions* options : {&prefill, &decode}) {
      options->max_num_seqs = 8;
      if (!on_gpu()) continue;
      options->device = "cuda";
      options->dtype = "bfloat16";
      options->kv_cache_memory_bytes = 64 << 20;
      options->distributed_timeout_seconds = 10;
    }
    prefill.max_num_batched_tokens = 100;
  }

  static bool on_gpu() { return std::get<0>(GetParam()) == "cuda"; }

  static std::vector<Request> workload() {
    std::vector<Request> requests = mixed_requests(10);
    // Two prompts are shorter than the convolution, and one is a token longer than two pages.
    for (const int length : {2, 3, 129})
      requests.push_back({random_prompt(length, 9), {.max_tokens = 10, .seed = 1}});
    return requests;
  }

  [[nodiscard]] std::vector<Completion> on_combined_engine(const std::vector<Request>& requests) const {
    EngineOptions options = folder.options("dummy");
    options.kv_cache_dtype = decode.kv_cache_dtype;
    Engine engine(options);
    return complete(engine, requests);
  }

  void expect_alike_through(Engine& prefiller, Engine& decoder, const std::vector<Request>& requests,
                            const std::vector<Completion>& expected) const {
    const FakeRouter router(prefiller, decoder);
    expect_alike(complete(decoder, requests), expected, !on_gpu(),
                 decode.kv_cache_dtype == "fp8" ? 0.1F : 0.05F);
    EXPECT_TRUE(becomes_idle(prefiller) && becomes_idle(decoder));
  }

  ModelFolder folder{family_config(std::get<1>(GetParam()), on_gpu(),
                                   {{"num_key_value_heads", "2"},
                                    {"n_shared_experts", "4"},
                                    {"linear_num_key_heads", "2"},
                                    {"linear_num_value_heads", "4"}})};
  EngineOptions prefill = with_role(folder.options("dummy"), EngineRole::kPrefill);
  EngineOptions decode = with_role(folder.options("dummy"), EngineRole::kDecode);
};

TEST_P(KvTransferTest, HeadsAreSplitJoinedAndReplicated) {
  const std::vector<Completion> expected = on_combined_engine(workload());
  for (const auto& [from, from_dp, to, to_dp] : {std::array{1, 2, 4, 1}, {4, 1, 1, 2}}) {
    prefill.tensor_parallel_size = from;
    prefill.data_parallel_size = from_dp;
    decode.tensor_parallel_size = to;
    decode.data_parallel_size = to_dp;
    // One process cannot give two engines' ranks separate parts of a GPU.
    if (on_gpu()) prefill.data_parallel_size = decode.data_parallel_size = 1;
    Engine prefiller(prefill);
    Engine decoder(decode);
    expect_alike_through(prefiller, decoder, workload(), expected);
  }
}

TEST_P(KvTransferTest, PeerMemoryReshardsTooAndGivesTheTransportsOutput) {
  decode.tensor_parallel_size = 4;
  prefill.tensor_parallel_size = 2;
  prefill.enable_prefix_caching = decode.enable_prefix_caching = false;
  if (on_gpu())
    decode.tensor_parallel_size = 1;  // One process cannot give two engines separate parts of a GPU.
  // Requests go one at a time, so that even BF16 must give the same bits both ways.
  const auto complete_each = [&] {
    Engine prefiller(prefill);
    Engine decoder(decode);
    const FakeRouter router(prefiller, decoder);
    std::vector<std::vector<float>> logprobs;
    for (const int length : {2, 129, 300})
      logprobs.push_back(
          complete(decoder, {{random_prompt(length, 9), {.max_tokens = 6, .seed = 1}}})[0].logprobs);
    EXPECT_TRUE(becomes_idle(prefiller) && becomes_idle(decoder));
    return logprobs;
  };
  const auto expected = complete_each();
  prefill.enable_peer_memory_handoff = decode.enable_peer_memory_handoff = true;
  testing::internal::CaptureStderr();
  EXPECT_EQ(complete_each(), expected);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::AllOf(testing::HasSubstr("through peer memory"),
                             testing::Not(testing::HasSubstr("over local"))));
}

TEST_P(KvTransferTest, DraftsAreAsGoodAsInOneEngine) {
  prefill.kv_cache_dtype = decode.kv_cache_dtype = "fp8";
  prefill.num_speculative_tokens = 1;  // The two sides' convolution rings then differ in length.
  decode.num_speculative_tokens = 3;
  Engine prefiller(prefill);
  Engine decoder(decode);
  expect_alike_through(prefiller, decoder, workload(), on_combined_engine(workload()));

  const auto first_draft = [](Engine& engine) {
    engine.submit({{random_prompt(140, 5), {.max_tokens = 6, .seed = 0}}});
    std::optional<std::pair<int32_t, float>> draft;
    EXPECT_TRUE(eventually([&] {
      for (const Output& output : engine.poll(Seconds(1))) draft = draft ? draft : output.draft;
      return draft.has_value();
    }));
    return draft.value_or(std::pair{-1, 0.0F});
  };
  EngineOptions both = decode;
  both.role = EngineRole::kBoth;
  Engine combined(both);
  const FakeRouter router(prefiller, decoder);
  const auto [token, logprob] = first_draft(decoder);
  const auto [wanted_token, wanted_logprob] = first_draft(combined);
  ASSERT_TRUE(on_gpu() || token == wanted_token);
  if (token != wanted_token) return;  // BF16 rounding sometimes samples another token.
  EXPECT_NEAR(logprob, wanted_logprob, on_gpu() ? 0.1 : 1e-3);
}

TEST_P(KvTransferTest, CachedPrefixesAreNeitherRecomputedNorResent) {
  Engine prefiller(prefill);
  // The tokens are forced, so rounding cannot change a sample, and all ten log-probabilities are compared.
  std::vector<Request> request{{random_prompt(200, 0), {.max_tokens = 10, .seed = 0}}};
  request[0].sampling.logit_bias = {{7, 100}};
  const std::vector<Completion> expected = on_combined_engine(request);
  const auto bytes_sent_to = [&](Engine& decoder) {
    expect_alike_through(prefiller, decoder, request, expected);
    return next_event(prefiller).bytes;
  };
  Engine decoder(decode);
  const int64_t with_snapshot = bytes_sent_to(decoder);
  const int64_t last_page = bytes_sent_to(decoder);
  decode.enable_prefix_caching = false;
  Engine second(decode);
  const int64_t all = bytes_sent_to(second);
  EXPECT_NEAR(static_cast<double>(all - last_page) / 3 * static_cast<double>(decoder.stats().pages_total),
              static_cast<double>(decode.kv_cache_memory_bytes), static_cast<double>(all));
  // Recurrent state also goes as a snapshot, to a decoder that keeps them and lacks this one.
  if (std::get<1>(GetParam()) == "qwen3_5_moe_text") {
    EXPECT_GT(with_snapshot, all);
  } else {
    EXPECT_EQ(with_snapshot, all);
  }
  EXPECT_EQ(prefiller.stats().cached_prompt_tokens, 2 * 192);
}

TEST_P(KvTransferTest, APreemptedRequestIsPrefilledElsewhereAgain) {
  decode.kv_offloading_size = 0;  // A host tier would restore it instead.
  decode.kv_cache_memory_bytes = decode.kv_cache_memory_bytes * 7 / 2 / Engine(decode).stats().pages_total;
  Engine prefiller(prefill);
  Engine decoder(decode);
  ASSERT_EQ(decoder.stats().pages_total, 3);
  // Two requests are admitted with a page each, and soon both need a second.
  std::vector<Request> requests;
  for (uint64_t seed = 0; seed < 2; ++seed)
    requests.push_back({random_prompt(60, seed), {.max_tokens = 120, .seed = seed}});
  const std::vector<RequestId> ids = decoder.submit(requests);
  for (const HandoffEvent& event : next_events(decoder, 2)) prefiller.fill(event.order);
  const FakeRouter router(prefiller, decoder);
  const std::vector<Completion> completions = finish(decoder, ids);
  if (!on_gpu()) expect_alike(completions, on_combined_engine(requests), true);
  EXPECT_EQ(decoder.stats().generation_tokens, 240);
  EXPECT_EQ(router.forwarded(), decoder.stats().preemptions);
  EXPECT_GT(decoder.stats().preemptions, 0);
}

INSTANTIATE_TEST_SUITE_P(On, KvTransferTest,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("qwen3_moe", "deepseek_v3", "qwen3_5_moe_text")),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

TEST(KvTransferBetweenNodes, DpRanksOnSeveralNodesTransferOverTcp) {
  const ModelFolder folder(family_config("qwen3_5_moe_text", false));
  const std::array<ReservedPort, 2> ports;
  std::vector<std::future<std::unique_ptr<Engine>>> starting;
  for (int index = 0; index < 4; ++index) {
    EngineOptions options =
        with_role(folder.options("dummy"), index < 2 ? EngineRole::kPrefill : EngineRole::kDecode);
    options.transport = "tcp";
    options.nnodes = options.data_parallel_size = 2;
    options.node_rank = index % 2;
    options.master_port = ports.at(index / 2).number;
    starting.push_back(
        std::async(std::launch::async, [options] { return std::make_unique<Engine>(options); }));
  }
  std::vector<std::unique_ptr<Engine>> engines(4);
  for (int index = 0; index < 4; ++index) engines[index] = starting[index].get();
  Engine combined(folder.options("dummy"));
  const FakeRouter router(*engines[0], *engines[2]);
  expect_alike(complete(*engines[2], mixed_requests(4)), complete(combined, mixed_requests(4)), true);
  for (const int leader : {0, 2}) {
    EXPECT_GT(engines[leader]->stats().requests_by_replica[1], 0);
    EXPECT_TRUE(becomes_idle(*engines[leader]));
  }
}

}  // namespace
}  // namespace shunter
