#include "shunter/engine.h"

#include <utility>

#include "engine/common/settings.h"
#include "engine/executor/distributed_executor.h"
#include "engine/executor/engine_loop.h"
#include "engine/scheduler/request_check.h"

namespace shunter {
namespace {

QueueLimits queue_limits(const EngineSettings& settings) {
  const SchedulerSettings& scheduler = settings.scheduler;
  const int64_t step_outputs =
      int64_t{settings.parallel.layout.data} * scheduler.max_num_seqs * (settings.speculation.drafts + 1);
  return {.waiting_requests = scheduler.max_waiting_requests,
          .waiting_tokens = scheduler.max_waiting_tokens,
          .outputs = std::max<int64_t>(8192, 4 * step_outputs)};
}

}  // namespace

class Engine::Impl {
 public:
  Impl(const EngineSettings& settings, const Progress& on_progress)
      : node(settings.nodes.rank),
        obeys_priority(settings.scheduler.obeys_priority),
        queue(std::make_shared<RequestQueue>(queue_limits(settings))) {
    std::unique_ptr<DistributedExecutor> executor = DistributedExecutor::start(settings, queue, on_progress);
    info = executor->info();
    info.page_tokens = kPageTokens;
    aggregator = executor->aggregator();
    const Capacity& capacity = executor->capacity();
    CacheSettings cache = settings.cache;
    if (info.role != EngineRole::kBoth && cache.prefix_caching) {
      const int64_t tokens = info.kv_cache_tokens * info.data_parallel_size + info.kv_offloading_tokens;
      cache_report = std::make_shared<CacheReport>(tokens / kPageTokens);
      cache.report = cache_report;
    }
    needs_snapshots = capacity.recurrent;
    auto scheduler = std::make_unique<DpScheduler>(settings.parallel.layout.data, capacity, cache,
                                                   settings.kv_transfer, executor->host_tier());
    std::vector<Output> none;
    queue->publish(none, scheduler->stats());
    executor->shutdown().listen([queue = queue](const std::exception* cause) {
      cause != nullptr ? queue->fail(cause->what()) : queue->close();
    });
    loop_.emplace(queue, std::move(scheduler), std::move(executor), kShutdownTimeout);
  }

  std::vector<RequestId> submit(std::vector<Sequence> sequences) const {
    require<InvalidInput>(node == 0, "requests go to node 0, but this is node ", node);
    if (!obeys_priority) {
      for (Sequence& sequence : sequences) sequence.priority = 0;
    }
    return queue->submit(std::move(sequences));
  }

  void close() {
    const std::scoped_lock lock(closing_);
    loop_.reset();
  }

  const int node;
  const bool obeys_priority;
  EngineInfo info;
  std::shared_ptr<const OutputAggregator> aggregator;
  std::shared_ptr<RequestQueue> queue;
  std::shared_ptr<CacheReport> cache_report;
  bool needs_snapshots = false;

 private:
  std::mutex closing_;
  std::optional<EngineLoop> loop_;
};

Engine::Engine(const EngineOptions& options)
    : impl_(std::make_unique<Impl>(resolve_settings(options), options.on_progress)) {}

Engine::~Engine() = default;

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  require<InvalidInput>(info().role != EngineRole::kPrefill, "a prefiller takes only decoders' orders");
  return impl_->submit(check_requests(std::move(requests), info()));
}

AcceptedOrder Engine::fill(std::span<const std::byte> order) {
  require<InvalidInput>(info().role == EngineRole::kPrefill, "only a prefiller takes orders");
  PrefillRequest decoded = decode_prefill_request(order, info().handoff_settings);
  std::vector<Request> requests;
  requests.push_back({.prompt = std::move(decoded.tokens),
                      .cache_salt = std::move(decoded.cache_salt),
                      .priority = decoded.priority});
  std::vector<Sequence> sequences = check_requests(std::move(requests), info());
  sequences.front().reservation = std::move(decoded.reservation);
  const int tokens = sequences.front().known_length();
  return {impl_->submit(std::move(sequences)).front(), tokens};
}

bool Engine::reset_prefix_cache(bool keeps_host_tier) {
  require<InvalidInput>(impl_->node == 0, "node 0 keeps the prefix cache, but this is node ", impl_->node);
  return impl_->queue->reset_prefix_cache(keeps_host_tier);
}

void Engine::reorder(RequestId request) { impl_->queue->reorder(request); }

CacheChanges Engine::cache_changes(uint64_t since) const {
  CacheChanges changes = impl_->cache_report ? impl_->cache_report->changes(since) : CacheChanges{};
  changes.needs_snapshots = impl_->needs_snapshots;
  return changes;
}

std::vector<HandoffEvent> Engine::poll_handoffs(std::chrono::duration<double> timeout) {
  return impl_->queue->poll_handoffs(timeout);
}

void Engine::cancel(RequestId request) { impl_->queue->cancel(request); }

void Engine::pause(RequestId request) { impl_->queue->set_paused({request, true}); }

void Engine::unpause(RequestId request) { impl_->queue->set_paused({request, false}); }

int Engine::ready_descriptor() const { return impl_->queue->ready_descriptor(); }

void Engine::guide(RequestId request, TokenMasks masks) {
  check_masks(masks, info().vocab_size, info().num_speculative_tokens + 1);
  impl_->queue->guide({request, std::make_shared<const TokenMasks>(std::move(masks))});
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
