#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "base/tensor.h"
#include "shunter/engine.h"

namespace shunter {

/// The members of a JSON object, each as JSON text. An empty text leaves its member out.
using Members = std::map<std::string, std::string>;

std::string json_object(const Members& members);

/// The config of a small Qwen3-MoE that both back ends can run, with `changes`.
Members small_config(const Members& changes = {});

/// The same with 12 heads, 2 KV heads, 10 experts, and a dense layer between two sparse ones.
Members splittable_config(const Members& changes = {});

/// A small model of the family. The CPU takes narrower heads, which keeps the sanitizers quick.
Members family_config(const std::string& family, bool on_gpu, Members changes = {});

inline constexpr const char* kBlockFp8 = R"({"quant_method": "fp8", "weight_block_size": [128, 128]})";

struct TestTensor {
  DType dtype;
  Shape shape;
  std::vector<float> values;  // If there are none, every byte is 0.
};

using Tensors = std::map<std::string, TestTensor>;

/// Weights for `small_config`. Every format holds their values exactly.
Tensors small_weights();
std::string safetensors_bytes(const Tensors& tensors);
std::string safetensors_bytes(const std::string& header, const std::string& data);

/// A temporary folder with a config.json.
class ModelFolder {
 public:
  explicit ModelFolder(const Members& config = small_config());
  ~ModelFolder();
  ModelFolder(const ModelFolder&) = delete;
  ModelFolder& operator=(const ModelFolder&) = delete;

  void write(const std::string& name, const std::string& bytes) const;
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The options run the model in float32 on the CPU.
  [[nodiscard]] EngineOptions options(const std::string& load_format = "auto") const;

 private:
  std::filesystem::path path_;
};

/// A loopback port that is bound but not listened on. It is not given out again, and node 0 can still have
/// it.
struct ReservedPort {
  ReservedPort();

  Descriptor socket;
  int number = 0;
};

/// The message of the InvalidInput that `action` throws, or "accepted".
std::string refusal(const std::function<void()>& action);
std::string refusal(const EngineOptions& options);

struct Completion {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<int32_t> top_tokens;  // It joins the top tokens of all positions.
  FinishReason finish = FinishReason::kNone;
  int cached_tokens = 0;
};

std::vector<int32_t> random_prompt(int length, uint64_t seed);
/// Requests of every kind of length, which start alike and sample in different ways.
std::vector<Request> mixed_requests(int max_tokens);
/// If `exact`, the tokens must be the same. BF16 now and then draws another, after which the texts differ, so
/// it must give close log-probabilities up to there, and must stay with `expected` much of the way.
void expect_alike(const std::vector<Completion>& actual, const std::vector<Completion>& expected, bool exact,
                  float tolerance = 0.03F);
/// Polls until all of `ids` have finished, and drops the output of other requests.
std::vector<Completion> finish(Engine& engine, const std::vector<RequestId>& ids);
std::vector<Completion> complete(Engine& engine, std::vector<Request> requests);
/// Log-probabilities along a fixed request, which tell whether two engines hold the same model.
std::vector<float> fingerprint(const EngineOptions& options);
/// Whether `condition` comes true within a generous time.
bool eventually(const std::function<bool()>& condition);

}  // namespace shunter
