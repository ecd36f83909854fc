#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shunter/error.h"

namespace shunter {

/// A prefiller computes prompts for decoders, and writes their KV caches into the decoders' memory.
enum class EngineRole : uint8_t { kBoth, kPrefill, kDecode };

struct EngineOptions {
  std::string model;                    ///< A folder with config.json and, unless dummy, safetensors files.
  std::string device = "auto";          ///< "cpu", "cuda", or "auto": a Hopper or Blackwell, which must work.
  std::string dtype = "auto";           ///< Activations: "bfloat16" ("auto"), or "float32" on the CPU.
  std::string kv_cache_dtype = "auto";  ///< "auto" is `dtype`. "fp8", or "fp8_e4m3", halves the cache.
  std::string load_format = "auto";     ///< "auto" reads safetensors; "dummy" makes random weights.
  std::string quantization;  ///< "fp8", "mxfp8", "mxfp4" or "nvfp4" quantises projections as they load.
  std::string hf_overrides;  ///< A JSON object whose members replace those of config.json. Empty: none.

  int max_model_len = 0;            ///< 0: the model's own limit, or what the KV cache holds if that is less.
  int max_num_seqs = 0;             ///< Sequences in one step. 0: a default for the device.
  int max_num_batched_tokens = 0;   ///< Tokens in one step. 0: a default for the device.
  int max_waiting_requests = 4096;  ///< Beyond this, `submit` throws Overloaded.
  /// The same for the tokens of the prompts that wait, though an empty queue takes any one `submit`. A shared
  /// prompt counts once. 0: 2^21 for each DP rank, and at least 2^24.
  int64_t max_waiting_tokens = 0;
  std::string scheduling_policy = "fcfs";  ///< "priority" obeys `Request::priority`, and "fcfs" ignores it.
  double gpu_memory_utilization = 0.9;
  int64_t kv_cache_memory_bytes = 0;  ///< 0: what the utilization leaves on a GPU; at most 4 GiB on the CPU.
  /// GiB of host memory, over all nodes, that keep what the KV cache evicts. 0: none. Unset: on a GPU, a
  /// share of what each node has free.
  std::optional<double> kv_offloading_size;
  bool enable_prefix_caching = true;
  bool enforce_eager = false;         ///< Launches each kernel, and replays no CUDA graphs.
  int cpu_threads = 0;                ///< 0: the cores, divided among the ranks.
  double step_timeout_seconds = 120;  ///< A GPU step that takes longer fails the engine.
  /// The most prompt tokens that get logits in one step, each a row of host memory. 0: no request may ask.
  int max_prompt_logits = 0;

  // Speculation. It changes how many tokens a step makes, and not which.
  int num_speculative_tokens = 0;  ///< Drafts for each sequence and step, up to 7. 0: none.
  std::string draft_model;         ///< A folder with the MTP layer. Empty: the model's own.
  /// If not 0, no MTP layer drafts. The drafts are what followed the sequence's last few tokens where those
  /// occurred before, and these two bound how many tokens must match.
  int prompt_lookup_min = 0;
  int prompt_lookup_max = 0;
  /// Whether steps leave their drafts out while those do not pay. Unset: on, unless the next one is set.
  std::optional<bool> enable_adaptive_verification;
  /// For benchmarks, since the output is then wrong: drafts are accepted at random, with this probability.
  std::optional<double> synthetic_acceptance_rate;

  // A DP rank is `tensor_parallel_size` ranks that hold the same requests and split the heads. The sizes
  // above are each DP rank's, and memory and threads each rank's. The experts are split over all ranks.
  int tensor_parallel_size = 1;
  int data_parallel_size = 1;      ///< The number of DP ranks.
  int ranks_per_node = 0;          ///< Ranks that map each other's memory. 0: as many as can.
  std::string transport = "auto";  ///< The TransferEngine's provider between all other ranks.
  std::vector<std::string> nics;   ///< Empty: those nearest each GPU, and for tcp the loopback interface.
  double distributed_timeout_seconds = 30;  ///< A rank or a node that is silent for longer fails the engine.
  double startup_timeout_seconds = 1800;    ///< Bounds each wait for other ranks while loading.
  bool enable_multicast = true;  ///< The NVLink switch does the all-reduce's sums, where there is one.

  // These go to the transport. transfer::Options describes them, and has the defaults of those left unset.
  bool stage_gpu_memory = false;
  bool enable_dmabuf = true;
  std::optional<int> verbs_gid_index;
  std::optional<int> verbs_traffic_class;
  std::optional<int> verbs_service_level;
  std::optional<int> verbs_pkey_index;
  std::optional<int> verbs_timeout;

  // These overlap computation with the expert exchange.
  /// Steps that only decode alternate two micro-batches. Unset: if some ranks need the transport.
  std::optional<bool> enable_dbo;
  int dbo_decode_token_threshold = 128;  ///< Micro-batches start once a DP rank has this many tokens.
  bool overlap_shared_experts = true;    ///< Turn it off only to measure what it gains.
  double link_delay_seconds = 0;         ///< For benchmarks: the "local" transport delays each write.

  // Prefill and decode can run in separate engines. Pages travel over `transport` and `nics`.
  EngineRole role = EngineRole::kBoth;
  double prefill_timeout_seconds = 300;  ///< A decoder's request fails if an order is not filled by then.
  /// Pages go straight into the decoder's memory, and not over the transport, where the prefiller can map it.
  bool enable_peer_memory_handoff = true;

  // The ranks are dealt evenly to `nnodes` processes, which each construct an Engine with the same options.
  int nnodes = 1;
  int node_rank = 0;                      ///< Node 0 takes the requests.
  std::string master_addr = "127.0.0.1";  ///< Where node 0 listens for the others, until all have come.
  int master_port = 29501;
  /// Each node proves to the others that it knows this secret, without sending it.
  std::string cluster_secret;

  /// Called now and then while weights load, on the constructing thread. An exception from it ends the load.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> on_progress;
};

/// Reasoning that has not ended after `tokens` tokens is followed by `end_token`.
struct ThinkingBudget {
  int tokens = 0;
  int32_t end_token = 0;
  /// The output reasons only if this is its first token, which does not count. Unset: the prompt has opened
  /// it.
  std::optional<int32_t> start_token;
};

struct SamplingParams {
  std::optional<int> max_tokens;  ///< Unset: until the context is full.
  float temperature = 1;
  int top_k = 0;  ///< 0 or -1 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::map<int32_t, float> logit_bias;  ///< At most 1,024 entries.
  std::optional<uint64_t> seed;
  int top_logprobs = 0;                 ///< At most 20.
  std::vector<int32_t> stop_token_ids;  ///< The engine knows no other end tokens.
  int min_tokens = 0;                   ///< No stop token is drawn until this many tokens are made.
  std::vector<int32_t>
      ignored_eos_ids;  ///< End tokens that stop nothing, but that `min_tokens` holds back too.
  std::vector<int32_t> allowed_token_ids;       ///< If not empty, no other token is drawn.
  std::vector<std::vector<int32_t>> bad_words;  ///< The output holds none of these runs of tokens.
  std::optional<ThinkingBudget> thinking_budget;
};

/// Sets of tokens, one after another, of (vocab_size + 31) / 32 words each. Token t is in a set if bit t % 32
/// of its word t / 32 is.
using TokenMasks = std::vector<uint32_t>;

/// A prompt that several requests can hold, such as the n choices of one completion.
using SharedPrompt = std::shared_ptr<const std::vector<int32_t>>;

struct Request {
  std::vector<int32_t> prompt;
  SamplingParams sampling;
  /// Each prompt token but the first gets an Output too, ahead of the generated ones. They wait for `poll`
  /// with their logits, so ask for no more at once than memory holds.
  bool prompt_logits = false;
  /// Asks for the same Outputs with log-probabilities in place of logits. A prefiller gives none.
  bool prompt_logprobs = false;
  /// If not empty, the request is guided: this is its first token's mask, and `Engine::guide` takes the rest.
  TokenMasks mask;
  /// Requests share cached prefixes only if their salts are equal. A salt is any bytes, at most 1,024.
  std::string cache_salt;
  int priority = 0;  ///< Lower is sooner. See `EngineOptions::scheduling_policy`.
  /// Tokens that an earlier run of this request made. It goes on after them as it would have then: they count
  /// as output for penalties, `max_tokens` and `min_tokens`, and are not delivered again.
  std::vector<int32_t> output_tokens;
  /// If set, it takes the place of `prompt`. Requests of one `submit` that share it are checked and hashed
  /// once, and hold no copy while they wait.
  SharedPrompt shared_prompt;
  /// A decoder that has cached all of the prompt but at most this many tokens computes those itself.
  int max_local_prefill_tokens = 0;
};

using RequestId = int64_t;

enum class FinishReason : uint8_t { kNone, kStop, kLength, kError };

/// One generated token. A stop token is delivered too, with `finish` set. A request that fails alone ends
/// with an Output that has `kError` and `error`, but no token.
struct Output {
  RequestId request = 0;
  int32_t token = 0;
  float logprob = 0;
  std::vector<std::pair<int32_t, float>> top_logprobs;
  FinishReason finish = FinishReason::kNone;
  /// Prompt tokens that came from the prefix cache when the request first ran. After a hand-off, that is the
  /// prefiller's cache.
  int cached_tokens = 0;
  /// The token that was drafted for this position, if any, and the MTP layer's log-probability of it, or 0.
  std::optional<std::pair<int32_t, float>> draft;
  bool in_prompt = false;
  int rank = 0;               ///< A scored prompt token's place among all tokens, from 1 for the likeliest.
  float queued_seconds = 0;   ///< The time from `submit` until the request first had room in the cache.
  std::vector<float> logits;  ///< [vocab_size]: the logits that predict this prompt token, if asked for.
  /// Set if a guided request now waits for `Engine::guide`: the drafts for the places after this one.
  std::optional<std::vector<int32_t>> next_drafts;
  std::string error;  ///< Why the request failed, if `finish` is `kError`.
};

/// A prefill request that a prefiller has queued. This header calls its bytes an order.
struct AcceptedOrder {
  RequestId request = 0;
  int tokens = 0;
};

/// The KV transfer of one layer in one step. Times are seconds since the prefiller took the order.
struct LayerTransfer {
  int64_t layer = 0;
  int64_t bytes = 0;
  double computed = 0;
  double landed = 0;
};

/// One prefiller rank's times for a KV transfer, in seconds since it took the order.
struct HandoffTimeline {
  std::vector<LayerTransfer> layers;
  double prefilled = 0;  ///< The last step has ended.
  double confirmed = 0;  ///< The decoder knows that it has everything.
};

struct HandoffEvent {
  enum class Kind : uint8_t {
    kOrdered,  ///< A decoder has reserved memory. Pass `order` to one prefiller's `fill`, once.
    kSent,     ///< A prefiller has filled an order.
    kFailed,   ///< The request has ended, for `cause`.
  };

  Kind kind = Kind::kFailed;
  RequestId request = 0;
  std::string cause;
  bool worth_retrying = true;  ///< False if the request itself is the cause, or has run out of time.
  // These three are set in a kOrdered event.
  std::vector<std::byte> order;  ///< Whoever has it can write to the decoder's cache.
  int tokens = 0;
  std::vector<uint64_t> prefixes;  ///< For a router: a hash of the salt and the tokens up to each page's end.
  // These two are set in a kSent event.
  int64_t bytes = 0;
  HandoffTimeline timeline;  ///< It comes from the rank that finished last.
};

/// The settings in effect, with every default filled in.
struct EngineInfo {
  std::string device;       ///< "cpu" or "cuda"
  std::string device_name;  ///< Such as "NVIDIA H200".
  std::string dtype;
  std::string kv_cache_dtype;
  int num_speculative_tokens = 0;
  int dbo_decode_token_threshold = 0;  ///< 0 if steps never run as two micro-batches.
  int vocab_size = 0;
  int max_model_len = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int max_prompt_logits = 0;
  int page_tokens = 0;               ///< The tokens in a page of the KV cache.
  int64_t weight_bytes = 0;          ///< The weights that one rank holds.
  int64_t kv_cache_tokens = 0;       ///< The size of one DP rank's KV cache.
  int64_t kv_offloading_bytes = 0;   ///< The most host memory that the host tier takes, over all nodes.
  int64_t kv_offloading_tokens = 0;  ///< The tokens whose pages would fill it.
  int tensor_parallel_size = 1;
  int data_parallel_size = 1;
  int ranks_per_device = 1;  ///< The ranks that share a GPU, or a host's CPU.
  int ranks_per_node = 1;
  std::string peer_memory;  ///< See comm::Group::peer_memory. Empty if there is one rank.
  std::string transport;    ///< Empty if all ranks map each other's memory.
  EngineRole role = EngineRole::kBoth;
  /// What a prefiller and a decoder must have in common, as phrases such as "kv_cache_dtype fp8".
  std::vector<std::string> handoff_settings;
};

/// The state of the host tier, over all nodes.
struct OffloadStats {
  int64_t used_bytes = 0;
  int64_t pinned_bytes = 0;  ///< It grows in the background, ahead of `used_bytes`.
  // Totals since the start.
  int64_t queried_tokens = 0;   ///< Tokens of admitted requests that the device's cache did not have.
  int64_t restored_tokens = 0;  ///< Those of them that the host tier had.
  int64_t stored_bytes = 0;
  int64_t loaded_bytes = 0;
  int64_t evicted_bytes = 0;        ///< What a full tier gave up to make room.
  int64_t allocation_failures = 0;  ///< Pages and snapshots that left the device and found no room.
};

struct EngineStats {
  int running = 0;
  int waiting = 0;           ///< A decoder also counts the requests that wait for a prefiller.
  int64_t pages_in_use = 0;  ///< Live requests hold these. Pages kept only for reuse count as free.
  int64_t pages_total = 0;
  // Totals since the start.
  int64_t steps = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_prompt_tokens = 0;
  int64_t generation_tokens = 0;
  int64_t preemptions = 0;
  int64_t experts_touched = 0;  ///< Experts that got a token, summed over layers and steps.
  int64_t drafts = 0;           ///< Times that a sequence's `num_speculative_tokens` drafts were checked.
  /// How often each of those drafts was accepted. Tokens past a request's end do not count.
  std::vector<int64_t> accepted_by_position;
  std::vector<int64_t> requests_by_replica;  ///< The requests that each DP rank was given.
  OffloadStats offload;
};

/// Totals since the start. While steps run they may be a quarter of a second old.
struct EngineLoad {
  std::vector<std::vector<int64_t>> expert_tokens;  ///< [layer][expert]. Empty for a dense model.
  std::vector<double> peer_wait_seconds;            ///< Each rank's waits in all-reduces and exchanges.
};

/// Part of a table of the prefixes that an engine has cached, in any tier and on any DP rank. A page with one
/// of `HandoffEvent::prefixes` lies in bucket `hash % bucket_count`, as the hash's upper 32 bits. A snapshot
/// of the state after that page lies there as their complement.
struct CacheChanges {
  uint64_t version = 0;          ///< What to ask with next.
  int64_t bucket_count = 0;      ///< 0 if the engine has no role, or no prefix cache.
  int64_t pages = 0;             ///< The whole table's. A page counts once in each place that holds it.
  bool needs_snapshots = false;  ///< Only a prefix that has a snapshot can be continued.
  bool has_more = false;
  std::vector<std::pair<uint32_t, std::vector<uint32_t>>> buckets;  ///< Each one's index and whole content.
};

/// Turns token ids into token ids on threads of its own. Every method may be called from any thread.
class Engine {
 public:
  /// Loads the model. Throws InvalidInput if the options or the checkpoint are wrong, or do not fit in
  /// memory.
  explicit Engine(const EngineOptions& options);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Queues all of `requests` at once, or none of them: throws InvalidInput or Overloaded.
  std::vector<RequestId> submit(std::vector<Request> requests);
  /// Stops a request and frees its pages. Outputs already made may still arrive. Unknown ids are ignored.
  void cancel(RequestId request);
  /// Gives a request no more steps until `unpause`, for a reader that is behind. Outputs already made may
  /// still arrive. It keeps its cache only while no other request needs the room. Unknown ids are ignored.
  void pause(RequestId request);
  void unpause(RequestId request);
  /// Answers an Output's `next_drafts`: the next token's mask, then the mask that holds if the first draft is
  /// that token, and so on. A draft is kept only if a mask follows it. No step waits for masks: a request
  /// whose masks are late gets its token in a later one. Throws InvalidInput if one is empty. Ignored if the
  /// request waits for none.
  void guide(RequestId request, TokenMasks masks);
  /// Returns every output made since the last call, in order. It waits up to `timeout` for the first.
  /// Once the engine has failed, this and `submit` throw the cause. While the outputs of several full steps
  /// wait here, and at least 8,192, the engine starts no step.
  std::vector<Output> poll(std::chrono::duration<double> timeout);
  /// A file descriptor for an event loop. It is readable while `poll` or `poll_handoffs` would return
  /// something or throw. The engine owns it, and nothing else may read it.
  [[nodiscard]] int ready_descriptor() const;

  /// Forgets every cached prefix. With `keeps_host_tier`, the device's cache is evicted to the host tier
  /// instead, and the call returns once it is there. Returns false, and does nothing, while a request is
  /// live.
  bool reset_prefix_cache(bool keeps_host_tier = false);

  // These are for an engine with a role. docs/operators/disaggregation.md describes the exchange.
  /// Works like `poll`, for KV transfers. A decoder orders each prompt that it lacks, and again if it
  /// preempts the request.
  std::vector<HandoffEvent> poll_handoffs(std::chrono::duration<double> timeout);
  /// Queues a decoder's order on a prefiller. If it throws InvalidInput or Overloaded, the order is unused.
  AcceptedOrder fill(std::span<const std::byte> order);
  /// Makes a decoder give up a request's order and make a new one. Ignored if the request waits for none.
  void reorder(RequestId request);
  /// A bounded number of the buckets that have changed after version `since`. At version 0 all were empty.
  [[nodiscard]] CacheChanges cache_changes(uint64_t since) const;

  /// Stops the ranks and frees their memory, as the destructor does. After it, `submit` and `poll` throw. On
  /// node 0 it closes every node's engine. On another node it fails them, unless they have closed.
  void close();
  /// The other nodes wait here while node 0 serves. Returns false after `timeout`, and throws on a failure.
  bool wait_until_closed(std::chrono::duration<double> timeout);

  [[nodiscard]] const EngineInfo& info() const;
  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] EngineLoad load() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shunter
