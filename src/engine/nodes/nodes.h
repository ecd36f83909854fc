#pragma once

#include <atomic>
#include <thread>

#include "engine/common/shutdown_state.h"
#include "engine/nodes/rendezvous.h"

namespace shunter {

/// This process's position among the nodes that serve one model, and its control links. Node 0 has a link to
/// each other node. The links carry no activations.
///
/// A node that closes its link or misses its heartbeats shuts the engine down, and every shutdown is passed
/// on to all nodes.
class Nodes {
 public:
  /// Runs on the link's receive thread. If it throws, the engine shuts down.
  using Handler = std::function<void(const Message& message)>;

  Nodes(const NodeSettings& settings, Links links, ShutdownState& shutdown);
  ~Nodes() { close(); }
  Nodes(const Nodes&) = delete;
  Nodes& operator=(const Nodes&) = delete;

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int ranks_each() const { return ranks_each_; }
  [[nodiscard]] int first_rank() const { return node_rank_ * ranks_each_; }
  [[nodiscard]] bool leads() const { return node_rank_ == 0; }

  /// Starts a thread for each link, which receives messages and sends heartbeats.
  void listen(Handler handler);
  /// Thread-safe. A failure shuts the engine down instead of throwing.
  void send(int node, MessageType type, ByteView body);
  /// Shuts the engine down, which counts as a failure on every node but node 0. When it returns, no handler
  /// is running.
  void close();

 private:
  /// Names a node for error messages, such as "node 1 (ranks 4 to 7)".
  [[nodiscard]] std::string label(int node) const;
  void receive_loop(int node, Link& link);
  void broadcast_shutdown(const std::exception* cause);

  int count_;
  int node_rank_;
  int ranks_each_;
  Seconds timeout_;
  Links links_;
  ShutdownState& shutdown_;
  Handler handler_;
  std::atomic<bool> closing_ = false;
  std::vector<std::jthread> receive_threads_;
};

}  // namespace shunter
