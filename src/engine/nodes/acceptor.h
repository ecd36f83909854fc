#pragma once

#include <list>
#include <memory>
#include <set>

#include "engine/nodes/handshake.h"

namespace shunter {

/// Node 0's listening socket, and the connections that have yet to prove that they belong to the job.
///
/// Anything can connect to a port. So no call blocks on a connection, and one that fails the handshake is
/// logged and dropped.
class Acceptor {
 public:
  /// An authenticated node, with the body of its kHello.
  struct JoinedNode {
    std::unique_ptr<Link> link;
    Bytes hello;
  };

  Acceptor(Descriptor listener, std::string secret)
      : listener_(std::move(listener)), secret_(std::move(secret)) {}

  /// Accepts new connections and reads at most one message from each. Returns the first node that has both
  /// authenticated and sent its kHello.
  std::optional<JoinedNode> poll();
  [[nodiscard]] bool empty() const { return connections_.empty(); }

 private:
  struct Connection {
    Connection(Descriptor socket, const std::string& secret);

    std::unique_ptr<Link> link;  // Null once the node has joined or been dropped.
    std::string host;
    Handshake handshake;
    Deadline deadline{kHandshakeTimeout};
  };

  void accept_some();
  std::optional<JoinedNode> advance(Connection& connection);
  void drop(Connection& connection, const std::string& reason);

  Descriptor listener_;
  std::string secret_;
  std::list<Connection> connections_;  // Oldest first.
  std::set<std::string> logged_;
};

}  // namespace shunter
