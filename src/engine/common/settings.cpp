#include "engine/common/settings.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

#include "base/check.h"
#include "device/device_choice.h"
#include "ops/batch.h"
#include "shunter/group.h"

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

void check_timeout(const char* name, double seconds) {
  require<InvalidInput>(seconds > 0, name, " is ", seconds, ", but must be above 0");
}

void check(const EngineOptions& options) {
  check_choice("device", options.device, {"auto", "cpu", "cuda"});
  check_choice("dtype", options.dtype, {"auto", "bfloat16", "float32"});
  check_choice("kv_cache_dtype", options.kv_cache_dtype, {"auto", "fp8", "fp8_e4m3"});
  if (!options.quantization.empty())
    check_choice("quantization", options.quantization, {"fp8", "mxfp8", "mxfp4", "nvfp4"});
  check_choice("load_format", options.load_format, {"auto", "safetensors", "dummy"});
  require<InvalidInput>(options.max_model_len == 0 || options.max_model_len >= 2, "max_model_len is ",
                        options.max_model_len, ", but must be at least 2");
  check_range("max_num_seqs", options.max_num_seqs, 0, 4096);
  check_range("max_num_batched_tokens", options.max_num_batched_tokens, 0, 1 << 17);
  check_range("max_waiting_requests", options.max_waiting_requests, 1, 1 << 20);
  check_range("kv_cache_memory_bytes", options.kv_cache_memory_bytes, 0, int64_t{1} << 50);
  check_range("cpu_threads", options.cpu_threads, 0, 1024);
  check_range("max_prompt_logits", options.max_prompt_logits, 0, 1 << 17);
  require<InvalidInput>(
      options.max_prompt_logits == 0 || (options.nnodes == 1 && options.role == EngineRole::kBoth),
      "max_prompt_logits needs an engine that is one process, and has no role");
  require<InvalidInput>(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1,
                        "gpu_memory_utilization is ", options.gpu_memory_utilization,
                        ", but must be above 0 and at most 1");
  check_timeout("step_timeout_seconds", options.step_timeout_seconds);
  check_timeout("prefill_timeout_seconds", options.prefill_timeout_seconds);
}

void check_speculation(const EngineOptions& options) {
  const int drafts = options.num_speculative_tokens;
  check_range("num_speculative_tokens", drafts, 0, kMaxDrafts);
  require<InvalidInput>(options.max_num_batched_tokens == 0 || options.max_num_batched_tokens > drafts,
                        "max_num_batched_tokens is ", options.max_num_batched_tokens,
                        ", but a token and its ", drafts, " drafts must fit in a step");
  require<InvalidInput>(drafts > 0 || (options.draft_model.empty() && !options.synthetic_acceptance_rate),
                        "a draft model or an acceptance rate is given, but num_speculative_tokens is 0");
  const double rate = options.synthetic_acceptance_rate.value_or(0);
  require<InvalidInput>(rate >= 0 && rate <= 1, "synthetic_acceptance_rate is ", rate,
                        ", but must be from 0 to 1");
}

void check_ranks(const EngineOptions& options) {
  check_range("dbo_decode_token_threshold", options.dbo_decode_token_threshold, 1, 1 << 17);
  require<InvalidInput>(options.link_delay_seconds == 0 || options.transport == "local",
                        "link_delay_seconds needs the transport \"local\", but that is \"", options.transport,
                        "\"");
  check_range("tensor_parallel_size", options.tensor_parallel_size, 1, comm::kMaxRanks);
  check_range("data_parallel_size", options.data_parallel_size, 1,
              comm::kMaxRanks / options.tensor_parallel_size);
  const int ranks = options.tensor_parallel_size * options.data_parallel_size;
  check_range("nnodes", options.nnodes, 1, comm::kMaxRanks);
  check_range("node_rank", options.node_rank, 0, options.nnodes - 1);
  check_range("master_port", options.master_port, 1, 65535);
  require<InvalidInput>(ranks % options.nnodes == 0, options.nnodes, " nodes cannot share ", ranks,
                        ranks == 1 ? " rank" : " ranks",
                        ": tensor_parallel_size x data_parallel_size must be a multiple of ", options.nnodes,
                        ", or nnodes must be 1 for servers that run apart");

  std::string sizes;
  bool fits = options.ranks_per_node == 0;
  for (int size = options.tensor_parallel_size; size <= ranks; size += options.tensor_parallel_size) {
    if (ranks % size != 0) continue;
    sizes += text(sizes.empty() ? "" : ", ", size);
    fits = fits || size == options.ranks_per_node;
  }
  require<InvalidInput>(fits, "ranks_per_node is ", options.ranks_per_node, ", but must be one of ", sizes,
                        ": it must divide the ", ranks, " ranks, and the ", options.tensor_parallel_size,
                        " of a tensor-parallel group must share peer memory");
  check_timeout("distributed_timeout_seconds", options.distributed_timeout_seconds);
  check_timeout("startup_timeout_seconds", options.startup_timeout_seconds);
}

/// A rank's buffers must hold every replica's tokens, since all could choose its experts.
int default_step_tokens(const EngineOptions& options) {
  if (options.role == EngineRole::kDecode) return 0;  // Its steps hold no prompts.
  if (options.device == "cpu") return 512;
  return std::clamp(16384 / options.data_parallel_size, 512, 8192);
}

}  // namespace

EngineOptions resolve_options(EngineOptions options) {
  check(options);
  check_speculation(options);
  check_ranks(options);
  // Ranks that share a GPU wait for each other's kernels, so their streams must not share a hardware queue.
  // The driver reads this when it starts.
  if (options.tensor_parallel_size * options.data_parallel_size > 1)
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  options.device = choose_device(options.device);
  if (options.dtype == "auto") options.dtype = "bfloat16";
  options.kv_cache_dtype = options.kv_cache_dtype == "auto" ? options.dtype : "fp8";
  const bool on_gpu = options.device == "cuda";
  require<InvalidInput>(!on_gpu || options.dtype == "bfloat16", "dtype ", options.dtype,
                        " runs only on the CPU: choose device cpu, or dtype bfloat16");

  if (options.role == EngineRole::kPrefill) {  // Graphs and micro-batches are for steps that only decode.
    options.enforce_eager = true;
    options.enable_dbo = false;
  }
  // Decoding sequences wait for the prompts in their step, and a CPU takes seconds over a few hundred tokens.
  if (options.max_num_seqs == 0) options.max_num_seqs = on_gpu ? 256 : 64;
  const int width = options.num_speculative_tokens + 1;
  if (options.max_num_batched_tokens == 0) {
    options.max_num_batched_tokens = std::max(options.max_num_seqs * width, default_step_tokens(options));
  }
  options.max_num_seqs = std::min(options.max_num_seqs, options.max_num_batched_tokens / width);
  return options;
}

}  // namespace shunter
