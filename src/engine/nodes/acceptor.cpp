#include "engine/nodes/acceptor.h"

#include <sys/socket.h>

#include "base/log.h"
#include "engine/nodes/rendezvous.h"
#include "engine/nodes/socket_peer.h"

namespace shunter {
namespace {

// Idle connections must not use up the file descriptors, so past this limit the oldest is dropped. By then it
// has had several times the polls that a handshake takes, and a real node reconnects.
constexpr size_t kMaxPendingConnections = 256;
constexpr int kAcceptsPerPoll = 16;

constexpr size_t kMaxLogLines = 100;

}  // namespace

Acceptor::Connection::Connection(Descriptor socket, const std::string& secret)
    : link(std::make_unique<Link>(std::move(socket))),
      host(peer_host(link->socket())),
      handshake(*link, Handshake::Side::kNode0, secret) {}

std::optional<Acceptor::JoinedNode> Acceptor::poll() {
  accept_some();
  std::optional<JoinedNode> joined;
  for (auto next = connections_.begin(); next != connections_.end() && !joined; ++next)
    joined = advance(*next);
  connections_.remove_if([](const Connection& connection) { return !connection.link; });
  return joined;
}

void Acceptor::accept_some() {
  for (int accepted = 0; accepted < kAcceptsPerPoll; ++accepted) {
    Descriptor socket(accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) return;
    connections_.emplace_back(std::move(socket), secret_);
    if (connections_.size() <= kMaxPendingConnections) continue;
    drop(connections_.front(), "was the oldest of too many");
    connections_.pop_front();
  }
}

std::optional<Acceptor::JoinedNode> Acceptor::advance(Connection& connection) {
  try {
    if (!connection.handshake.done()) {
      connection.handshake.advance(Seconds(0));
    } else if (std::optional<Message> hello =
                   connection.link->receive(Seconds(0), kMaxHandshakeMessageBytes)) {
      return JoinedNode{std::move(connection.link), std::move(hello->body)};
    }
    require(!connection.deadline.passed(), "did not finish the handshake within ", kHandshakeTimeout.count(),
            " s");
  } catch (const AuthenticationError& error) {
    const InvalidInput refusal("node 0 belongs to another job, or runs another version of Shunter");
    send_best_effort(*connection.link, MessageType::kFailure, pack_failure(refusal));
    drop(connection, error.what());
  } catch (const Error& error) {
    drop(connection, error.what());
  }
  return std::nullopt;
}

/// Each pair of a host and a reason is logged once, however often the host reconnects.
void Acceptor::drop(Connection& connection, const std::string& reason) {
  connection.link.reset();
  const std::string line =
      text("node 0 dropped a connection from ", connection.host, ", and goes on waiting: it ", reason);
  if (logged_.size() < kMaxLogLines && logged_.insert(line).second) log_warning(line);
}

}  // namespace shunter
