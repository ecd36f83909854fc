#pragma once

#include <map>

#include "base/deadline.h"
#include "transfer/verbs/greeter.h"

namespace shunter::transfer::verbs {

/// Two reliable connections to a peer. A message and a write's immediate each use up a posted receive, but
/// the first needs a buffer and the second none, so they draw on different receive queues.
struct Connection {
  QueuePair messages;
  QueuePair writes;
};

/// Makes, replaces and retires an endpoint's connections.
class Links {
 public:
  struct Queues {
    ibv_cq* completions;
    ibv_srq* messages;
    ibv_srq* immediates;
    int write_depth;
  };

  Links(const Port& port, const Queues& queues);

  [[nodiscard]] Bytes address() const;
  void connect(Peer peer, ByteView address);
  void disconnect(Peer peer);
  /// Null while it is coming up, which only these calls keep trying for.
  Connection* connection_to(Peer peer);

  /// Takes a completion of the datagram queue pair. It may retire a connection, so none may hold a chain.
  void complete_greeting(const ibv_wc& completion);
  /// To be called when the completion queue is empty: destroying a queue pair discards its completions.
  void destroy_retired();

 private:
  struct Link {
    Address remote;
    Owned<ibv_ah> route;
    Handshake handshake;
    std::unique_ptr<Connection> connection;
    Deadline next_greeting{Seconds(0)};
  };

  struct Retired {
    std::unique_ptr<Connection> connection;
    Deadline flushed;
  };

  Link& link_to(const Address& remote);
  void retire(Link& link);
  void renew(Link& link);
  void greet(Link& link);

  const Port& port_;
  Queues queues_;
  std::map<uint64_t, Link> links_;  // By identity. A link is kept, to tell its late greetings from new ones.
  std::vector<Link*> peers_;
  std::vector<Retired> retired_;
  Greeter greeter_;
};

}  // namespace shunter::transfer::verbs
