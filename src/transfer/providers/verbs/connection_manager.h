#pragma once

#include <map>

#include "base/deadline.h"
#include "transfer/providers/verbs/bootstrap_queue_pair.h"

namespace shunter::transfer::verbs {

/// Two RC queue pairs to a peer. A message and a write's immediate each consume a posted receive, but the
/// first needs a buffer and the second none, so they draw on different shared receive queues.
struct Connection {
  QueuePair messages;
  QueuePair writes;
};

/// Makes, replaces and retires an endpoint's connections.
class ConnectionManager {
 public:
  struct Queues {
    ibv_cq* completion_queue;
    ibv_srq* messages;
    ibv_srq* immediates;
    int write_depth;
  };

  ConnectionManager(const Port& port, const Queues& queues);

  [[nodiscard]] Bytes address() const;
  void connect(Peer peer, ByteView address);
  void disconnect(Peer peer);
  /// Returns null until the handshake has finished. Only these calls resend a hello that was lost.
  Connection* connection_to(Peer peer);

  /// Handles a completion of the UD queue pair. It may retire a connection, so no queue pair may have
  /// unposted work requests.
  void complete_hello(const ibv_wc& completion);
  /// Call this only when the completion queue is empty, since destroying a queue pair discards its
  /// completions.
  void destroy_retired();

 private:
  struct Link {
    Address remote;
    Owned<ibv_ah> address_handle;
    Handshake handshake;
    std::unique_ptr<Connection> connection;
    Deadline next_hello{Seconds(0)};
  };

  struct Retired {
    std::unique_ptr<Connection> connection;
    Deadline flushed;
  };

  Link& link_to(const Address& remote);
  void retire(Link& link);
  void renew(Link& link);
  void send_hello(Link& link);

  const Port& port_;
  Queues queues_;
  // Keyed by the remote identity. A link is never erased, so that late hellos can be told from new ones.
  std::map<uint64_t, Link> links_;
  std::vector<Link*> peers_;
  std::vector<Retired> retired_;
  BootstrapQueuePair bootstrap_;
};

}  // namespace shunter::transfer::verbs
