#include "checkpoint/config.h"

#include <gmock/gmock.h>

#include "engine/support/fixtures.h"
#include "model/model.h"

namespace shunter {
namespace {

using testing::ElementsAre;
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
       R"(model_type is "gpt2", but Shunter supports only deepseek_v3, deepseek_v32)"},
      {{{"attention_bias", "true"}}, "attention_bias is true"},
      {{{"use_sliding_window", "true"}}, "use_sliding_window is true"},
      {{{"layer_types", R"(["full_attention", "sliding_attention"])"}},
       R"(layer_types[1] is "sliding_attention")"},
      {{{"is_causal", "false"}}, "is_causal is false"},
      {{{"dual_chunk_attention_config", R"({"chunk_size": 32})"}}, "dual_chunk_attention_config is {"},
      {{{"attention_chunk_size", "64"}}, "attention_chunk_size is 64"},
      {{{"final_logit_softcapping", "30"}}, "final_logit_softcapping is 30"},
      {{{"per_layer_config", R"({"1": {"rms_norm_eps": 0.1}})"}}, "per_layer_config is {"},
      {{{"logit_scale", "0.5"}}, "logit_scale is 0.5"},
      {{{"model_type", R"("llama")"}, {"sliding_window", "64"}}, "sliding_window is 64"},
      {{{"rope_scaling", R"({"type": "yarn", "factor": 4, "extrapolation_factor": 2})"}},
       "rope_scaling.extrapolation_factor is 2"},
      {{{"rope_scaling", R"({"type": "yarn", "factor": 4, "attn_factor": 2, "attention_factor": 1})"}},
       "rope_scaling.attn_factor is 2"},
      {family_config("qwen3_5_moe_text", false, {{"output_gate_type", R"("sigmoid")"}}),
       R"(output_gate_type is "sigmoid")"},
      {family_config("qwen3_5_moe_text", false, {{"norm_topk_prob", "false"}}), "norm_topk_prob is false"},
      {{{"text_config", R"({"is_causal": false})"}}, "text_config.is_causal is false"},
      {{{"text_config", R"({"quantization_config": {"quant_method": "awq"}})"}},
       R"(text_config.quantization_config.quant_method is "awq")"},
      {{{"hidden_act", R"("gelu")"}}, R"(hidden_act is "gelu")"},
      {{{"quantization_config", R"({"quant_method": "awq"})"}}, R"(quant_method is "awq")"},
      {{{"quantization_config", R"({"quant_method": "fp8", "fmt": "e5m2"})"}}, R"(fmt is "e5m2")"},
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

TEST(Config, LogsUnknownKeysOnceAndAsText) {
  const Members inner = family_config("qwen3_5_moe_text", false,
                                      {{"twice", "1"},
                                       {"temperature", "0.5"},
                                       {"rope_parameters", R"({"mrope_section": [1, 1, 0], "wobble": 2})"}});
  const ModelFolder folder({{"model_type", R"("qwen3_5_moe")"},
                            {"text_config", json_object(inner)},
                            {"twice", "1"},
                            {"unset", "null"},
                            {R"(a\nshunter: \u001b)", R"({"inside": 1})"}});
  folder.write("hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4", "smooth": true}})");
  EngineOptions options = folder.options("dummy");
  options.data_parallel_size = 2;
  testing::internal::CaptureStderr();
  const std::string outcome = refusal(options);
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "shunter: config.json: ignoring unknown keys: a\\nshunter: \\u001b, text_config.temperature, "
            "text_config.twice, text_config.rope_parameters.wobble\n"
            "shunter: hf_quant_config.json: ignoring unknown keys: quantization.smooth\n");
  EXPECT_EQ(outcome, "accepted");
}

TEST(Config, LogsAnMscaleThatIsNotApplied) {
  const auto warnings_with = [](const std::string& keys) {
    const ModelFolder folder(
        small_config({{"rope_scaling", R"({"type": "yarn", "factor": 4, )" + keys + "}"}}));
    return ModelPlan({.folder = folder.path(), .random_weights = true}).files()->unknown_key_warnings();
  };
  EXPECT_THAT(warnings_with(R"("mscale": 0.7)"), ElementsAre(HasSubstr("rope_scaling.mscale")));
  EXPECT_THAT(warnings_with(R"("mscale": 0.7, "mscale_all_dim": 1)"), ElementsAre());
}

TEST(Config, ANullSwitchIsOffAsInTransformers) {
  const Json json = Json::parse(R"({"null": null, "on": true, "off": false})", "config.json");
  EXPECT_TRUE(json.true_by_default("on") && json.true_by_default("missing"));
  EXPECT_FALSE(json.true_by_default("off") || json.true_by_default("null"));
  const ModelFolder folder(family_config("deepseek_v3", false, {{"rope_interleave", "null"}}));
  EXPECT_THAT([&] { ModelPlan({.folder = folder.path(), .random_weights = true}); },
              testing::ThrowsMessage<InvalidInput>(HasSubstr("rope_interleave")));
}

TEST(Config, ADenseQwen35MayListItsDenseLayers) {
  const ModelFolder folder(family_config(
      "qwen3_5_moe_text", false,
      {{"model_type", R"("qwen3_5_text")"}, {"intermediate_size", "64"}, {"mlp_only_layers", "[]"}}));
  const ModelPlan plan({.folder = folder.path(), .random_weights = true});
  EXPECT_THAT(plan.files()->unknown_key_warnings(),
              testing::Each(testing::Not(HasSubstr("mlp_only_layers"))));
}

/// One of compressed-tensors' `config_groups`. With `input_bits` of 0 it is for weights only.
std::string config_group(const std::string& format, int input_bits) {
  const auto numbers = [&](int bits) {
    return json_object(
        {{"type", R"("float")"}, {"num_bits", text(bits)}, {"group_size", format == "nvfp4" ? "16" : "32"}});
  };
  return json_object({{"format", text('"', format, format == "mxfp8" ? "" : "-pack", "-quantized\"")},
                      {"weights", numbers(format == "mxfp8" ? 8 : 4)},
                      {"input_activations", input_bits > 0 ? numbers(input_bits) : "null"}});
}

std::string compressed_tensors(const Members& groups) {
  return json_object({{"quant_method", R"("compressed-tensors")"}, {"config_groups", json_object(groups)}});
}

TEST(Config, ActivationsAreQuantisedOnlyIfDeclared) {
  struct Case {
    std::string declaration;
    bool weight_only;
    std::string modelopt_file;
    Format quantization = Format::kPlain;
  };
  const std::string w4a4 = R"({"quant_algo": "NVFP4"})";
  const std::string w4a16 = R"({"quant_algo": "W4A16_NVFP4"})";
  const std::vector<Case> cases{
      {compressed_tensors({{"a", config_group("nvfp4", 4)}}), false},
      {compressed_tensors({{"a", config_group("mxfp4", 4)}}), false},
      {compressed_tensors({{"a", config_group("mxfp8", 8)}}), false},
      {compressed_tensors({{"a", config_group("nvfp4", 0)}}), true},
      {compressed_tensors({{"a", config_group("mxfp4", 8)}}), true},
      {compressed_tensors({{"a", config_group("mxfp8", 0)}}), true},
      {compressed_tensors({{"a", config_group("nvfp4", 0)}, {"b", config_group("nvfp4", 4)}}), true},
      {R"({"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"})", true},
      {w4a4, false},
      {w4a16, true},
      {"", false, w4a4},
      {"", true, w4a16},
      {w4a4, true, w4a16},
      {kBlockFp8, false},
      {"", true, "", Format::kNvFp4},
      {kBlockFp8, false, "", Format::kMxFp8},
      {compressed_tensors({{"a", config_group("mxfp8", 0)}}), true, "", Format::kMxFp8},
      {w4a4, false, "", Format::kNvFp4},
  };
  for (const auto& [declaration, weight_only, modelopt_file, quantization] : cases) {
    SCOPED_TRACE(text(declaration, " and ", modelopt_file));
    const ModelFolder folder(small_config({{"hidden_size", "128"}, {"quantization_config", declaration}}));
    if (!modelopt_file.empty())
      folder.write("hf_quant_config.json", json_object({{"quantization", modelopt_file}}));
    const ModelPlan plan({.folder = folder.path(), .random_weights = true, .quantization = quantization});
    EXPECT_EQ(plan.expert_weights().front().weight_only, weight_only);
    EXPECT_THAT(plan.files()->unknown_key_warnings(), ElementsAre());
  }
}

TEST(Config, StoredWeightsFollowTheDeclarationToo) {
  const std::string name = "model.layers.0.self_attn.o_proj.weight";
  Tensors tensors = small_weights();
  tensors.at(name).dtype = DType::kFP8;
  tensors[name + "_scale"] = {DType::kU8, {144, 6}};
  for (const int input_bits : {0, 8}) {
    const std::string declaration = compressed_tensors({{"a", config_group("mxfp8", input_bits)}});
    const ModelFolder folder(small_config({{"quantization_config", declaration}}));
    folder.write("model.safetensors", safetensors_bytes(tensors));
    EXPECT_EQ(ModelPlan({.folder = folder.path()}).first_weight_only().has_value(), input_bits == 0);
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

TEST(Rope, MscaleAllDimSharpensScoresUnderAnyScaling) {
  EXPECT_NEAR(rope_with(R"({"rope_type": "linear", "factor": 4, "mscale_all_dim": 1})").score_scale, 1.296477,
              1e-5);
}

TEST(Rope, AttnFactorMultipliesYarnsAmplitude) {
  EXPECT_NEAR(rope_with(R"({"rope_type": "yarn", "factor": 4, "attn_factor": 0.5})").scale, 1.138629 / 2,
              1e-5);
}

}  // namespace
}  // namespace shunter
