#include "engine/front_link/engine_server.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>

#include "base/log.h"

namespace shunter::front_link {
namespace {

/// This can be long, because shutting a socket down ends the wait for its next command at once.
constexpr Seconds kIdleWait{3600};
/// Hosts tuned for fast networks give a socket megabytes by default, which would delay the back-pressure.
constexpr int kSocketBytes = 128 << 10;

void join_ends(Descriptor& one, Descriptor& other) {
  std::array<int, 2> ends{};
  require_system(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0,
                 "cannot make a link for a front process");
  setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &kSocketBytes, sizeof(kSocketBytes));
  one = Descriptor(ends[0]);
  other = Descriptor(ends[1]);
}

bool ends_request(const Output& output) { return output.finish != FinishReason::kNone; }
bool ends_request(const HandoffEvent& event) { return event.kind != HandoffEvent::Kind::kOrdered; }

void reply(Channel& channel, const auto& compute) {
  try {
    channel.queue(Status::kOk, compute());
  } catch (const InvalidInput& error) {
    channel.queue(Status::kInvalidInput, std::string(error.what()));
  } catch (const Overloaded& error) {
    channel.queue(Status::kOverloaded, std::string(error.what()));
  } catch (const Error& error) {
    channel.queue(Status::kError, std::string(error.what()));
  }
  require(channel.flush_all(kCommandTimeout), "it took no reply within ", kCommandTimeout.count(), " s");
}

}  // namespace

EngineServer::Client::Client(Sockets sockets)
    : commands(std::move(sockets.commands)),
      outputs(std::move(sockets.outputs)),
      handoffs(std::move(sockets.handoffs)) {}

EngineServer::EngineServer(Engine& engine, size_t max_unsent_bytes)
    : engine_(engine), max_unsent_bytes_(max_unsent_bytes), wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  require_system(static_cast<bool>(wake_), "cannot make an eventfd");
  dispatcher_ = std::jthread([this](const std::stop_token& stop) { dispatch(stop); });
}

EngineServer::~EngineServer() {
  dispatcher_.request_stop();
  wake_dispatcher();
  dispatcher_.join();
  for (Client& client : clients_) {
    client.commands.shut_down();
    client.thread.join();
  }
}

Sockets EngineServer::connect() {
  Sockets ours;
  Sockets theirs;
  join_ends(ours.commands, theirs.commands);
  join_ends(ours.outputs, theirs.outputs);
  join_ends(ours.handoffs, theirs.handoffs);
  const std::scoped_lock lock(mutex_);
  clients_.remove_if([](const Client& client) { return client.gone; });
  Client& client = clients_.emplace_back(std::move(ours));
  client.thread = std::jthread([this, &client] { serve(client); });
  if (failure_) report_failure(client);
  return theirs;
}

void EngineServer::serve(Client& client) {
  try {
    while (client.commands.read()) {
      while (std::optional<Decoder> command = client.commands.next()) execute(client, *command);
      client.commands.wait(POLLIN, kIdleWait);
    }
  } catch (const std::exception& error) {
    log_warning("closing the link to a front process: ", error.what());
  }
  const std::scoped_lock lock(mutex_);
  for (const auto& [request, paused] : std::exchange(client.requests, {})) {
    owners_.erase(request);
    engine_.cancel(request);
  }
  for (const Channel* channel : {&client.commands, &client.outputs, &client.handoffs}) channel->shut_down();
  client.gone = true;
}

void EngineServer::execute(Client& client, Decoder& command) {
  switch (command.take<Command>()) {
    case Command::kInfo:
      return reply(client.commands, [&] { return engine_.info(); });
    case Command::kStats:
      return reply(client.commands, [&] { return engine_.stats(); });
    case Command::kLoad:
      return reply(client.commands, [&] { return engine_.load(); });
    case Command::kCacheChanges:
      return reply(client.commands, [&] { return engine_.cache_changes(command.take<uint64_t>()); });
    case Command::kSubmit:
      return reply(client.commands, [&] {
        auto requests = command.take<std::vector<Request>>();
        return submit_for(client, [&] { return engine_.submit(std::move(requests)); });
      });
    case Command::kFill:
      return reply(client.commands, [&] {
        AcceptedOrder accepted;
        submit_for(client, [&] {
          accepted = engine_.fill(command.take<Bytes>());
          return std::vector{accepted.request};
        });
        return accepted;
      });
    case Command::kCancel: {
      const auto request = command.take<RequestId>();
      const std::scoped_lock lock(mutex_);
      if (client.requests.erase(request) == 0) return;
      owners_.erase(request);
      return engine_.cancel(request);
    }
    case Command::kGuide: {
      const auto request = command.take<RequestId>();
      return engine_.guide(request, command.take<TokenMasks>());
    }
    case Command::kPause:
      return set_paused(client, command.take<RequestId>(), true);
    case Command::kUnpause:
      return set_paused(client, command.take<RequestId>(), false);
    case Command::kReorder:
      return engine_.reorder(command.take<RequestId>());
  }
  throw Error("it sent an unknown command");
}

std::vector<RequestId> EngineServer::submit_for(Client& client,
                                                const std::function<std::vector<RequestId>()>& submit) {
  // The mutex is free while the engine checks and hashes the prompts, so other requests' tokens keep flowing.
  std::unique_lock lock(mutex_);
  const uint64_t submission = submissions_++;
  open_submissions_.insert(submission);
  lock.unlock();
  std::vector<RequestId> requests;
  std::exception_ptr refusal;
  try {
    requests = submit();
  } catch (...) {
    refusal = std::current_exception();
  }
  lock.lock();
  open_submissions_.erase(submission);
  for (const RequestId request : requests) {
    owners_.emplace(request, &client);
    client.requests.emplace(request, false);
    if (client.behind) engine_.pause(request);
  }
  deliver_early_results();
  if (refusal) std::rethrow_exception(refusal);
  return requests;
}

void EngineServer::set_paused(Client& client, RequestId request, bool paused) {
  const std::scoped_lock lock(mutex_);
  const auto found = client.requests.find(request);
  if (found == client.requests.end()) return;
  found->second = paused;
  if (!client.behind) paused ? engine_.pause(request) : engine_.unpause(request);
}

template <typename Result>
bool EngineServer::deliver(const Result& result) {
  const auto owner = owners_.find(result.request);
  if (owner == owners_.end()) return false;
  Client& client = *owner->second;
  (std::is_same_v<Result, Output> ? client.outputs : client.handoffs).queue(Status::kOk, result);
  if (ends_request(result)) {
    client.requests.erase(result.request);
    owners_.erase(owner);
  }
  return true;
}

template <typename Result>
void EngineServer::deliver_all(std::vector<Result> results) {
  for (Result& result : results) {
    if (!deliver(result) && !open_submissions_.empty())
      early_results_.push_back({std::move(result), submissions_});
  }
}

void EngineServer::deliver_early_results() {
  if (early_results_.empty()) return;
  const uint64_t oldest_open = open_submissions_.empty() ? submissions_ : *open_submissions_.begin();
  for (EarlyResult& early : std::exchange(early_results_, {})) {
    const bool delivered = std::visit([&](const auto& result) { return deliver(result); }, early.result);
    // What no submission can still claim belongs to a request that was cancelled.
    if (!delivered && oldest_open < early.submissions) early_results_.push_back(std::move(early));
  }
  wake_dispatcher();
}

void EngineServer::dispatch(const std::stop_token& stop) {
  for (bool engine_lives = true; !stop.stop_requested(); wait_for_work(engine_lives)) {
    std::vector<Output> outputs;
    std::vector<HandoffEvent> events;
    std::optional<std::string> failure;
    try {
      if (engine_lives) outputs = engine_.poll(Seconds(0));
      if (engine_lives) events = engine_.poll_handoffs(Seconds(0));
    } catch (const Error& error) {
      failure = error.what();
      engine_lives = false;
    }
    const std::scoped_lock lock(mutex_);
    deliver_all(std::move(outputs));
    deliver_all(std::move(events));
    if (failure) failure_ = failure;
    for (Client& client : clients_) {
      if (failure) report_failure(client);
      flush(client);
    }
  }
}

void EngineServer::wait_for_work(bool engine_lives) {
  std::vector<pollfd> watched{{.fd = wake_.number(), .events = POLLIN}};
  if (engine_lives) watched.push_back({.fd = engine_.ready_descriptor(), .events = POLLIN});
  {
    const std::scoped_lock lock(mutex_);
    for (const Client& client : clients_) {
      for (const Channel* channel : {&client.outputs, &client.handoffs}) {
        if (channel->unsent_bytes() > 0) watched.push_back({.fd = channel->descriptor(), .events = POLLOUT});
      }
    }
  }
  poll(watched.data(), watched.size(), -1);
  eventfd_t wakes = 0;
  if (watched.front().revents != 0) eventfd_read(wake_.number(), &wakes);
}

void EngineServer::wake_dispatcher() const { eventfd_write(wake_.number(), 1); }

void EngineServer::report_failure(Client& client) const {
  client.outputs.queue(Status::kError, *failure_);
  client.handoffs.queue(Status::kError, *failure_);
  wake_dispatcher();
}

void EngineServer::flush(Client& client) {
  client.outputs.flush();
  client.handoffs.flush();
  // The requests go on at half the limit, so that their next tokens come before the client runs dry.
  const size_t limit = client.behind ? max_unsent_bytes_ / 2 : max_unsent_bytes_;
  const bool behind = client.outputs.unsent_bytes() + client.handoffs.unsent_bytes() > limit;
  if (std::exchange(client.behind, behind) == behind) return;
  for (const auto& [request, paused] : client.requests) {
    behind || paused ? engine_.pause(request) : engine_.unpause(request);
  }
}

}  // namespace shunter::front_link
