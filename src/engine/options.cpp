#include "engine/options.h"

#include <algorithm>
#include <initializer_list>

#include "base/check.h"
#include "device/device.h"

namespace shunter {
namespace {

void check_choice(const char* name, const std::string& value, std::initializer_list<const char*> choices) {
  std::string listed;
  for (const char* choice : choices) {
    if (value == choice) return;
    listed += text(listed.empty() ? "" : ", ", choice);
  }
  throw InvalidInput(text(name, " is \"", value, "\", but must be one of ", listed));
}

void check_range(const char* name, int64_t value, int64_t least, int64_t most) {
  require<InvalidInput>(value >= least && value <= most, name, " is ", value, ", but must be from ", least,
                        " to ", most);
}

void check(const EngineOptions& options) {
  check_choice("device", options.device, {"auto", "cpu", "cuda"});
  check_choice("dtype", options.dtype, {"auto", "bfloat16", "float32"});
  check_choice("load_format", options.load_format, {"auto", "safetensors", "dummy"});
  require<InvalidInput>(options.max_model_len == 0 || options.max_model_len >= 2, "max_model_len is ",
                        options.max_model_len, ", but must be at least 2");
  check_range("max_num_seqs", options.max_num_seqs, 0, 4096);
  check_range("max_num_batched_tokens", options.max_num_batched_tokens, 0, 1 << 17);
  check_range("max_waiting_requests", options.max_waiting_requests, 1, 1 << 20);
  check_range("kv_cache_memory_bytes", options.kv_cache_memory_bytes, 0, int64_t{1} << 50);
  check_range("cpu_threads", options.cpu_threads, 0, 1024);
  require<InvalidInput>(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1,
                        "gpu_memory_utilization is ", options.gpu_memory_utilization,
                        ", but must be above 0 and at most 1");
  require<InvalidInput>(options.step_timeout_seconds > 0, "step_timeout_seconds is ",
                        options.step_timeout_seconds, ", but must be above 0");
}

}  // namespace

EngineOptions resolve_options(EngineOptions options) {
  check(options);
  if (options.device == "auto") options.device = cuda_obstacle().empty() ? "cuda" : "cpu";
  if (options.dtype == "auto") options.dtype = "bfloat16";
  const bool on_gpu = options.device == "cuda";
  require<InvalidInput>(!on_gpu || options.dtype == "bfloat16", "dtype ", options.dtype,
                        " runs only on the CPU: choose device cpu, or dtype bfloat16");

  // Decoding sequences wait for the prompts in their step, and a CPU takes seconds over a few hundred tokens.
  if (options.max_num_seqs == 0) options.max_num_seqs = on_gpu ? 256 : 64;
  if (options.max_num_batched_tokens == 0) {
    options.max_num_batched_tokens = std::max(options.max_num_seqs, on_gpu ? 8192 : 512);
  }
  options.max_num_seqs = std::min(options.max_num_seqs, options.max_num_batched_tokens);
  return options;
}

}  // namespace shunter
