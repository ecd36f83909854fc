#pragma once

#include <mutex>

#include "engine/front_link/channel.h"
#include "engine/front_link/protocol.h"

namespace shunter::front_link {

/// An Engine in another process, with the same methods. It sees only the results of its own requests.
class EngineClient {
 public:
  explicit EngineClient(Sockets sockets);

  std::vector<RequestId> submit(const std::vector<Request>& requests);
  void cancel(RequestId request) { send(Command::kCancel, request); }
  void guide(RequestId request, const TokenMasks& masks);
  void pause(RequestId request) { send(Command::kPause, request); }
  void unpause(RequestId request) { send(Command::kUnpause, request); }
  /// Returns a bounded number of outputs, so `ready_descriptor` may stay readable.
  std::vector<Output> poll(Seconds timeout);
  std::vector<HandoffEvent> poll_handoffs(Seconds timeout);
  [[nodiscard]] int ready_descriptor() const { return ready_.number(); }
  AcceptedOrder fill(ByteView order);
  void reorder(RequestId request) { send(Command::kReorder, request); }

  /// Cancels this client's requests. The engine goes on for the others.
  void close();
  bool wait_until_closed(Seconds timeout);

  [[nodiscard]] const EngineInfo& info() const { return info_; }
  EngineStats stats();
  EngineLoad load();
  CacheChanges cache_changes(uint64_t since);

 private:
  struct Results {
    explicit Results(Descriptor socket) : channel(std::move(socket)) {}

    std::mutex mutex;
    Channel channel;
    std::optional<std::string> failure;
  };

  void send(Command command, const auto&... arguments) {
    const std::scoped_lock lock(commanding_);
    commands_.queue(command, arguments...);
    flush_commands();
  }
  template <typename Result>
  Result call(Command command, const auto&... arguments);
  template <typename Item>
  static std::vector<Item> receive(Results& results, Seconds timeout);
  void flush_commands();
  [[noreturn]] void give_up(const char* awaited);

  std::mutex commanding_;
  Channel commands_;
  Results outputs_;
  Results handoffs_;
  Descriptor ready_;  // An epoll instance that watches the two above.
  EngineInfo info_;
};

}  // namespace shunter::front_link
