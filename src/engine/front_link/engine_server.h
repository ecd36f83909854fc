#pragma once

#include <list>
#include <mutex>
#include <set>
#include <thread>
#include <unordered_map>
#include <variant>

#include "engine/front_link/channel.h"
#include "engine/front_link/protocol.h"

namespace shunter::front_link {

/// Serves an engine to EngineClients, and takes over its polling. Each client has a thread for its commands,
/// so a long prompt delays no other. One more thread sends each result to the client that owns its request.
class EngineServer {
 public:
  /// A client's requests are paused while more than `max_unsent_bytes` of its results wait for room in its
  /// sockets. The default is about 8,000 tokens.
  explicit EngineServer(Engine& engine, size_t max_unsent_bytes = 512 << 10);
  ~EngineServer();
  EngineServer(const EngineServer&) = delete;
  EngineServer& operator=(const EngineServer&) = delete;

  /// Returns the client's ends of a new link. Once they are closed, that client's requests are cancelled.
  Sockets connect();

 private:
  struct Client {
    explicit Client(Sockets sockets);

    Channel commands;  // Only `thread` reads and writes it. The server's mutex guards the rest.
    Channel outputs;
    Channel handoffs;
    std::unordered_map<RequestId, bool> requests;  // The value says whether the client has paused it.
    bool behind = false;
    bool gone = false;
    std::jthread thread;
  };

  /// A result may come before the submission that made its request has returned the id.
  struct EarlyResult {
    std::variant<Output, HandoffEvent> result;
    uint64_t submissions = 0;  // Only one of the submissions numbered below this can claim it.
  };

  // These run on a client's thread.
  void serve(Client& client);
  void execute(Client& client, Decoder& command);
  /// Calls `submit`, and makes `client` the owner of the ids that it returns.
  std::vector<RequestId> submit_for(Client& client, const std::function<std::vector<RequestId>()>& submit);
  void set_paused(Client& client, RequestId request, bool paused);

  void dispatch(const std::stop_token& stop);
  void wait_for_work(bool engine_lives);
  void wake_dispatcher() const;

  // These need the mutex.
  /// Returns false if the request has no owner.
  template <typename Result>
  bool deliver(const Result& result);
  template <typename Result>
  void deliver_all(std::vector<Result> results);
  void deliver_early_results();
  void report_failure(Client& client) const;
  void flush(Client& client);

  Engine& engine_;
  const size_t max_unsent_bytes_;
  Descriptor wake_;
  std::mutex mutex_;
  std::list<Client> clients_;
  std::unordered_map<RequestId, Client*> owners_;
  uint64_t submissions_ = 0;
  std::set<uint64_t> open_submissions_;
  std::vector<EarlyResult> early_results_;
  std::optional<std::string> failure_;
  std::jthread dispatcher_;
};

}  // namespace shunter::front_link
