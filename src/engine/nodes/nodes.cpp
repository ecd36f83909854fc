#include "engine/nodes/nodes.h"

namespace shunter {
namespace {

constexpr size_t kLargestMessage = size_t{1} << 30;
constexpr Seconds kLastWordsTime{0.2};
constexpr Seconds kLongestBeat{0.5};

}  // namespace

Nodes::Nodes(const EngineOptions& options, Links links, Ending& ending)
    : count_(options.nnodes),
      own_(options.node_rank),
      ranks_each_(options.tensor_parallel_size * options.data_parallel_size / options.nnodes),
      timeout_(options.distributed_timeout_seconds),
      links_(std::move(links)),
      ending_(ending) {
  ending_.listen([this](const std::exception* cause) { pass_on(cause); });
}

void Nodes::listen(Handler handler) {
  handler_ = std::move(handler);
  for (const auto& [node, link] : links_) watchers_.emplace_back(&Nodes::watch, this, node, std::ref(*link));
}

std::string Nodes::label(int node) const {
  if (ranks_each_ == 1) return text("node ", node, " (rank ", node, ")");
  return text("node ", node, " (ranks ", node * ranks_each_, " to ", (node + 1) * ranks_each_ - 1, ")");
}

void Nodes::send(int node, Topic topic, ByteView body) {
  try {
    links_.at(node)->send(topic, body, timeout_);
  } catch (const Error& error) {
    // A node that went with a reason has sent it, and the link's watcher is about to read that.
    std::this_thread::sleep_for(kLastWordsTime);
    ending_.fail(std::make_exception_ptr(Error(text(label(node), ' ', error.what()))));
  }
}

void Nodes::watch(int node, Link& link) {
  const Seconds beat = std::min(kLongestBeat, timeout_ / 4);
  try {
    for (Deadline next_beat(beat), patience(timeout_); !closing_;) {
      // Looked at before reading, so that time for which this process was stopped is not held against
      // another.
      const bool last_chance = patience.passed();
      const std::optional<Message> message = link.receive(beat, kLargestMessage);
      require(message || !last_chance, "was silent for ", timeout_.count(), " s");
      if (message) patience = Deadline(timeout_);
      if (message && message->topic == Topic::kGoodbye) return ending_.finish();
      if (message && message->topic == Topic::kFailure) return ending_.fail(unpack_failure(message->body));
      if (message && message->topic != Topic::kBeat) handler_(*message);
      if (!next_beat.passed()) continue;
      link.try_send(Topic::kBeat);
      next_beat = Deadline(beat);
    }
  } catch (const std::exception& error) {
    ending_.fail(std::make_exception_ptr(Error(text(label(node), ' ', error.what()))));
  }
}

void Nodes::pass_on(const std::exception* cause) {
  for (const auto& [node, link] : links_) {
    try {
      if (cause != nullptr) link->send(Topic::kFailure, pack_failure(*cause), kLastWordsTime);
      if (cause == nullptr && leads()) link->send(Topic::kGoodbye, {}, kLastWordsTime);
    } catch (const Error&) {  // It has gone, or it will see the link close.
    }
    link->hang_up();
  }
}

void Nodes::close() {
  leads() ? ending_.finish() : ending_.fail(std::make_exception_ptr(Error(label(own_) + " was shut down")));
  closing_ = true;
  watchers_.clear();
}

}  // namespace shunter
