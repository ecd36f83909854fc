// NICs within one process: a write is a copy by the writer's polling thread.

#include <algorithm>
#include <chrono>
#include <random>
#include <utility>

#include "base/check.h"
#include "transfer/common/clock.h"
#include "transfer/common/encoding.h"
#include "transfer/providers/local/port.h"

namespace shunter::transfer {
namespace {

using local::Delivery;
using local::Port;

struct LocalRegistration final : Registration {
  LocalRegistration(Port& port, const MemoryRange& range) : port(port) {
    remote = {.address = reinterpret_cast<uintptr_t>(range.data), .key = port.add_region(range)};
  }
  ~LocalRegistration() override { port.remove_region(remote.key); }

  Port& port;
};

class LocalEndpoint final : public Endpoint {
 public:
  explicit LocalEndpoint(const Faults& faults)
      : max_delay_(faults.max_delay),
        latency_(faults.latency),
        random_(faults.seed),
        port_(Port::open(faults)) {
    events_.reserve(2048);
  }
  ~LocalEndpoint() override { port_->go_silent(); }
  void stop() override { port_->go_silent(); }

  [[nodiscard]] Bytes address() const override {
    Bytes bytes;
    Encoder(bytes).number(port_->number());
    return bytes;
  }

  [[nodiscard]] int64_t max_write_bytes() const override { return INT32_MAX; }

  std::unique_ptr<Registration> register_memory(const MemoryRange& range) override {
    return range.gpu ? nullptr : std::make_unique<LocalRegistration>(*port_, range);
  }

  void connect(Peer peer, ByteView address) override {
    Decoder decoder(address, "NIC address");
    const uint64_t number = decoder.number();
    decoder.expect_end();
    links_.resize(std::max(links_.size(), static_cast<size_t>(peer) + 1));
    link(peer) = Port::find(number);
    port_->set_known(number, true);
  }

  void disconnect(Peer peer) override {
    if (link(peer)) port_->set_known(link(peer)->number(), false);
    link(peer) = nullptr;
    for (std::vector<Packet>* packets : {&delayed_, &lost_}) {
      std::erase_if(*packets, [&](const Packet& packet) {
        if (packet.request.peer == peer) fail(packet, "the link was cut");
        return packet.request.peer == peer;
      });
    }
  }

  bool write(const WriteRequest& request, void* context) override { return post({request, context}); }

  bool send(Peer peer, const Buffer& message, void* context) override {
    return post({.request = {.peer = peer, .from = message}, .context = context, .is_message = true});
  }

  bool receive(const Buffer& buffer, void* context) override {
    port_->post_receive(buffer, context);
    return true;
  }

  int poll(std::span<CompletionEvent> events) override {
    if (!delayed_.empty()) deliver_due();
    if (taken_ == events_.size()) {
      events_.clear();
      taken_ = 0;
    }
    port_->collect(events_);
    const size_t count = std::min(events.size(), events_.size() - taken_);
    std::copy_n(events_.begin() + static_cast<ptrdiff_t>(taken_), count, events.begin());
    taken_ += count;
    if (taken_ >= 1024)
      events_.erase(events_.begin(), events_.begin() + static_cast<ptrdiff_t>(std::exchange(taken_, 0)));
    return static_cast<int>(count);
  }

 private:
  struct Packet {
    WriteRequest request;
    void* context = nullptr;
    bool is_message = false;
    Clock::time_point due;
  };

  std::shared_ptr<Port>& link(Peer peer) { return links_[static_cast<size_t>(peer)]; }

  void fail(const Packet& packet, const char* reason) {
    events_.push_back({.kind = CompletionEvent::Kind::kFailed, .context = packet.context, .error = reason});
  }

  bool post(Packet packet) {
    if ((max_delay_ + latency_).count() <= 0) return deliver(packet);
    const Seconds delay = latency_ + max_delay_ * std::uniform_real_distribution<>()(random_);
    packet.due = Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
    delayed_.insert(std::ranges::upper_bound(delayed_, packet.due, {}, &Packet::due), packet);
    return true;
  }

  void deliver_due() {
    const Clock::time_point now = Clock::now();
    std::erase_if(delayed_, [&](const Packet& packet) { return packet.due <= now && deliver(packet); });
  }

  /// Returns false if the target has no receive posted, so that delivery must be tried again.
  bool deliver(const Packet& packet) {
    Port* target = link(packet.request.peer).get();
    Delivery result = Delivery::kLost;
    if (target != nullptr && !port_->silent()) {
      result = packet.is_message ? target->send(packet.request.from)
                                 : target->write(port_->number(), packet.request);
    }
    if (result == Delivery::kDone) events_.push_back({.context = packet.context});
    if (result == Delivery::kLost) lost_.push_back(packet);  // As on a real fabric, no completion comes.
    if (result == Delivery::kBadKey) fail(packet, "its NIC refused the address or the key");
    if (result == Delivery::kUnknownWriter) fail(packet, "its NIC does not know this writer");
    return result != Delivery::kNoReceive;
  }

  Seconds max_delay_;
  Seconds latency_;
  std::mt19937_64 random_;
  std::shared_ptr<Port> port_;
  std::vector<std::shared_ptr<Port>> links_;  ///< Indexed by peer.
  std::vector<Packet> delayed_;               ///< Sorted by due time.
  std::vector<Packet> lost_;
  std::vector<CompletionEvent> events_;
  size_t taken_ = 0;  ///< How many of `events_` the engine has polled.
};

class LocalProvider final : public Provider {
 public:
  explicit LocalProvider(const Faults& faults) : faults_(faults) {
    for (const auto& [name, delay] :
         {std::pair{"max_delay", faults.max_delay}, {"latency", faults.latency}}) {
      require<InvalidInput>(delay.count() >= 0 && delay.count() <= 3600, name,
                            " must be 0 to 3600 s, but is ", delay.count(), " s");
    }
  }

  [[nodiscard]] std::vector<Nic> nics() const override { return {{.name = "local"}}; }

  std::unique_ptr<Endpoint> open(const std::string& /*nic*/) override {
    auto endpoint = std::make_unique<LocalEndpoint>(faults_);
    ++faults_.seed;  // Each NIC has its own delays.
    return endpoint;
  }

 private:
  Faults faults_;
};

}  // namespace

std::unique_ptr<Provider> local_provider(const Options& options) {
  return std::make_unique<LocalProvider>(options.faults);
}

}  // namespace shunter::transfer
