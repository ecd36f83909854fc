#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "base/deadline.h"
#include "base/formats.h"
#include "device/device.h"
#include "model/weights/shard.h"
#include "shunter/engine.h"
#include "shunter/transfer_options.h"

// EngineOptions after checking, with every default filled in, and split by the part that reads them. A value
// is optional only where its default depends on the model or on the hardware that a rank finds.
namespace shunter {

enum class LoadFormat : uint8_t { kSafetensors, kDummy };

struct ModelSettings {
  std::filesystem::path folder;
  std::string hf_overrides;
  DType activations = DType::kBF16;
  bool fp8_kv_cache = false;  // Otherwise the cache has the type of the activations.
  LoadFormat load_format = LoadFormat::kSafetensors;
  Format quantization = Format::kPlain;  // kPlain leaves the weights as they are stored.
  bool hashes_weights = false;           // Another process will compare its weights with ours.

  // These spell the values as EngineOptions does.
  [[nodiscard]] std::string dtype_name() const;
  [[nodiscard]] std::string kv_cache_dtype_name() const;
  [[nodiscard]] std::string quantization_name() const;
};

struct DeviceSettings {
  DeviceKind kind = DeviceKind::kCpu;
  std::optional<int> cpu_threads;  // Unset: the host's cores, divided among its ranks.
  bool enforce_eager = false;
  bool replays_graphs = false;  // A CPU can, but it has no launches to save and would pay for the padding.
  Seconds step_timeout{0};

  [[nodiscard]] bool is_gpu() const { return kind == DeviceKind::kCuda; }
  [[nodiscard]] const char* name() const { return is_gpu() ? "cuda" : "cpu"; }
};

struct ParallelSettings {
  Layout layout;
  std::optional<int> ranks_per_node;  // Unset: as many as can map each other's memory.
  transfer::Options transport;        // It connects the ranks that cannot.
  std::optional<bool> enable_dbo;     // Unset: on if some ranks need the transport.
  int dbo_decode_token_threshold = 0;
  bool overlap_shared_experts = true;
  bool multicast = true;  // As in comm::AllReduceOptions.
  Seconds timeout{0};     // A rank that is silent for longer fails the engine.
};

class CacheReport;

struct CacheSettings {
  double gpu_memory_utilization = 0;
  std::optional<int64_t> bytes;  // Unset: what the weights and working memory leave.
  bool prefix_caching = true;
  std::optional<int64_t> offloading_bytes = 0;  // Over all nodes. Unset: a share of what each has free.
  std::shared_ptr<CacheReport> report;          // If set, the caches list what they hold here, for routers.
};

struct SchedulerSettings {
  std::optional<int> max_model_len;  // Unset: the model's own limit, or what the KV cache holds.
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int max_waiting_requests = 0;
  int max_prompt_logits = 0;
  int64_t max_waiting_tokens = 0;
  bool obeys_priority = false;
};

struct SpeculationSettings {
  int drafts = 0;                      // Draft tokens for each sequence and step.
  std::filesystem::path draft_folder;  // Empty: the model's own layer drafts.
  std::optional<double> synthetic_acceptance_rate;
  int shortest_ngram = 0;  // These two are 0 unless drafts come from the sequence's own text.
  int longest_ngram = 0;
  bool adaptive = false;  // Steps leave their drafts out while those do not pay.

  [[nodiscard]] bool uses_mtp() const { return drafts > 0 && longest_ngram == 0; }
};

struct KvTransferSettings {
  EngineRole role = EngineRole::kBoth;
  Seconds prefill_timeout{300};  // How long a decoder waits for a prompt's KV cache.
  transfer::Options transport;
  bool peer_memory = true;  // Whether a prefiller may map a decoder's cache, in place of using `transport`.
};

/// This process's place among those that serve one model.
struct NodeSettings {
  int count = 1;
  int rank = 0;
  int ranks_each = 1;  // Model ranks in each process.
  std::string master_addr;
  int master_port = 0;
  std::string cluster_secret;
  Seconds timeout{0};          // A node that is silent for longer fails the engine.
  Seconds startup_timeout{0};  // It bounds each wait for other ranks and nodes while loading.
};

struct EngineSettings {
  ModelSettings model;
  DeviceSettings device;
  ParallelSettings parallel;
  CacheSettings cache;
  SchedulerSettings scheduler;
  SpeculationSettings speculation;
  KvTransferSettings kv_transfer;
  NodeSettings nodes;
};

/// Throws InvalidInput, naming the option that is wrong.
EngineSettings resolve_settings(const EngineOptions& options);

/// The settings that all nodes must have in common, as phrases such as "dtype bfloat16".
std::vector<std::string> describe_shared_settings(const EngineSettings& settings);

}  // namespace shunter
