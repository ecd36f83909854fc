#include "transfer/providers/verbs/connection_manager.h"

#include <algorithm>
#include <cstring>

namespace shunter::transfer::verbs {
namespace {

constexpr int kMessageDepth = 32;
constexpr Seconds kFirstHelloInterval{0.02};
constexpr Seconds kLongestHelloInterval{0.5};
// This is ample for a NIC to flush a shared receive that a closed connection had begun to fill.
constexpr Seconds kFlushTime{0.1};

}  // namespace

ConnectionManager::ConnectionManager(const Port& port, const Queues& queues)
    : port_(port), queues_(queues), bootstrap_(port, queues.completion_queue) {}

Bytes ConnectionManager::address() const {
  const ByteView bytes = std::as_bytes(std::span(&bootstrap_.address(), 1));
  return {bytes.begin(), bytes.end()};
}

void ConnectionManager::connect(Peer peer, ByteView address) {
  Address remote;
  require<InvalidInput>(address.size() == sizeof(remote), "a verbs address has ", sizeof(remote),
                        " bytes, not ", address.size());
  std::memcpy(&remote, address.data(), sizeof(remote));
  const std::string fault = bootstrap_.why_unreachable(remote);
  require<InvalidInput>(fault.empty(), "the peer's verbs address cannot be used: ", fault);
  const auto number = static_cast<size_t>(peer);
  peers_.resize(std::max(peers_.size(), number + 1));
  peers_[number] = &link_to(remote);
}

void ConnectionManager::disconnect(Peer peer) {
  const auto number = static_cast<size_t>(peer);
  if (number >= peers_.size() || peers_[number] == nullptr) return;
  retire(*peers_[number]);
  peers_[number]->handshake.close();
  peers_[number] = nullptr;
}

Connection* ConnectionManager::connection_to(Peer peer) {
  const auto number = static_cast<size_t>(peer);
  require(number < peers_.size() && peers_[number] != nullptr, "the link is cut");
  Link& link = *peers_[number];
  if (link.handshake.up()) return link.connection.get();
  if (!link.handshake.open()) {
    renew(link);
    link.handshake.start();
  }
  if (link.next_hello.passed()) {
    link.next_hello =
        Deadline(std::clamp(2 * link.next_hello.budget(), kFirstHelloInterval, kLongestHelloInterval));
    send_hello(link);
  }
  return nullptr;
}

void ConnectionManager::complete_hello(const ibv_wc& completion) {
  const std::optional<Datagram> datagram = bootstrap_.complete(completion);
  if (!datagram) return;
  Link& link = link_to(datagram->from);
  const Handshake::Steps steps = link.handshake.receive(datagram->hello);
  try {
    if (steps.renew) renew(link);
    if (steps.connect) {
      link.connection->messages.connect(port_, link.remote.port, datagram->messages);
      link.connection->writes.connect(port_, link.remote.port, datagram->writes);
    }
    if (steps.reply) send_hello(link);
  } catch (const Error&) {
    // One peer that cannot be reached must not stop the polling for the others. Its operations time out.
    retire(link);
    link.handshake.close();
  }
}

void ConnectionManager::destroy_retired() {
  std::erase_if(retired_, [](const Retired& old) {
    return old.connection->messages.idle() && old.connection->writes.idle() && old.flushed.passed();
  });
}

ConnectionManager::Link& ConnectionManager::link_to(const Address& remote) {
  return links_.try_emplace(remote.identity, Link{.remote = remote}).first->second;
}

void ConnectionManager::retire(Link& link) {
  if (!link.connection) return;
  link.connection->messages.enter_error_state();
  link.connection->writes.enter_error_state();
  retired_.push_back({std::move(link.connection), Deadline(kFlushTime)});
}

void ConnectionManager::renew(Link& link) {
  retire(link);
  link.connection = std::make_unique<Connection>(
      Connection{.messages = {port_, queues_.completion_queue, queues_.messages, kMessageDepth, 0},
                 .writes = {port_, queues_.completion_queue, queues_.immediates, queues_.write_depth,
                            IBV_ACCESS_REMOTE_WRITE}});
  link.next_hello = Deadline(Seconds(0));
}

void ConnectionManager::send_hello(Link& link) {
  if (!link.address_handle) {
    ibv_ah_attr address_handle = port_.address_attributes(link.remote.port);
    link.address_handle =
        own(ibv().create_ah(port_.domain(), &address_handle), "creating an address handle for the peer");
  }
  bootstrap_.send({.from = bootstrap_.address(),
                   .to = link.remote.identity,
                   .hello = link.handshake.hello(),
                   .messages = link.connection->messages.address(),
                   .writes = link.connection->writes.address()},
                  link.address_handle.get(), link.remote);
}

}  // namespace shunter::transfer::verbs
