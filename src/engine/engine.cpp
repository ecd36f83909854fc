#include "shunter/engine.h"

#include <utility>

#include "engine/options.h"
#include "engine/request_check.h"
#include "engine/step_runner.h"
#include "engine/worker.h"

namespace shunter {
namespace {

/// How long the destructor waits for the steps in flight.
constexpr Seconds kShutdownPatience{30};

EngineInfo describe(const EngineOptions& options, const ModelPlan& model, const Rank& rank) {
  const Capacity& capacity = rank.capacity();
  return {.device = options.device,
          .device_name = rank.device().name(),
          .dtype = options.dtype,
          .vocab_size = static_cast<int>(model.shape().vocabulary),
          .max_model_len = capacity.sequence_length,
          .max_num_seqs = capacity.sequences,
          .max_num_batched_tokens = capacity.step_tokens,
          .weight_bytes = model.weight_bytes(),
          .kv_cache_tokens = int64_t{capacity.pages} * kPageTokens};
}

std::unique_ptr<Worker> start_worker(const EngineOptions& options, std::unique_ptr<Rank> rank) {
  auto scheduler = std::make_unique<Scheduler>(rank->capacity(), options.enable_prefix_caching);
  // A CPU step may be slow, but it waits for nothing.
  const Seconds step_timeout =
      options.device == "cpu" ? Seconds::max() : Seconds(options.step_timeout_seconds);
  auto mailbox = std::make_shared<Mailbox>(scheduler->stats(), options.max_waiting_requests, step_timeout);
  return std::make_unique<Worker>(std::move(mailbox), std::move(scheduler),
                                  std::make_unique<StepRunner>(std::move(rank), options), kShutdownPatience);
}

}  // namespace

class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& options) {
    ModelPlan model({.folder = options.model,
                     .activations = options.dtype == "float32" ? DType::kF32 : DType::kBF16,
                     .random_weights = options.load_format == "dummy"});
    auto rank = std::make_unique<Rank>(options, model);
    info_ = describe(options, model, *rank);
    worker_ = start_worker(options, std::move(rank));
  }

  [[nodiscard]] const EngineInfo& info() const { return info_; }
  [[nodiscard]] Mailbox& mailbox() const { return worker_->mailbox(); }

 private:
  EngineInfo info_;
  std::unique_ptr<Worker> worker_;
};

Engine::Engine(const EngineOptions& options) : impl_(std::make_unique<Impl>(resolve_options(options))) {}

Engine::~Engine() = default;

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  std::vector<std::unique_ptr<Sequence>> sequences;
  sequences.reserve(requests.size());
  for (Request& request : requests) sequences.push_back(check_request(std::move(request), info()));
  return impl_->mailbox().submit(std::move(sequences));
}

void Engine::cancel(RequestId request) { impl_->mailbox().cancel(request); }

std::vector<Output> Engine::poll(std::chrono::duration<double> timeout) {
  return impl_->mailbox().poll(timeout);
}

const EngineInfo& Engine::info() const { return impl_->info(); }

EngineStats Engine::stats() const { return impl_->mailbox().stats(); }

}  // namespace shunter
