#pragma once

#include <atomic>
#include <thread>

#include "engine/common/shutdown_state.h"
#include "engine/nodes/rendezvous.h"

namespace shunter {

/// This process's place among those that serve one model, and its links: node 0 has one to each of the
/// others. They carry no activations.
///
/// A node that closes its link or falls silent ends the engine, and an ending is passed on to all nodes.
class Nodes {
 public:
  /// Called on a link's own thread. An exception from it ends the engine.
  using Handler = std::function<void(const Message& message)>;

  Nodes(const NodeSettings& settings, Links links, ShutdownState& shutdown);
  ~Nodes() { close(); }
  Nodes(const Nodes&) = delete;
  Nodes& operator=(const Nodes&) = delete;

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int ranks_each() const { return ranks_each_; }
  [[nodiscard]] int first_rank() const { return node_rank_ * ranks_each_; }
  [[nodiscard]] bool leads() const { return node_rank_ == 0; }

  void listen(Handler handler);
  /// Any thread may call it. A failure ends the engine.
  void send(int node, MessageType type, ByteView body);
  /// Ends the engine, which is a failure unless this is node 0. On return the handler is not running.
  void close();

 private:
  /// Such as "node 1 (ranks 4 to 7)".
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
