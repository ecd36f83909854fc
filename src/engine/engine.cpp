#include "shunter/engine.h"

#include <utility>

#include "engine/cluster.h"
#include "engine/options.h"
#include "engine/request_check.h"
#include "engine/worker.h"

namespace shunter {

class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& options)
      : node(options.node_rank),
        mailbox(std::make_shared<Mailbox>(EngineStats(), options.max_waiting_requests)) {
    std::unique_ptr<Cluster> cluster = Cluster::start(options, mailbox);
    info = cluster->info();
    reports = cluster->reports();
    auto replicas = std::make_unique<Replicas>(options.data_parallel_size, cluster->capacity(),
                                               options.enable_prefix_caching);
    std::vector<Output> none;
    mailbox->publish(none, replicas->stats());
    cluster->ending().listen([mailbox = mailbox](const std::exception* cause) {
      cause != nullptr ? mailbox->fail(cause->what()) : mailbox->close();
    });
    worker_.emplace(mailbox, std::move(replicas), std::move(cluster), kShutdownPatience);
  }

  std::vector<RequestId> submit(std::vector<std::unique_ptr<Sequence>> sequences) const {
    require<InvalidInput>(node == 0, "requests go to node 0, but this is node ", node);
    return mailbox->submit(std::move(sequences));
  }

  void close() {
    const std::scoped_lock lock(closing_);
    worker_.reset();
  }

  const int node;
  EngineInfo info;
  std::shared_ptr<const Reports> reports;
  std::shared_ptr<Mailbox> mailbox;

 private:
  std::mutex closing_;
  std::optional<Worker> worker_;
};

Engine::Engine(const EngineOptions& options) : impl_(std::make_unique<Impl>(resolve_options(options))) {}

Engine::~Engine() = default;

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  require<InvalidInput>(info().role != EngineRole::kPrefill, "a prefiller takes only decoders' orders");
  std::vector<std::unique_ptr<Sequence>> sequences;
  sequences.reserve(requests.size());
  for (Request& request : requests) sequences.push_back(check_request(std::move(request), info()));
  return impl_->submit(std::move(sequences));
}

AcceptedOrder Engine::fill(std::span<const std::byte> order) {
  require<InvalidInput>(info().role == EngineRole::kPrefill, "only a prefiller takes orders");
  PrefillOrder decoded = decode_prefill_order(order, info().handoff_settings);
  std::vector<std::unique_ptr<Sequence>> sequences;
  sequences.push_back(check_request(
      {.prompt = std::move(decoded.tokens), .cache_salt = std::move(decoded.cache_salt)}, info()));
  sequences.front()->reservation = std::move(decoded.reservation);
  const int tokens = sequences.front()->known_length();
  return {impl_->submit(std::move(sequences)).front(), tokens};
}

void Engine::reorder(RequestId request) { impl_->mailbox->reorder(request); }

std::vector<HandoffEvent> Engine::poll_handoffs(std::chrono::duration<double> timeout) {
  return impl_->mailbox->poll_handoffs(timeout);
}

void Engine::cancel(RequestId request) { impl_->mailbox->cancel(request); }

void Engine::guide(RequestId request, TokenMasks masks) {
  check_masks(masks, info().vocab_size, info().num_speculative_tokens + 1);
  impl_->mailbox->guide({request, std::move(masks)});
}

std::vector<Output> Engine::poll(std::chrono::duration<double> timeout) {
  return impl_->mailbox->poll(timeout);
}

void Engine::close() { impl_->close(); }

bool Engine::wait_until_closed(std::chrono::duration<double> timeout) {
  return impl_->mailbox->wait_until_closed(timeout);
}

EngineLoad Engine::load() const { return impl_->reports->load(); }

const EngineInfo& Engine::info() const { return impl_->info; }

EngineStats Engine::stats() const { return impl_->mailbox->stats(); }

}  // namespace shunter
