#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "engine/kv_cache/hashed_tokens.h"
#include "engine/scheduler/request_bans.h"
#include "python/bindings.h"
#include "python/masks.h"
#include "shunter/engine.h"

namespace nb = nanobind;

namespace shunter {
namespace {

// A folder crosses as a path, which unlike a string need not be UTF-8.
auto path_getter(std::string EngineOptions::*folder) {
  return [folder](const EngineOptions& options) {
    return nb::str(nb::cast(std::filesystem::path(options.*folder)));
  };
}

auto path_setter(std::string EngineOptions::*folder) {
  return [folder](EngineOptions& options, const std::filesystem::path& path) { options.*folder = path; };
}

void bind_options(nb::module_& module) {
  nb::enum_<EngineRole>(module, "Role")
      .value("both", EngineRole::kBoth)
      .value("prefill", EngineRole::kPrefill)
      .value("decode", EngineRole::kDecode);

  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<>())
      .def_prop_rw("model", path_getter(&EngineOptions::model), path_setter(&EngineOptions::model))
      .def_rw("device", &EngineOptions::device)
      .def_rw("dtype", &EngineOptions::dtype)
      .def_rw("kv_cache_dtype", &EngineOptions::kv_cache_dtype)
      .def_rw("load_format", &EngineOptions::load_format)
      .def_rw("quantization", &EngineOptions::quantization)
      .def_rw("hf_overrides", &EngineOptions::hf_overrides)
      .def_rw("max_model_len", &EngineOptions::max_model_len)
      .def_rw("max_num_seqs", &EngineOptions::max_num_seqs)
      .def_rw("max_num_batched_tokens", &EngineOptions::max_num_batched_tokens)
      .def_rw("max_waiting_requests", &EngineOptions::max_waiting_requests)
      .def_rw("max_waiting_tokens", &EngineOptions::max_waiting_tokens)
      .def_rw("scheduling_policy", &EngineOptions::scheduling_policy)
      .def_rw("gpu_memory_utilization", &EngineOptions::gpu_memory_utilization)
      .def_rw("kv_cache_memory_bytes", &EngineOptions::kv_cache_memory_bytes)
      .def_rw("kv_offloading_size", &EngineOptions::kv_offloading_size)
      .def_rw("enable_prefix_caching", &EngineOptions::enable_prefix_caching)
      .def_rw("enforce_eager", &EngineOptions::enforce_eager)
      .def_rw("cpu_threads", &EngineOptions::cpu_threads)
      .def_rw("step_timeout_seconds", &EngineOptions::step_timeout_seconds)
      .def_rw("max_prompt_logits", &EngineOptions::max_prompt_logits)
      .def_rw("num_speculative_tokens", &EngineOptions::num_speculative_tokens)
      .def_prop_rw("draft_model", path_getter(&EngineOptions::draft_model),
                   path_setter(&EngineOptions::draft_model))
      .def_rw("prompt_lookup_min", &EngineOptions::prompt_lookup_min)
      .def_rw("prompt_lookup_max", &EngineOptions::prompt_lookup_max)
      .def_rw("enable_adaptive_verification", &EngineOptions::enable_adaptive_verification,
              nb::for_setter(nb::arg("value").none()))
      .def_rw("synthetic_acceptance_rate", &EngineOptions::synthetic_acceptance_rate,
              nb::for_setter(nb::arg("value").none()))
      .def_rw("tensor_parallel_size", &EngineOptions::tensor_parallel_size)
      .def_rw("data_parallel_size", &EngineOptions::data_parallel_size)
      .def_rw("ranks_per_node", &EngineOptions::ranks_per_node)
      .def_rw("transport", &EngineOptions::transport)
      .def_rw("nics", &EngineOptions::nics)
      .def_rw("distributed_timeout_seconds", &EngineOptions::distributed_timeout_seconds)
      .def_rw("startup_timeout_seconds", &EngineOptions::startup_timeout_seconds)
      .def_rw("enable_multicast", &EngineOptions::enable_multicast)
      .def_rw("stage_gpu_memory", &EngineOptions::stage_gpu_memory)
      .def_rw("enable_dmabuf", &EngineOptions::enable_dmabuf)
      .def_rw("verbs_gid_index", &EngineOptions::verbs_gid_index, nb::for_setter(nb::arg("value").none()))
      .def_rw("verbs_traffic_class", &EngineOptions::verbs_traffic_class,
              nb::for_setter(nb::arg("value").none()))
      .def_rw("verbs_service_level", &EngineOptions::verbs_service_level,
              nb::for_setter(nb::arg("value").none()))
      .def_rw("verbs_pkey_index", &EngineOptions::verbs_pkey_index, nb::for_setter(nb::arg("value").none()))
      .def_rw("verbs_timeout", &EngineOptions::verbs_timeout, nb::for_setter(nb::arg("value").none()))
      .def_rw("enable_dbo", &EngineOptions::enable_dbo, nb::for_setter(nb::arg("value").none()))
      .def_rw("dbo_decode_token_threshold", &EngineOptions::dbo_decode_token_threshold)
      .def_rw("overlap_shared_experts", &EngineOptions::overlap_shared_experts)
      .def_rw("link_delay_seconds", &EngineOptions::link_delay_seconds)
      .def_rw("role", &EngineOptions::role)
      .def_rw("prefill_timeout_seconds", &EngineOptions::prefill_timeout_seconds)
      .def_rw("enable_peer_memory_handoff", &EngineOptions::enable_peer_memory_handoff)
      .def_rw("nnodes", &EngineOptions::nnodes)
      .def_rw("node_rank", &EngineOptions::node_rank)
      .def_rw("master_addr", &EngineOptions::master_addr)
      .def_rw("master_port", &EngineOptions::master_port)
      .def_rw("cluster_secret", &EngineOptions::cluster_secret);
}

struct Prompt {
  SharedPrompt tokens;
};

SharedPrompt share(std::vector<int32_t> tokens) {
  return std::make_shared<const std::vector<int32_t>>(std::move(tokens));
}

void bind_request(nb::module_& module) {
  nb::class_<ThinkingBudget>(module, "ThinkingBudget")
      .def(nb::init<int, int32_t, std::optional<int32_t>>(), nb::arg("tokens"), nb::arg("end_token"),
           nb::arg("start_token") = nb::none());

  nb::class_<SamplingParams>(module, "SamplingParams")
      .def(nb::init<>())
      .def_rw("max_tokens", &SamplingParams::max_tokens, nb::for_setter(nb::arg("value").none()))
      .def_rw("temperature", &SamplingParams::temperature)
      .def_rw("top_k", &SamplingParams::top_k)
      .def_rw("top_p", &SamplingParams::top_p)
      .def_rw("min_p", &SamplingParams::min_p)
      .def_rw("repetition_penalty", &SamplingParams::repetition_penalty)
      .def_rw("frequency_penalty", &SamplingParams::frequency_penalty)
      .def_rw("presence_penalty", &SamplingParams::presence_penalty)
      .def_rw("logit_bias", &SamplingParams::logit_bias)
      .def_rw("seed", &SamplingParams::seed, nb::for_setter(nb::arg("value").none()))
      .def_rw("top_logprobs", &SamplingParams::top_logprobs)
      .def_rw("stop_token_ids", &SamplingParams::stop_token_ids)
      .def_rw("min_tokens", &SamplingParams::min_tokens)
      .def_rw("ignored_eos_ids", &SamplingParams::ignored_eos_ids)
      .def_rw("allowed_token_ids", &SamplingParams::allowed_token_ids)
      .def_rw("bad_words", &SamplingParams::bad_words)
      .def_rw("thinking_budget", &SamplingParams::thinking_budget, nb::for_setter(nb::arg("value").none()));

  nb::class_<Prompt>(module, "Prompt")
      .def(
          "__init__",
          [](Prompt* self,
             const nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>& tokens) {
            new (self) Prompt{share({tokens.data(), tokens.data() + tokens.size()})};
          },
          nb::arg("tokens").noconvert())
      .def(
          "__init__",
          [](Prompt* self, std::vector<int32_t> tokens) { new (self) Prompt{share(std::move(tokens))}; },
          nb::arg("tokens"))
      .def("__len__", [](const Prompt& prompt) { return prompt.tokens->size(); })
      .def("extremes",
           [](const Prompt& prompt) {
             if (prompt.tokens->empty()) return std::pair(0, 0);
             const auto [least, most] = std::ranges::minmax(*prompt.tokens);
             return std::pair(least, most);
           })
      .def("tolist", [](const Prompt& prompt) { return *prompt.tokens; });

  nb::class_<Request>(module, "Request")
      .def(
          "__init__",
          [](Request* self, std::variant<Prompt, std::vector<int32_t>> prompt, SamplingParams sampling,
             bool logits, bool logprobs, const nb::bytes& mask, const nb::bytes& salt, int priority,
             std::vector<int32_t> output_tokens) {
            const Prompt* shared = std::get_if<Prompt>(&prompt);
            new (self) Request{
                .sampling = std::move(sampling),
                .prompt_logits = logits,
                .prompt_logprobs = logprobs,
                .mask = masks_of(mask),
                .cache_salt = std::string(salt.c_str(), salt.size()),
                .priority = priority,
                .output_tokens = std::move(output_tokens),
                .shared_prompt = shared != nullptr ? shared->tokens : share(std::get<1>(std::move(prompt)))};
          },
          nb::arg("prompt"), nb::arg("sampling"), nb::arg("prompt_logits") = false,
          nb::arg("prompt_logprobs") = false, nb::arg("mask") = nb::bytes(""),
          nb::arg("cache_salt") = nb::bytes(""), nb::arg("priority") = 0,
          nb::arg("output_tokens") = nb::tuple())
      .def_rw("sampling", &Request::sampling)
      .def_rw("prompt_logprobs", &Request::prompt_logprobs)
      .def_rw("priority", &Request::priority)
      .def_rw("output_tokens", &Request::output_tokens)
      .def_rw("max_local_prefill_tokens", &Request::max_local_prefill_tokens)
      .def("page_hashes",
           [](const Request& request) {
             return HashedTokens(request.shared_prompt, request.cache_salt).page_hashes();
           })
      .def_prop_rw(
          "mask",
          [](const Request& request) {
            return nb::bytes(request.mask.data(), std::span(request.mask).size_bytes());
          },
          [](Request& request, const nb::bytes& mask) { request.mask = masks_of(mask); });
}

std::optional<const char*> finish_name(const Output& output) {
  if (output.finish == FinishReason::kNone) return std::nullopt;
  if (output.finish == FinishReason::kError) return "error";
  return output.finish == FinishReason::kStop ? "stop" : "length";
}

void bind_results(nb::module_& module) {
  nb::class_<Output>(module, "Output")
      .def_ro("request", &Output::request)
      .def_ro("token", &Output::token)
      .def_ro("logprob", &Output::logprob)
      .def_ro("top_logprobs", &Output::top_logprobs)
      .def_prop_ro("finish", finish_name)
      .def_ro("error", &Output::error)
      .def_prop_ro("no_token_left", [](const Output& output) { return output.error == kNoTokenLeft; })
      .def_ro("cached_tokens", &Output::cached_tokens)
      .def_ro("draft", &Output::draft)
      .def_ro("in_prompt", &Output::in_prompt)
      .def_ro("rank", &Output::rank)
      .def_ro("queued_seconds", &Output::queued_seconds)
      .def_ro("next_drafts", &Output::next_drafts)
      .def_prop_ro("logits", [](const Output& output) {
        return nb::bytes(output.logits.data(), output.logits.size() * sizeof(float));
      });

  nb::class_<EngineInfo>(module, "EngineInfo")
      .def_ro("device", &EngineInfo::device)
      .def_ro("device_name", &EngineInfo::device_name)
      .def_ro("dtype", &EngineInfo::dtype)
      .def_ro("kv_cache_dtype", &EngineInfo::kv_cache_dtype)
      .def_ro("num_speculative_tokens", &EngineInfo::num_speculative_tokens)
      .def_ro("dbo_decode_token_threshold", &EngineInfo::dbo_decode_token_threshold)
      .def_ro("vocab_size", &EngineInfo::vocab_size)
      .def_ro("max_model_len", &EngineInfo::max_model_len)
      .def_ro("max_num_seqs", &EngineInfo::max_num_seqs)
      .def_ro("max_num_batched_tokens", &EngineInfo::max_num_batched_tokens)
      .def_ro("page_tokens", &EngineInfo::page_tokens)
      .def_ro("weight_bytes", &EngineInfo::weight_bytes)
      .def_ro("kv_cache_tokens", &EngineInfo::kv_cache_tokens)
      .def_ro("kv_offloading_bytes", &EngineInfo::kv_offloading_bytes)
      .def_ro("kv_offloading_tokens", &EngineInfo::kv_offloading_tokens)
      .def_ro("tensor_parallel_size", &EngineInfo::tensor_parallel_size)
      .def_ro("data_parallel_size", &EngineInfo::data_parallel_size)
      .def_ro("ranks_per_device", &EngineInfo::ranks_per_device)
      .def_ro("ranks_per_node", &EngineInfo::ranks_per_node)
      .def_ro("peer_memory", &EngineInfo::peer_memory)
      .def_ro("transport", &EngineInfo::transport)
      .def_ro("role", &EngineInfo::role)
      .def_ro("handoff_settings", &EngineInfo::handoff_settings);

  nb::class_<OffloadStats>(module, "OffloadStats")
      .def_ro("used_bytes", &OffloadStats::used_bytes)
      .def_ro("pinned_bytes", &OffloadStats::pinned_bytes)
      .def_ro("queried_tokens", &OffloadStats::queried_tokens)
      .def_ro("restored_tokens", &OffloadStats::restored_tokens)
      .def_ro("stored_bytes", &OffloadStats::stored_bytes)
      .def_ro("loaded_bytes", &OffloadStats::loaded_bytes)
      .def_ro("evicted_bytes", &OffloadStats::evicted_bytes)
      .def_ro("allocation_failures", &OffloadStats::allocation_failures);

  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("running", &EngineStats::running)
      .def_ro("waiting", &EngineStats::waiting)
      .def_ro("pages_in_use", &EngineStats::pages_in_use)
      .def_ro("pages_total", &EngineStats::pages_total)
      .def_ro("steps", &EngineStats::steps)
      .def_ro("prompt_tokens", &EngineStats::prompt_tokens)
      .def_ro("cached_prompt_tokens", &EngineStats::cached_prompt_tokens)
      .def_ro("generation_tokens", &EngineStats::generation_tokens)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("experts_touched", &EngineStats::experts_touched)
      .def_ro("drafts", &EngineStats::drafts)
      .def_ro("accepted_by_position", &EngineStats::accepted_by_position)
      .def_ro("requests_by_replica", &EngineStats::requests_by_replica)
      .def_ro("offload", &EngineStats::offload);

  nb::class_<EngineLoad>(module, "EngineLoad")
      .def_ro("expert_tokens", &EngineLoad::expert_tokens)
      .def_ro("peer_wait_seconds", &EngineLoad::peer_wait_seconds);
}

void bind_handoffs(nb::module_& module) {
  nb::class_<AcceptedOrder>(module, "AcceptedOrder")
      .def_ro("request", &AcceptedOrder::request)
      .def_ro("tokens", &AcceptedOrder::tokens);

  nb::class_<CacheChanges>(module, "CacheChanges")
      .def_ro("version", &CacheChanges::version)
      .def_ro("bucket_count", &CacheChanges::bucket_count)
      .def_ro("pages", &CacheChanges::pages)
      .def_ro("needs_snapshots", &CacheChanges::needs_snapshots)
      .def_ro("has_more", &CacheChanges::has_more)
      .def_prop_ro("buckets", [](const CacheChanges& changes) {
        nb::dict buckets;
        for (const auto& [index, fingerprints] : changes.buckets)
          buckets[nb::int_(index)] = nb::bytes(fingerprints.data(), std::span(fingerprints).size_bytes());
        return buckets;
      });

  nb::class_<LayerTransfer>(module, "LayerTransfer")
      .def_ro("layer", &LayerTransfer::layer)
      .def_ro("bytes", &LayerTransfer::bytes)
      .def_ro("computed", &LayerTransfer::computed)
      .def_ro("landed", &LayerTransfer::landed);

  nb::class_<HandoffTimeline>(module, "HandoffTimeline")
      .def_ro("layers", &HandoffTimeline::layers)
      .def_ro("prefilled", &HandoffTimeline::prefilled)
      .def_ro("confirmed", &HandoffTimeline::confirmed);

  nb::class_<HandoffEvent>(module, "HandoffEvent")
      .def_prop_ro("kind",
                   [](const HandoffEvent& event) {
                     return std::array{"ordered", "sent", "failed"}.at(static_cast<size_t>(event.kind));
                   })
      .def_ro("request", &HandoffEvent::request)
      .def_ro("cause", &HandoffEvent::cause)
      .def_ro("worth_retrying", &HandoffEvent::worth_retrying)
      .def_prop_ro(
          "order",
          [](const HandoffEvent& event) { return nb::bytes(event.order.data(), event.order.size()); })
      .def_ro("tokens", &HandoffEvent::tokens)
      .def_ro("prefixes", &HandoffEvent::prefixes)
      .def_ro("bytes_sent", &HandoffEvent::bytes)
      .def_ro("timeline", &HandoffEvent::timeline);
}

}  // namespace

void bind_records(nb::module_& module) {
  bind_options(module);
  bind_request(module);
  bind_results(module);
  bind_handoffs(module);
}

}  // namespace shunter
