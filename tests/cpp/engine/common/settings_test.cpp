#include "engine/common/settings.h"

#include <gmock/gmock.h>

#include <cmath>

#include "engine/support/fixtures.h"
#include "engine/worker/memory_plan.h"

namespace shunter {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr int64_t kGibibyte = int64_t{1} << 30;

TEST(Options, NamesTheOneThatIsWrong) {
  const std::vector<std::pair<EngineOptions, std::string>> cases{
      {{.device = "tpu"}, R"(device is "tpu", but must be one of auto, cpu, cuda)"},
      {{.dtype = "float16"}, R"(dtype is "float16")"},
      {{.device = "cuda", .dtype = "float32"}, "dtype float32 runs only on the CPU"},
      {{.load_format = "pt"}, R"(load_format is "pt")"},
      {{.kv_cache_dtype = "fp8_e5m2"}, R"(kv_cache_dtype is "fp8_e5m2", but must be one of auto, fp8)"},
      {{.num_speculative_tokens = 8}, "num_speculative_tokens is 8, but must be from 0 to 7"},
      {{.max_num_batched_tokens = 2, .num_speculative_tokens = 2}, "a token and its 2 drafts must fit"},
      {{.draft_model = "draft"}, "but num_speculative_tokens is 0"},
      {{.num_speculative_tokens = 1, .synthetic_acceptance_rate = 80}, "synthetic_acceptance_rate is 80"},
      {{.dbo_decode_token_threshold = 0}, "dbo_decode_token_threshold is 0"},
      {{.link_delay_seconds = 1}, R"(link_delay_seconds needs the transport "local")"},
      {{.verbs_traffic_class = 256}, "verbs_traffic_class is 256, but must be from 0 to 255"},
      {{.verbs_service_level = 16}, "verbs_service_level is 16, but must be from 0 to 15"},
      {{.verbs_timeout = 0}, "verbs_timeout is 0, but must be from 1 to 31"},
      {{.transport = "efa", .verbs_gid_index = 3}, R"(verbs_gid_index needs the transport "verbs")"},
      {{.max_model_len = -1}, "max_model_len is -1"},
      {{.max_num_seqs = 1'000'000}, "max_num_seqs is 1000000"},
      {{.gpu_memory_utilization = 90}, "gpu_memory_utilization is 90"},
      {{.step_timeout_seconds = NAN}, "step_timeout_seconds is nan"},
      {{.tensor_parallel_size = 0}, "tensor_parallel_size is 0"},
      {{.tensor_parallel_size = 8, .data_parallel_size = 129},
       "data_parallel_size is 129, but must be from 1 to 128"},
      {{.tensor_parallel_size = 4, .data_parallel_size = 3, .ranks_per_node = 2}, "must be one of 4, 12"},
      {{.data_parallel_size = 3, .nnodes = 2}, "2 nodes cannot share 3 ranks"},
      {{.data_parallel_size = 2, .nnodes = 2, .node_rank = 2}, "node_rank is 2, but must be from 0 to 1"},
      {{.distributed_timeout_seconds = 0}, "distributed_timeout_seconds is 0"},
  };
  for (const auto& [options, message] : cases) EXPECT_THAT(refusal(options), HasSubstr(message));
}

TEST(Options, DefaultsFollowTheDeviceAndTheRole) {
  const EngineSettings gpu = resolve_settings({.device = "cuda", .kv_cache_dtype = "fp8_e4m3"});
  EXPECT_EQ(std::pair(gpu.scheduler.max_num_seqs, gpu.scheduler.max_num_batched_tokens),
            std::pair(256, 8192));
  EXPECT_EQ(gpu.model.dtype_name() + " " + gpu.model.kv_cache_dtype_name(), "bfloat16 fp8");
  EXPECT_FALSE(gpu.scheduler.max_model_len || gpu.cache.bytes || gpu.device.cpu_threads);

  const EngineSettings decoder =
      resolve_settings({.device = "cpu", .num_speculative_tokens = 1, .role = EngineRole::kDecode});
  EXPECT_EQ(decoder.scheduler.max_num_batched_tokens, 2 * 64);

  const EngineSettings prefiller =
      resolve_settings({.device = "cpu", .enable_dbo = true, .role = EngineRole::kPrefill});
  EXPECT_TRUE(prefiller.device.enforce_eager && prefiller.parallel.enable_dbo == false);
}

TEST(Options, TheFabricsSettingsReachBothTransports) {
  const EngineSettings settings = resolve_settings({.device = "cpu",
                                                    .enable_multicast = false,
                                                    .stage_gpu_memory = true,
                                                    .enable_dmabuf = false,
                                                    .verbs_gid_index = 3,
                                                    .verbs_traffic_class = 106,
                                                    .verbs_service_level = 5,
                                                    .verbs_pkey_index = 1,
                                                    .verbs_timeout = 20,
                                                    .enable_peer_memory_handoff = false});
  EXPECT_FALSE(settings.parallel.multicast || settings.kv_transfer.peer_memory);
  for (const transfer::Options& options : {settings.parallel.transport, settings.kv_transfer.transport}) {
    EXPECT_TRUE(options.stage_gpu_memory && !options.enable_dmabuf);
    EXPECT_EQ(std::tuple(options.verbs_gid_index, options.verbs_traffic_class, options.verbs_service_level,
                         options.verbs_pkey_index, options.verbs_timeout),
              std::tuple(3, 106, 5, 1, 20));
  }
}

TEST(Requests, ABadOneIsNamedAndNoneBesideItIsQueued) {
  const std::vector<std::pair<Request, std::string>> cases{
      {{}, "the prompt is empty"},
      {{{1, 301}}, "the prompt has token id 301, but the model's ids run from 0 to 300"},
      {{{-1}}, "token id -1"},
      {{random_prompt(1024, 0)}, "the prompt has 1024 tokens, but the maximum context length is 1024"},
      {{{1}, {.max_tokens = 1024}}, "come to 1025"},
      {{{1}, {.max_tokens = INT32_MAX}}, "come to 2147483648"},
      {{{1}, {.max_tokens = 0}}, "max_tokens is 0"},
      {{{1}, {.temperature = NAN}}, "temperature is nan"},
      {{{1}, {.top_k = -2}}, "top_k is -2"},
      {{{1}, {.top_p = 0}}, "top_p is 0"},
      {{{1}, {.min_p = 2}}, "min_p is 2"},
      {{{1}, {.repetition_penalty = 0}}, "repetition_penalty is 0"},
      {{{1}, {.presence_penalty = 3}}, "presence_penalty is 3"},
      {{{1}, {.logit_bias = {{301, 1}}}}, "logit_bias has token id 301"},
      {{{1}, {.logit_bias = {{1, INFINITY}}}}, "logit_bias is inf"},
      {{{1}, {.top_logprobs = 21}}, "is 21, but must be from 0 to 20"},
      {{{1}, {.stop_token_ids = std::vector(1025, 1)}}, "stop_token_ids has 1025 entries"},
  };
  Engine engine(ModelFolder().options("dummy"));
  const Request good{{1}, {.max_tokens = 1}};
  for (const auto& bad : cases) {
    EXPECT_THAT(refusal([&] { engine.submit({good, bad.first}); }), HasSubstr(bad.second));
  }
  complete(engine, {good});
  EXPECT_EQ(engine.stats().prompt_tokens, 1);
}

/// Qwen3-30B-A3B in FP8, which is only ever measured here.
class MemoryPlan : public testing::Test {
 protected:
  [[nodiscard]] Capacity plan(EngineOptions options, int64_t free, int64_t total) const {
    if (options.device == "auto") options.device = "cuda";
    return plan_memory(resolve_settings(options), model, {{free * kGibibyte, total * kGibibyte}});
  }
  [[nodiscard]] std::string refusal_of(const EngineOptions& options, int64_t free, int64_t total) const {
    return refusal([&] { std::ignore = plan(options, free, total); });
  }

  ModelFolder folder{small_config({{"vocab_size", "151936"},
                                   {"hidden_size", "2048"},
                                   {"num_hidden_layers", "48"},
                                   {"num_attention_heads", "32"},
                                   {"num_key_value_heads", "4"},
                                   {"head_dim", "128"},
                                   {"max_position_embeddings", "40960"},
                                   {"num_experts", "128"},
                                   {"num_experts_per_tok", "8"},
                                   {"moe_intermediate_size", "768"},
                                   {"quantization_config", kBlockFp8}})};
  ModelPlan model{{.folder = folder.path(), .random_weights = true}};
};

TEST_F(MemoryPlan, TheCacheTakesWhatTheUtilizationLeaves) {
  EXPECT_EQ(model.page_bytes(), 48 * 2 * 4 * 64 * 128 * 2);
  const Capacity capacity = plan({.gpu_memory_utilization = 0.5}, 139, 140);
  const int64_t unspent = 70 * kGibibyte - model.weight_bytes() - capacity.pages * model.page_bytes();
  EXPECT_THAT(unspent, AllOf(testing::Gt(kGibibyte), testing::Lt(2 * kGibibyte)));
  EXPECT_EQ(capacity.sequence_length, 40960);
  EXPECT_EQ(plan({.device = "cpu"}, 500, 512).pages, 4 * kGibibyte / model.page_bytes());
}

TEST_F(MemoryPlan, TheContextShrinksToTheCacheUnlessItWasAskedFor) {
  const Capacity capacity = plan({}, 32, 80);
  EXPECT_LT(capacity.sequence_length, 40960);
  EXPECT_EQ(capacity.sequence_length, capacity.pages * kPageTokens);
  EXPECT_THAT(refusal_of({.max_model_len = 40960}, 32, 80),
              HasSubstr("3.75 GiB of KV cache for 40960 tokens"));
  EXPECT_THAT(refusal_of({.max_model_len = 40961}, 80, 80), HasSubstr("config.json allows at most 40960"));
  EXPECT_THAT(refusal_of({.max_model_len = 65, .kv_cache_memory_bytes = 7 << 20}, 80, 80),
              HasSubstr("a sequence of 65 tokens needs 12582912"));
}

TEST_F(MemoryPlan, AModelThatDoesNotFitIsRefusedWithTheSizes) {
  EXPECT_THAT(refusal_of({}, 20, 24), AllOf(HasSubstr("does not fit in GPU memory"), HasSubstr("29.0"),
                                            HasSubstr("but 20.00 GiB of 24.00 GiB is free")));
  EXPECT_THAT(refusal_of({.gpu_memory_utilization = 0.25}, 79, 80),
              HasSubstr("gpu_memory_utilization 0.25 allows 20.00 GiB"));
}

}  // namespace
}  // namespace shunter
