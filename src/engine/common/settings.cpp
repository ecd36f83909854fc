#include "engine/common/settings.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <initializer_list>

#include "base/check.h"
#include "base/format_names.h"
#include "device/device_choice.h"
#include "ops/batch.h"
#include "shunter/group.h"
#include "transfer/hardware.h"

namespace shunter {
namespace {

constexpr int kMostOffloadingGibibytes = 1 << 20;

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

void check_basics(const EngineOptions& options) {
  check_choice("device", options.device, {"auto", "cpu", "cuda"});
  check_choice("dtype", options.dtype, {"auto", "bfloat16", "float32"});
  check_choice("kv_cache_dtype", options.kv_cache_dtype, {"auto", "fp8", "fp8_e4m3"});
  if (!options.quantization.empty())
    check_choice("quantization", options.quantization, {"fp8", "mxfp8", "mxfp4", "nvfp4", "int4"});
  check_choice("load_format", options.load_format, {"auto", "safetensors", "dummy"});
  require<InvalidInput>(options.max_model_len == 0 || options.max_model_len >= 2, "max_model_len is ",
                        options.max_model_len, ", but must be at least 2");
  check_range("max_num_seqs", options.max_num_seqs, 0, 4096);
  check_range("max_num_batched_tokens", options.max_num_batched_tokens, 0, 1 << 17);
  check_range("max_waiting_requests", options.max_waiting_requests, 1, 1 << 20);
  check_range("max_waiting_tokens", options.max_waiting_tokens, 0, int64_t{1} << 40);
  check_choice("scheduling_policy", options.scheduling_policy, {"fcfs", "priority"});
  check_range("kv_cache_memory_bytes", options.kv_cache_memory_bytes, 0, int64_t{1} << 50);
  const double offloading_size = options.kv_offloading_size.value_or(0);
  require<InvalidInput>(offloading_size >= 0 && offloading_size <= kMostOffloadingGibibytes,
                        "kv_offloading_size is ", offloading_size, ", but must be from 0 to ",
                        kMostOffloadingGibibytes, " GiB");
  require<InvalidInput>(offloading_size == 0 || options.enable_prefix_caching,
                        "kv_offloading_size needs enable_prefix_caching, since the host tier keeps prefixes");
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

/// It bounds the search in a text that is one token repeated.
constexpr int kLongestNgram = 64;

void check_speculation(const EngineOptions& options) {
  const int drafts = options.num_speculative_tokens;
  check_range("num_speculative_tokens", drafts, 0, kMaxDrafts);
  require<InvalidInput>(options.max_num_batched_tokens == 0 || options.max_num_batched_tokens > drafts,
                        "max_num_batched_tokens is ", options.max_num_batched_tokens,
                        ", but a token and its ", drafts, " drafts must fit in a step");
  require<InvalidInput>(drafts > 0 || (options.draft_model.empty() && !options.synthetic_acceptance_rate),
                        "a draft model or an acceptance rate is given, but num_speculative_tokens is 0");
  if (options.prompt_lookup_min != 0 || options.prompt_lookup_max != 0) {
    check_range("prompt_lookup_max", options.prompt_lookup_max, 1, kLongestNgram);
    check_range("prompt_lookup_min", options.prompt_lookup_min, 1, options.prompt_lookup_max);
    require<InvalidInput>(drafts > 0, "prompt_lookup_max is given, but num_speculative_tokens is 0");
    require<InvalidInput>(options.draft_model.empty(), "n-gram drafts take no draft model");
  }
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

/// Reads an option in which 0 stands for a default.
template <typename Number>
std::optional<Number> unless_zero(Number value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

ModelSettings resolve_model(const EngineOptions& options) {
  return {.folder = options.model,
          .hf_overrides = options.hf_overrides,
          .activations = options.dtype == "float32" ? DType::kF32 : DType::kBF16,
          .fp8_kv_cache = options.kv_cache_dtype != "auto",
          .load_format = options.load_format == "dummy" ? LoadFormat::kDummy : LoadFormat::kSafetensors,
          .quantization = options.quantization.empty() ? Format::kPlain : format_named(options.quantization),
          .hashes_weights = options.nnodes > 1 || options.role != EngineRole::kBoth};
}

DeviceSettings resolve_device(const EngineOptions& options) {
  // Ranks that share a GPU wait for each other's kernels, so their streams must not share a hardware queue.
  // The driver reads this variable when it starts.
  if (options.tensor_parallel_size * options.data_parallel_size > 1)
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  const bool on_gpu = choose_device(options.device) == "cuda";
  require<InvalidInput>(!on_gpu || options.dtype != "float32",
                        "dtype float32 runs only on the CPU: choose device cpu, or dtype bfloat16");
  // A prefiller signals each layer's KV transfer with a value that differs from step to step.
  const bool enforce_eager = options.enforce_eager || options.role == EngineRole::kPrefill;
  return {.kind = on_gpu ? DeviceKind::kCuda : DeviceKind::kCpu,
          .cpu_threads = unless_zero(options.cpu_threads),
          .enforce_eager = enforce_eager,
          .replays_graphs = on_gpu && !enforce_eager,
          // A CPU's step may be slow, but each wait within it has a deadline of its own.
          .step_timeout = on_gpu ? Seconds(options.step_timeout_seconds) : Seconds::max()};
}

transfer::Options resolve_transport(const EngineOptions& options) {
  transfer::Options transport{.provider = options.transport,
                              .nics = options.nics,
                              .stage_gpu_memory = options.stage_gpu_memory,
                              .enable_dmabuf = options.enable_dmabuf,
                              .faults = {.latency = Seconds(options.link_delay_seconds)}};
  const auto take = [&](const char* name, std::optional<int> given, auto& setting) {
    require<InvalidInput>(!given || options.transport == "auto" || options.transport == "verbs", name,
                          " needs the transport \"verbs\", but that is \"", options.transport, "\"");
    if (given) setting = *given;
  };
  take("verbs_gid_index", options.verbs_gid_index, transport.verbs_gid_index);
  take("verbs_traffic_class", options.verbs_traffic_class, transport.verbs_traffic_class);
  take("verbs_service_level", options.verbs_service_level, transport.verbs_service_level);
  take("verbs_pkey_index", options.verbs_pkey_index, transport.verbs_pkey_index);
  take("verbs_timeout", options.verbs_timeout, transport.verbs_timeout);
  transfer::check_verbs_options(transport);
  return transport;
}

ParallelSettings resolve_parallel(const EngineOptions& options) {
  return {.layout = {options.tensor_parallel_size, options.data_parallel_size},
          .ranks_per_node = unless_zero(options.ranks_per_node),
          .transport = resolve_transport(options),
          // Micro-batches are for steps that only decode, and a prefiller has none.
          .enable_dbo = options.role == EngineRole::kPrefill ? false : options.enable_dbo,
          .dbo_decode_token_threshold = options.dbo_decode_token_threshold,
          .overlap_shared_experts = options.overlap_shared_experts,
          .multicast = options.enable_multicast,
          .timeout = Seconds(options.distributed_timeout_seconds)};
}

int default_step_tokens(const EngineOptions& options, const DeviceSettings& device) {
  // A decoder's short prompts take the rows that its batch leaves free, so no step outgrows a full decode
  // step.
  if (options.role == EngineRole::kDecode) return 0;
  // Decoding sequences wait for the prompts in their step, and a CPU takes seconds over a few hundred tokens.
  if (!device.is_gpu()) return 512;
  // A rank's buffers must hold every DP rank's tokens, since all of them could choose its experts.
  return std::clamp(16384 / options.data_parallel_size, 512, 8192);
}

SchedulerSettings resolve_scheduler(const EngineOptions& options, const DeviceSettings& device) {
  const int width = options.num_speculative_tokens + 1;
  const int sequences = unless_zero(options.max_num_seqs).value_or(device.is_gpu() ? 256 : 64);
  const int tokens = unless_zero(options.max_num_batched_tokens)
                         .value_or(std::max(sequences * width, default_step_tokens(options, device)));
  return {.max_model_len = unless_zero(options.max_model_len),
          .max_num_seqs = std::min(sequences, tokens / width),
          .max_num_batched_tokens = tokens,
          .max_waiting_requests = options.max_waiting_requests,
          .max_prompt_logits = std::min(options.max_prompt_logits, tokens),
          .max_waiting_tokens = unless_zero(options.max_waiting_tokens)
                                    .value_or(int64_t{std::max(options.data_parallel_size, 8)} << 21),
          .obeys_priority = options.scheduling_policy == "priority"};
}

std::optional<int64_t> resolve_offloading_bytes(const EngineOptions& options, const DeviceSettings& device) {
  if (options.kv_offloading_size)
    return static_cast<int64_t>(std::ceil(*options.kv_offloading_size * (1 << 30)));
  // A CPU's cache is in host memory already.
  return device.is_gpu() && options.enable_prefix_caching ? std::nullopt : std::optional<int64_t>(0);
}

KvTransferSettings resolve_kv_transfer(const EngineOptions& options) {
  KvTransferSettings settings{options.role, Seconds(options.prefill_timeout_seconds),
                              resolve_transport(options), options.enable_peer_memory_handoff};
  settings.transport.timeout = Seconds(options.distributed_timeout_seconds);
  return settings;
}

NodeSettings resolve_nodes(const EngineOptions& options) {
  return {.count = options.nnodes,
          .rank = options.node_rank,
          .ranks_each = options.tensor_parallel_size * options.data_parallel_size / options.nnodes,
          .master_addr = options.master_addr,
          .master_port = options.master_port,
          .cluster_secret = options.cluster_secret,
          .timeout = Seconds(options.distributed_timeout_seconds),
          .startup_timeout = Seconds(options.startup_timeout_seconds)};
}

const char* on_or_off(bool value) { return value ? "on" : "off"; }

}  // namespace

std::string ModelSettings::dtype_name() const { return activations == DType::kF32 ? "float32" : "bfloat16"; }

std::string ModelSettings::kv_cache_dtype_name() const { return fp8_kv_cache ? "fp8" : dtype_name(); }

std::string ModelSettings::quantization_name() const {
  return quantization == Format::kPlain ? "unset" : text(quantization);
}

EngineSettings resolve_settings(const EngineOptions& options) {
  check_basics(options);
  check_speculation(options);
  check_ranks(options);
  const DeviceSettings device = resolve_device(options);
  return {.model = resolve_model(options),
          .device = device,
          .parallel = resolve_parallel(options),
          .cache = {.gpu_memory_utilization = options.gpu_memory_utilization,
                    .bytes = unless_zero(options.kv_cache_memory_bytes),
                    .prefix_caching = options.enable_prefix_caching,
                    .offloading_bytes = resolve_offloading_bytes(options, device)},
          .scheduler = resolve_scheduler(options, device),
          .speculation = {.drafts = options.num_speculative_tokens,
                          .draft_folder = options.draft_model,
                          .synthetic_acceptance_rate = options.synthetic_acceptance_rate,
                          .shortest_ngram = options.prompt_lookup_min,
                          .longest_ngram = options.prompt_lookup_max,
                          .adaptive = options.num_speculative_tokens > 0 &&
                                      options.enable_adaptive_verification.value_or(
                                          !options.synthetic_acceptance_rate)},
          .kv_transfer = resolve_kv_transfer(options),
          .nodes = resolve_nodes(options)};
}

std::vector<std::string> describe_shared_settings(const EngineSettings& settings) {
  const auto& [model, device, parallel, cache, scheduler, speculation, kv_transfer, nodes] = settings;
  const std::optional<double>& rate = speculation.synthetic_acceptance_rate;
  return {
      text("nnodes ", nodes.count),
      text("role ", kv_transfer.role == EngineRole::kBoth      ? "unset"
                    : kv_transfer.role == EngineRole::kPrefill ? "prefill"
                                                               : "decode"),
      text("tensor_parallel_size ", parallel.layout.tensor),
      text("data_parallel_size ", parallel.layout.data),
      text("ranks_per_node ", parallel.ranks_per_node.value_or(0)),
      text("transport ", parallel.transport.provider),
      text("enable_multicast ", on_or_off(parallel.multicast)),
      text("device ", device.name()),
      text("dtype ", model.dtype_name()),
      text("kv_cache_dtype ", model.kv_cache_dtype_name()),
      text("quantization ", model.quantization_name()),
      text("num_speculative_tokens ", speculation.drafts),
      text("prompt_lookup_min ", speculation.shortest_ngram),
      text("prompt_lookup_max ", speculation.longest_ngram),
      text("enable_adaptive_verification ", on_or_off(speculation.adaptive)),
      text("synthetic_acceptance_rate ", rate ? text(*rate) : "unset"),
      text("enable_dbo ", parallel.enable_dbo ? on_or_off(*parallel.enable_dbo) : "unset"),
      text("dbo_decode_token_threshold ", parallel.dbo_decode_token_threshold),
      text("load_format ", model.load_format == LoadFormat::kDummy ? "dummy" : "safetensors"),
      text("max_model_len ", scheduler.max_model_len.value_or(0)),
      text("max_num_seqs ", scheduler.max_num_seqs),
      text("max_num_batched_tokens ", scheduler.max_num_batched_tokens),
      text("kv_offloading_size ",
           cache.offloading_bytes ? text(static_cast<double>(*cache.offloading_bytes) / (1 << 30)) : "unset"),
      text("enforce_eager ", on_or_off(device.enforce_eager))};
}

}  // namespace shunter
