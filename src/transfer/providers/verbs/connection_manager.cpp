#include "transfer/providers/verbs/connection_manager.h"

#include <algorithm>
#include <cstring>

namespace shunter::transfer::verbs {
namespace {

constexpr int kMessageDepth = 32;
constexpr Seconds kFirstGreetingPause{0.02};
constexpr Seconds kLongestGreetingPause{0.5};
// This is ample for a NIC to flush a shared receive that a closed connection had begun to fill.
constexpr Seconds kFlushTime{0.1};

}  // namespace

Links::Links(const Port& port, const Queues& queues)
    : port_(port), queues_(queues), greeter_(port, queues.completions) {}

Bytes Links::address() const {
  const ByteView bytes = std::as_bytes(std::span(&greeter_.address(), 1));
  return {bytes.begin(), bytes.end()};
}

void Links::connect(Peer peer, ByteView address) {
  Address remote;
  require<InvalidInput>(address.size() == sizeof(remote), "a verbs address has ", sizeof(remote),
                        " bytes, not ", address.size());
  std::memcpy(&remote, address.data(), sizeof(remote));
  const std::string fault = greeter_.fault_in(remote);
  require<InvalidInput>(fault.empty(), "the peer's verbs address cannot be used: ", fault);
  const auto number = static_cast<size_t>(peer);
  peers_.resize(std::max(peers_.size(), number + 1));
  peers_[number] = &link_to(remote);
}

void Links::disconnect(Peer peer) {
  const auto number = static_cast<size_t>(peer);
  if (number >= peers_.size() || peers_[number] == nullptr) return;
  retire(*peers_[number]);
  peers_[number]->handshake.close();
  peers_[number] = nullptr;
}

Connection* Links::connection_to(Peer peer) {
  const auto number = static_cast<size_t>(peer);
  require(number < peers_.size() && peers_[number] != nullptr, "the link is cut");
  Link& link = *peers_[number];
  if (link.handshake.up()) return link.connection.get();
  if (!link.handshake.open()) {
    renew(link);
    link.handshake.start();
  }
  if (link.next_greeting.passed()) {
    link.next_greeting =
        Deadline(std::clamp(2 * link.next_greeting.budget(), kFirstGreetingPause, kLongestGreetingPause));
    greet(link);
  }
  return nullptr;
}

void Links::complete_greeting(const ibv_wc& completion) {
  const std::optional<Datagram> datagram = greeter_.complete(completion);
  if (!datagram) return;
  Link& link = link_to(datagram->from);
  const Handshake::Steps steps = link.handshake.receive(datagram->greeting);
  try {
    if (steps.renew) renew(link);
    if (steps.join) {
      link.connection->messages.join(port_, link.remote.port, datagram->messages);
      link.connection->writes.join(port_, link.remote.port, datagram->writes);
    }
    if (steps.reply) greet(link);
  } catch (const Error&) {
    // One peer that cannot be reached must not stop the polling for the others. Its operations time out.
    retire(link);
    link.handshake.close();
  }
}

void Links::destroy_retired() {
  std::erase_if(retired_, [](const Retired& old) {
    return old.connection->messages.idle() && old.connection->writes.idle() && old.flushed.passed();
  });
}

Links::Link& Links::link_to(const Address& remote) {
  return links_.try_emplace(remote.identity, Link{.remote = remote}).first->second;
}

void Links::retire(Link& link) {
  if (!link.connection) return;
  link.connection->messages.cut();
  link.connection->writes.cut();
  retired_.push_back({std::move(link.connection), Deadline(kFlushTime)});
}

void Links::renew(Link& link) {
  retire(link);
  link.connection = std::make_unique<Connection>(
      Connection{.messages = {port_, queues_.completions, queues_.messages, kMessageDepth, 0},
                 .writes = {port_, queues_.completions, queues_.immediates, queues_.write_depth,
                            IBV_ACCESS_REMOTE_WRITE}});
  link.next_greeting = Deadline(Seconds(0));
}

void Links::greet(Link& link) {
  if (!link.route) {
    ibv_ah_attr route = port_.route_to(link.remote.port);
    link.route = own(ibv().create_ah(port_.domain(), &route), "finding a route to the peer");
  }
  greeter_.send({.from = greeter_.address(),
                 .to = link.remote.identity,
                 .greeting = link.handshake.greeting(),
                 .messages = link.connection->messages.address(),
                 .writes = link.connection->writes.address()},
                link.route.get(), link.remote);
}

}  // namespace shunter::transfer::verbs
