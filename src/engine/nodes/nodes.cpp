#include "engine/nodes/nodes.h"

namespace shunter {
namespace {

constexpr size_t kMaxMessageBytes = size_t{1} << 30;
constexpr Seconds kShutdownMessageTimeout{0.2};
constexpr Seconds kMaxHeartbeatInterval{0.5};

}  // namespace

Nodes::Nodes(const NodeSettings& settings, Links links, ShutdownState& shutdown)
    : count_(settings.count),
      node_rank_(settings.rank),
      ranks_each_(settings.ranks_each),
      timeout_(settings.timeout),
      links_(std::move(links)),
      shutdown_(shutdown) {
  shutdown_.listen([this](const std::exception* cause) { broadcast_shutdown(cause); });
}

void Nodes::listen(Handler handler) {
  handler_ = std::move(handler);
  for (const auto& [node, link] : links_)
    receive_threads_.emplace_back(&Nodes::receive_loop, this, node, std::ref(*link));
}

std::string Nodes::label(int node) const {
  if (ranks_each_ == 1) return text("node ", node, " (rank ", node, ")");
  return text("node ", node, " (ranks ", node * ranks_each_, " to ", (node + 1) * ranks_each_ - 1, ")");
}

void Nodes::send(int node, MessageType type, ByteView body) {
  try {
    links_.at(node)->send(type, body, timeout_);
  } catch (const Error& error) {
    // A node that failed has sent its cause. The pause lets the receive thread report that first.
    std::this_thread::sleep_for(kShutdownMessageTimeout);
    shutdown_.fail(std::make_exception_ptr(Error(text(label(node), ' ', error.what()))));
  }
}

void Nodes::receive_loop(int node, Link& link) {
  const Seconds heartbeat = std::min(kMaxHeartbeatInterval, timeout_ / 4);
  try {
    for (Deadline next_heartbeat(heartbeat), silence_deadline(timeout_); !closing_;) {
      // The deadline is checked before the read, so that a peer is not blamed for time during which this
      // process was suspended.
      const bool last_chance = silence_deadline.passed();
      const std::optional<Message> message = link.receive(heartbeat, kMaxMessageBytes);
      require(message || !last_chance, "was silent for ", timeout_.count(), " s");
      if (message) silence_deadline = Deadline(timeout_);
      if (message && message->type == MessageType::kGoodbye) return shutdown_.finish();
      if (message && message->type == MessageType::kFailure)
        return shutdown_.fail(unpack_failure(message->body));
      if (message && message->type != MessageType::kHeartbeat) handler_(*message);
      if (!next_heartbeat.passed()) continue;
      link.try_send(MessageType::kHeartbeat);
      next_heartbeat = Deadline(heartbeat);
    }
  } catch (const std::exception& error) {
    shutdown_.fail(std::make_exception_ptr(Error(text(label(node), ' ', error.what()))));
  }
}

void Nodes::broadcast_shutdown(const std::exception* cause) {
  for (const auto& [node, link] : links_) {
    try {
      if (cause != nullptr) link->send(MessageType::kFailure, pack_failure(*cause), kShutdownMessageTimeout);
      if (cause == nullptr && leads()) link->send(MessageType::kGoodbye, {}, kShutdownMessageTimeout);
    } catch (const Error&) {  // The peer has exited, or will see the link close.
    }
    link->shutdown_write();
  }
}

void Nodes::close() {
  leads() ? shutdown_.finish()
          : shutdown_.fail(std::make_exception_ptr(Error(label(node_rank_) + " was shut down")));
  closing_ = true;
  receive_threads_.clear();
}

}  // namespace shunter
