#include <algorithm>
#include <thread>

#include "bench/exchange/cluster.h"
#include "comm/expert_parallel/exchange_core.h"

namespace shunter::bench {
namespace {

using namespace std::chrono_literals;
using transfer::Buffer;
using transfer::CompletionEvent;
using transfer::Peer;

struct Count {
  std::atomic<int64_t> bytes = 0;
  std::atomic<int64_t> last_ns = 0;
};

/// Passes messages on, so that the handshakes are real, but only counts writes.
class CountingEndpoint final : public transfer::Endpoint {
 public:
  CountingEndpoint(std::unique_ptr<Endpoint> inner, Count& count) : inner_(std::move(inner)), count_(count) {}

  bool write(const transfer::WriteRequest& request, void* context) override {
    posted_.push_back(context);
    bytes_ += request.from.bytes;
    return true;
  }

  void flush() override {
    if (bytes_ == 0) return;
    count_.last_ns = comm::now_ns();
    count_.bytes += std::exchange(bytes_, 0);
  }

  int poll(std::span<CompletionEvent> events) override {
    int count = inner_->poll(events);
    for (; count < std::ssize(events) && !posted_.empty(); posted_.pop_back())
      events[count++] = {.context = posted_.back()};
    return count;
  }

  void stop() override { inner_->stop(); }
  [[nodiscard]] transfer::Bytes address() const override { return inner_->address(); }
  [[nodiscard]] int64_t max_write_bytes() const override { return inner_->max_write_bytes(); }
  std::unique_ptr<transfer::Registration> register_memory(const transfer::MemoryRange& range) override {
    return inner_->register_memory(range);
  }
  void connect(Peer peer, transfer::ByteView address) override { inner_->connect(peer, address); }
  void disconnect(Peer peer) override { inner_->disconnect(peer); }
  bool send(Peer peer, const Buffer& message, void* context) override {
    return inner_->send(peer, message, context);
  }
  bool receive(const Buffer& buffer, void* context) override { return inner_->receive(buffer, context); }

 private:
  std::unique_ptr<Endpoint> inner_;
  Count& count_;
  std::vector<void*> posted_;
  int64_t bytes_ = 0;
};

std::unique_ptr<comm::ExchangeCore> open_rank(const ExchangeCase& shape, int rank,
                                              const comm::AllGather& all_gather, Count& count) {
  const comm::GroupOptions options{.rank = rank,
                                   .ranks = shape.ranks,
                                   .all_gather = all_gather,
                                   .ranks_per_node = shape.ranks_per_node,
                                   .transfer = {.provider = "local"}};
  comm::GroupState::Parts parts;
  if (rank == 0) {
    std::unique_ptr<transfer::Endpoint>& endpoint =
        parts.hardware.emplace(transfer::open_hardware(options.transfer)).endpoints[0];
    endpoint = std::make_unique<CountingEndpoint>(std::move(endpoint), count);
  }
  return std::make_unique<comm::ExchangeCore>(std::make_shared<comm::GroupState>(options, std::move(parts)),
                                              options_of(shape));
}

/// Packs real tokens once, and returns the writes that this asked for.
std::vector<comm::LinkWrite> pack(const ExchangeCase& shape, comm::ExchangeCore& core) {
  const comm::Plan& plan = core.plan();
  const std::vector<int32_t> routes = draw_routes(shape, 0, 0);
  const std::vector<std::byte> values(int64_t{shape.tokens} * plan.result_bytes);
  const comm::Tokens tokens{.count = shape.tokens, .values = values.data(), .experts = routes.data()};
  const uint32_t place = plan.state().commands % comm::HostLayout::kCommands;
  core.backend().run(plan, comm::IndexTokens{0, tokens}, 0, nullptr);
  core.backend().run(plan, comm::PackTokens{0, tokens}, 1, nullptr);
  const comm::LinkWrite* writes = plan.host_layout.writes.in(plan.host_buffer) + place * plan.links;
  return {writes, writes + plan.links};
}

}  // namespace

double measure_proxy(const ExchangeCase& shape) {
  constexpr int kDispatches = 2001;
  Count count;
  const std::vector<comm::AllGather> gathers = comm::gather_between_threads(shape.ranks, Seconds(60));
  std::vector<std::unique_ptr<comm::ExchangeCore>> cores(shape.ranks);
  on_ranks(shape.ranks, [&](int rank) { cores[rank] = open_rank(shape, rank, gathers[rank], count); });
  const comm::Plan& plan = cores[0]->plan();
  require<InvalidInput>(plan.links > 0, "one node of ", shape.ranks, " ranks has no proxy");

  const std::vector<comm::LinkWrite> writes = pack(shape, *cores[0]);
  int64_t bytes = 0;
  for (const comm::LinkWrite& write : writes) bytes += write.bytes;
  const auto await_dispatches = [&](int dispatches) {
    for (const Deadline deadline(10s); count.bytes < dispatches * bytes; std::this_thread::yield()) {
      require(!deadline.passed(), "the proxy wrote ", count.bytes, " of ", dispatches * bytes, " bytes");
    }
  };
  await_dispatches(1);

  std::vector<double> times(kDispatches);
  for (int done = 0; done < kDispatches; ++done) {
    // The pause stands for the rest of a layer.
    for (const Deadline pause(100us); !pause.passed();) std::this_thread::yield();
    const int64_t start = comm::now_ns();
    comm::post_to_proxy({}, plan, {comm::Phase::kDispatch, 0}, [&](int link) { return writes[link]; });
    await_dispatches(done + 2);
    times[done] = static_cast<double>(count.last_ns - start) / 1e9;
  }
  on_ranks(shape.ranks, [&](int rank) { cores[rank].reset(); });
  std::ranges::sort(times);
  return times[kDispatches / 2];
}

}  // namespace shunter::bench
