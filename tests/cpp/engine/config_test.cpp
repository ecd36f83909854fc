#include "checkpoint/config.h"

#include <gmock/gmock.h>

#include "fixtures.h"

namespace shunter {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

std::vector<float> fingerprint_with(const Members& changes) {
  return fingerprint(ModelFolder(small_config(changes)).options("dummy"));
}

Rope rope_with(const std::string& scaling) {
  return read_rope(Json::parse(json_object(small_config({{"rope_scaling", scaling}})), "config.json"), 16,
                   {});
}

TEST(Config, EitherSpellingGivesTheSameOutput) {
  const auto published = fingerprint_with({{"rope_scaling", R"({"type": "linear", "factor": 2})"}});
  const auto resaved =
      fingerprint_with({{"rope_theta", ""},
                        {"rope_parameters", R"({"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4})"},
                        {"num_experts", ""},
                        {"num_local_experts", "4"}});
  EXPECT_EQ(published, resaved);
  EXPECT_NE(published, fingerprint_with({}));
  EXPECT_NE(fingerprint_with({{"rope_theta", "10000"}}), fingerprint_with({}));
}

TEST(Config, ReadsAFileSavedOnWindows) {
  const ModelFolder folder;
  std::string saved = "\xEF\xBB\xBF";
  for (const char letter : json_object(small_config()) + "\n")
    saved += letter == '\n' ? "\r\n" : text(letter);
  folder.write("config.json", saved);
  EXPECT_EQ(fingerprint(folder.options("dummy")), fingerprint_with({}));
}

TEST(Config, NamesTheKeyAndTheValueThatItRefuses) {
  const std::vector<std::pair<Members, std::string>> cases{
      {{{"rope_theta", ""}},
       "rope_theta or rope_parameters.rope_theta or rope_scaling.rope_theta is missing"},
      {{{"rope_parameters", R"({"rope_theta": 1e4})"}},
       "rope_theta is 50000, but rope_parameters.rope_theta is 10000.0"},
      {{{"rope_scaling", R"({"rope_type": "longrope"})"}}, R"(rope_scaling.rope_type is "longrope")"},
      {{{"rope_scaling", R"({"factor": 4})"}}, "is missing, but must be a string"},
      {{{"rope_scaling", R"({"rope_type": "yarn"})"}}, "rope_scaling.factor is missing"},
      {{{"rope_scaling", "4"}}, "rope_scaling is 4, but must be an object"},
      {{{"rope_parameters", R"({"full_attention": {"rope_theta": 1e4}})"}},
       "rope_parameters.full_attention is"},
      {{{"partial_rotary_factor", "0.5"}}, "partial_rotary_factor is 0.5"},
      {{{"num_experts", ""}}, "num_experts or num_local_experts or n_routed_experts is missing"},
      {{{"num_local_experts", "8"}}, "num_experts is 4, but num_local_experts is 8"},
      {{{"num_experts_per_tok", "5"}}, "num_experts_per_tok is 5, but must be a whole number from 1 to 4"},
      {{{"norm_topk_prob", ""}}, "norm_topk_prob is missing"},
      {{{"dtype", R"("float16")"}, {"torch_dtype", R"("float32")"}}, R"(but torch_dtype is "float32")"},
      {{{"dtype", R"("int8")"}}, R"(dtype is "int8")"},
      {{{"model_type", R"("gpt2")"}},
       R"(model_type is "gpt2", but Shunter supports only deepseek_v3, granitemoe)"},
      {{{"attention_bias", "true"}}, "attention_bias is true"},
      {{{"use_sliding_window", "true"}}, "use_sliding_window is true"},
      {{{"layer_types", R"(["full_attention", "sliding_attention"])"}},
       R"(layer_types[1] is "sliding_attention")"},
      {{{"hidden_act", R"("gelu")"}}, R"(hidden_act is "gelu")"},
      {{{"quantization_config", R"({"quant_method": "awq"})"}}, R"(quant_method is "awq")"},
      {{{"quantization_config", R"({"quant_method": "fp8"})"}}, "weight_block_size is missing"},
      {{{"quantization_config", R"({"quant_method": "fp8", "weight_block_size": [1, 32]})"}}, "is [1,32]"},
      {{{"hidden_size", "150"}}, "hidden_size is 150, but must be a multiple of 16"},
      {{{"hidden_size", R"("144")"}}, R"(hidden_size is "144", but must be a whole number)"},
      {{{"num_hidden_layers", "1e12"}}, "from 1 to 512"},
      {{{"vocab_size", "-1"}}, "vocab_size is -1"},
      {{{"num_attention_heads", "0"}}, "num_attention_heads is 0"},
      {{{"num_key_value_heads", "2"}}, "must divide num_attention_heads, which is 3"},
      {{{"head_dim", "33"}}, "head_dim is 33"},
      {{{"rms_norm_eps", "null"}}, "rms_norm_eps is missing"},
      {{{"mlp_only_layers", "[0]"}}, "intermediate_size is missing"},
  };
  for (const auto& [changes, message] : cases) {
    EXPECT_THAT(refusal(ModelFolder(small_config(changes)).options("dummy")),
                testing::AllOf(testing::StartsWith("config.json: "), HasSubstr(message)));
  }
}

TEST(Config, RefusesAFileThatIsNotAConfig) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "config.json is empty"},
      {"{\n\"a\": 1,\n}", "config.json is not valid JSON: parse error at line 3"},
      {"[]", "config.json holds a JSON array"},
      {R"({"vocab_size": 1, "vocab_size": 2})", "config.json: vocab_size appears twice"},
      {std::string(100'000, '['), "nested more than 32 levels"},
      {std::string((16 << 20) + 1, ' '), "config.json has 16777217 bytes, but the limit is 16777216"},
  };
  const ModelFolder folder;
  for (const auto& [contents, message] : cases) {
    folder.write("config.json", contents);
    EXPECT_THAT(refusal(folder.options("dummy")), HasSubstr(message));
  }
  std::filesystem::remove(folder.path() / "config.json");
  EXPECT_THAT(refusal(folder.options()), HasSubstr("config.json: No such file"));
  EXPECT_THAT(refusal({.model = folder.path() / "absent"}), HasSubstr("is not a folder"));
}

// The expected frequencies are those of transformers 5.17, as shares of the unscaled ones.
std::vector<float> slowdown_of(const Rope& rope) {
  std::vector<float> shares = rope_with("").frequencies;
  for (size_t channel = 0; channel < shares.size(); ++channel) {
    shares[channel] = rope.frequencies[channel] / shares[channel];
  }
  return shares;
}

TEST(Rope, ScalesLikeLlama3) {
  const Rope rope = rope_with(R"({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                                  "high_freq_factor": 4, "original_max_position_embeddings": 256})");
  const std::vector<float> expected{1, 1, 0.628036F, 0.125F, 0.125F, 0.125F, 0.125F, 0.125F};
  EXPECT_THAT(slowdown_of(rope), Pointwise(FloatNear(1e-5F), expected));
  EXPECT_EQ(rope.scale, 1);
}

TEST(Rope, ScalesByYarn) {
  const Rope rope =
      rope_with(R"({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024})");
  const std::vector<float> expected{1, 1, 0.75F, 0.5F, 0.25F, 0.25F, 0.25F, 0.25F};
  EXPECT_THAT(slowdown_of(rope), Pointwise(FloatNear(1e-5F), expected));
  EXPECT_NEAR(rope.scale, 1.138629, 1e-5);
  EXPECT_EQ(rope.max_positions, 4096);
}

}  // namespace
}  // namespace shunter
