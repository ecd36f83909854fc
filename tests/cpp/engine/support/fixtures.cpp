#include "engine/support/fixtures.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <random>
#include <thread>

#include "base/check.h"
#include "base/deadline.h"
#include "base/numbers.h"

namespace shunter {
namespace {

constexpr Seconds kTimeout{120};
constexpr int kVocabulary = 301;

}  // namespace

std::string json_object(const Members& members) {
  std::string body;
  for (const auto& [key, value] : members) {
    if (!value.empty()) body += text(body.empty() ? "" : ",\n", '"', key, "\": ", value);
  }
  return "{" + body + "}";
}

Members small_config(const Members& changes) {
  Members config = changes;
  config.insert({{"model_type", "\"qwen3_moe\""},
                 {"vocab_size", text(kVocabulary)},
                 {"hidden_size", "144"},
                 {"num_hidden_layers", "2"},
                 {"num_attention_heads", "3"},
                 {"num_key_value_heads", "1"},
                 {"head_dim", "64"},
                 {"hidden_act", "\"silu\""},
                 {"rms_norm_eps", "1e-6"},
                 {"rope_theta", "50000"},
                 {"max_position_embeddings", "1024"},
                 {"num_experts", "4"},
                 {"num_experts_per_tok", "2"},
                 {"moe_intermediate_size", "128"},
                 {"norm_topk_prob", "true"}});
  return config;
}

Members family_config(const std::string& family, bool on_gpu, Members changes) {
  const std::string head = on_gpu ? "128" : "16";
  const Members common{{"model_type", text('"', family, '"')},
                       {"hidden_size", on_gpu ? "256" : "32"},
                       {"moe_intermediate_size", head},
                       {"num_attention_heads", "4"},
                       {"head_dim", on_gpu ? "256" : "16"}};
  Members config;
  if (family == "qwen3_5_moe_text") {
    config = {{"full_attention_interval", "2"},
              {"linear_conv_kernel_dim", "4"},
              {"linear_num_key_heads", "1"},
              {"linear_num_value_heads", "2"},
              {"linear_key_head_dim", head},
              {"linear_value_head_dim", head},
              {"shared_expert_intermediate_size", "64"}};
  } else if (family == "deepseek_v3") {
    config = {{"head_dim", ""},
              {"kv_lora_rank", on_gpu ? "512" : "32"},
              {"qk_rope_head_dim", on_gpu ? "64" : "16"},
              {"qk_nope_head_dim", head},
              {"v_head_dim", head},
              {"first_k_dense_replace", "1"},
              {"intermediate_size", "64"},
              {"n_shared_experts", "2"},
              {"n_group", "1"},
              {"topk_group", "1"},
              {"routed_scaling_factor", "1"}};
  }
  changes.insert(config.begin(), config.end());
  changes.insert(common.begin(), common.end());
  return small_config(changes);
}

Members splittable_config(const Members& changes) {
  Members config = changes;
  config.insert({{"num_hidden_layers", "3"},
                 {"mlp_only_layers", "[1]"},
                 {"intermediate_size", "400"},
                 {"num_attention_heads", "12"},
                 {"num_key_value_heads", "2"},
                 {"num_experts", "10"},
                 {"num_experts_per_tok", "3"}});
  return small_config(config);
}

Tensors small_weights() {
  Tensors tensors;
  std::mt19937 random(1);
  const auto add = [&](const std::string& module, const Shape& shape) {
    std::vector<float> values(shape.elements());
    const float mean = shape.rank() == 1 ? 1 : 0;
    for (float& value : values) value = mean + (static_cast<float>(random() % 15) - 7) / 64;
    tensors[module + ".weight"] = {DType::kBF16, shape, values};
  };
  add("model.embed_tokens", {kVocabulary, 144});
  add("model.norm", {144});
  add("lm_head", {kVocabulary, 144});
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    add(layer + "input_layernorm", {144});
    add(layer + "self_attn.q_proj", {192, 144});
    add(layer + "self_attn.k_proj", {64, 144});
    add(layer + "self_attn.v_proj", {64, 144});
    add(layer + "self_attn.o_proj", {144, 192});
    add(layer + "self_attn.q_norm", {64});
    add(layer + "self_attn.k_norm", {64});
    add(layer + "post_attention_layernorm", {144});
    add(layer + "mlp.gate", {4, 144});
    for (int expert = 0; expert < 4; ++expert) {
      add(text(layer, "mlp.experts.", expert, ".gate_proj"), {128, 144});
      add(text(layer, "mlp.experts.", expert, ".up_proj"), {128, 144});
      add(text(layer, "mlp.experts.", expert, ".down_proj"), {144, 128});
    }
  }
  return tensors;
}

std::string safetensors_bytes(const Tensors& tensors) {
  Members header{{"__metadata__", R"({"format": "pt"})"}};
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    std::string bytes(tensor.shape.elements() * size_of(tensor.dtype), '\0');
    if (!tensor.values.empty())
      convert(tensor.values.data(), DType::kF32, bytes.data(), tensor.dtype, tensor.shape.elements());
    header[name] =
        json_object({{"dtype", text('"', tensor.dtype, '"')},
                     {"shape", text(tensor.shape)},
                     {"data_offsets", text('[', data.size(), ", ", data.size() + bytes.size(), ']')}});
    data += bytes;
  }
  return safetensors_bytes(json_object(header), data);
}

std::string safetensors_bytes(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

ModelFolder::ModelFolder(const Members& config) {
  std::string name = std::filesystem::temp_directory_path() / "shunter-XXXXXX";
  require(mkdtemp(name.data()) != nullptr, "cannot make ", name);
  path_ = name;
  write("config.json", json_object(config));
}

ModelFolder::~ModelFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void ModelFolder::write(const std::string& name, const std::string& bytes) const {
  std::ofstream(path_ / name, std::ios::binary) << bytes;
}

EngineOptions ModelFolder::options(const std::string& load_format) const {
  return {.model = path_,
          .device = "cpu",
          .dtype = "float32",
          .load_format = load_format,
          .max_num_seqs = 12,
          .kv_cache_memory_bytes = 8 << 20,
          .cpu_threads = 1};
}

ReservedPort::ReservedPort() : socket(::socket(AF_INET, SOCK_STREAM, 0)) {
  const int on = 1;
  setsockopt(socket.number(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  EXPECT_EQ(bind(socket.number(), reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(socket.number(), reinterpret_cast<sockaddr*>(&address), &size);
  number = ntohs(address.sin_port);
}

std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const InvalidInput& error) {
    return error.what();
  }
  return "accepted";
}

std::string refusal(const EngineOptions& options) {
  return refusal([&] { const Engine engine(options); });
}

std::vector<int32_t> random_prompt(int length, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<int32_t> prompt(length);
  for (int32_t& token : prompt) token = static_cast<int32_t>(random() % kVocabulary);
  return prompt;
}

std::vector<Request> mixed_requests(int max_tokens) {
  std::vector<Request> requests;
  for (const int length : {130, 1, 63, 64, 65, 150, 17}) {
    const uint64_t seed = requests.size();
    requests.push_back({random_prompt(length, seed % 2), {.max_tokens = max_tokens, .seed = seed}});
  }
  requests[1].sampling.temperature = 0;
  requests[2].sampling.frequency_penalty = 1;
  requests[5].sampling.repetition_penalty = 2;
  requests[6].sampling.logit_bias = {{5, 3}, {9, -100}};
  return requests;
}

void expect_alike(const std::vector<Completion>& actual, const std::vector<Completion>& expected, bool exact,
                  float tolerance) {
  std::vector<float> errors;
  size_t tokens = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    const Completion& found = actual[index];
    const Completion& wanted = expected[index];
    ASSERT_EQ(found.tokens.size(), wanted.tokens.size());
    EXPECT_TRUE(!exact || found.tokens == wanted.tokens) << "request " << index;
    tokens += found.tokens.size();
    for (size_t step = 0; step < found.tokens.size() && found.tokens[step] == wanted.tokens[step]; ++step)
      errors.push_back(std::abs(found.logprobs[step] - wanted.logprobs[step]));
  }
  ASSERT_GE(errors.size(), tokens * 2 / 7);
  std::ranges::sort(errors);
  EXPECT_LT(exact ? errors.back() : errors[errors.size() * 9 / 10], exact ? 1e-4 : tolerance);
}

std::vector<Completion> finish(Engine& engine, const std::vector<RequestId>& ids) {
  std::vector<Completion> completions(ids.size());
  const Deadline deadline(kTimeout);
  while (std::ranges::count(completions, FinishReason::kNone, &Completion::finish) > 0) {
    require(!deadline.passed(), "the requests did not finish");
    for (const Output& output : engine.poll(Seconds(1))) {
      const auto id = std::ranges::find(ids, output.request);
      if (id == ids.end()) continue;
      Completion& completion = completions[id - ids.begin()];
      require(completion.finish == FinishReason::kNone, "request ", *id, " got a token after its last");
      completion.tokens.push_back(output.token);
      completion.logprobs.push_back(output.logprob);
      for (const auto& [token, logprob] : output.top_logprobs) completion.top_tokens.push_back(token);
      completion.finish = output.finish;
      completion.cached_tokens = output.cached_tokens;
    }
  }
  return completions;
}

std::vector<Completion> complete(Engine& engine, std::vector<Request> requests) {
  return finish(engine, engine.submit(std::move(requests)));
}

std::vector<float> fingerprint(const EngineOptions& options) {
  Engine engine(options);
  return complete(engine, {{random_prompt(20, 0), {.max_tokens = 8, .seed = 0}}})[0].logprobs;
}

bool eventually(const std::function<bool()>& condition) {
  for (const Deadline deadline(kTimeout); !condition(); std::this_thread::yield()) {
    if (deadline.passed()) return false;
  }
  return true;
}

}  // namespace shunter
