#include "shunter/engine.h"

#include <utility>

#include "engine/common/settings.h"
#include "engine/executor/distributed_executor.h"
#include "engine/executor/engine_loop.h"
#include "engine/scheduler/request_check.h"

namespace shunter {

class Engine::Impl {
 public:
  Impl(const EngineSettings& settings, const Progress& on_progress)
      : node(settings.nodes.rank),
        queue(std::make_shared<RequestQueue>(EngineStats(), settings.scheduler.max_waiting_requests)) {
    std::unique_ptr<DistributedExecutor> executor = DistributedExecutor::start(settings, queue, on_progress);
    info = executor->info();
    aggregator = executor->aggregator();
    auto scheduler = std::make_unique<DpScheduler>(settings.parallel.layout.data, executor->capacity(),
                                                   settings.cache, settings.kv_transfer);
    std::vector<Output> none;
    queue->publish(none, scheduler->stats());
    executor->shutdown().listen([queue = queue](const std::exception* cause) {
      cause != nullptr ? queue->fail(cause->what()) : queue->close();
    });
    loop_.emplace(queue, std::move(scheduler), std::move(executor), kShutdownTimeout);
  }

  std::vector<RequestId> submit(std::vector<Sequence> sequences) const {
    require<InvalidInput>(node == 0, "requests go to node 0, but this is node ", node);
    return queue->submit(std::move(sequences));
  }

  void close() {
    const std::scoped_lock lock(closing_);
    loop_.reset();
  }

  const int node;
  EngineInfo info;
  std::shared_ptr<const OutputAggregator> aggregator;
  std::shared_ptr<RequestQueue> queue;

 private:
  std::mutex closing_;
  std::optional<EngineLoop> loop_;
};

Engine::Engine(const EngineOptions& options)
    : impl_(std::make_unique<Impl>(resolve_settings(options), options.on_progress)) {}

Engine::~Engine() = default;

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  require<InvalidInput>(info().role != EngineRole::kPrefill, "a prefiller takes only decoders' orders");
  std::vector<Sequence> sequences;
  sequences.reserve(requests.size());
  for (Request& request : requests) sequences.push_back(check_request(std::move(request), info()));
  return impl_->submit(std::move(sequences));
}

AcceptedOrder Engine::fill(std::span<const std::byte> order) {
  require<InvalidInput>(info().role == EngineRole::kPrefill, "only a prefiller takes orders");
  PrefillRequest decoded = decode_prefill_request(order, info().handoff_settings);
  std::vector<Sequence> sequences;
  sequences.push_back(check_request(
      {.prompt = std::move(decoded.tokens), .cache_salt = std::move(decoded.cache_salt)}, info()));
  sequences.front().reservation = std::move(decoded.reservation);
  const int tokens = sequences.front().known_length();
  return {impl_->submit(std::move(sequences)).front(), tokens};
}

void Engine::reorder(RequestId request) { impl_->queue->reorder(request); }

std::vector<HandoffEvent> Engine::poll_handoffs(std::chrono::duration<double> timeout) {
  return impl_->queue->poll_handoffs(timeout);
}

void Engine::cancel(RequestId request) { impl_->queue->cancel(request); }

void Engine::guide(RequestId request, TokenMasks masks) {
  check_masks(masks, info().vocab_size, info().num_speculative_tokens + 1);
  impl_->queue->guide({request, std::move(masks)});
}

std::vector<Output> Engine::poll(std::chrono::duration<double> timeout) {
  return impl_->queue->poll(timeout);
}

void Engine::close() { impl_->close(); }

bool Engine::wait_until_closed(std::chrono::duration<double> timeout) {
  return impl_->queue->wait_until_closed(timeout);
}

EngineLoad Engine::load() const { return impl_->aggregator->load(); }

const EngineInfo& Engine::info() const { return impl_->info; }

EngineStats Engine::stats() const { return impl_->queue->stats(); }

}  // namespace shunter
