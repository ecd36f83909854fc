#include "engine/front_link/engine_client.h"

#include <poll.h>
#include <sys/epoll.h>

#include "engine/scheduler/request_check.h"

namespace shunter::front_link {
namespace {

constexpr const char* kLinkClosed = "the link to the engine is closed";

}  // namespace

template <typename Result>
Result EngineClient::call(Command command, const auto&... arguments) {
  const std::scoped_lock lock(commanding_);
  commands_.queue(command, arguments...);
  flush_commands();
  const Deadline deadline(kCommandTimeout);
  std::optional<Decoder> reply;
  while (!(reply = commands_.next())) {
    if (deadline.passed()) give_up("answer a command");
    commands_.wait(POLLIN, deadline.left());
    require(commands_.read(), kLinkClosed);
  }
  const auto status = reply->take<Status>();
  if (status == Status::kOk) return reply->take<Result>();
  const auto cause = reply->take<std::string>();
  if (status == Status::kInvalidInput) throw InvalidInput(cause);
  if (status == Status::kOverloaded) throw Overloaded(cause);
  throw Error(cause);
}

template <typename Item>
std::vector<Item> EngineClient::receive(Results& results, Seconds timeout) {
  const Deadline deadline(timeout);
  std::vector<Item> items;
  while (true) {
    {
      const std::scoped_lock lock(results.mutex);
      if (!results.failure && !results.channel.read()) results.failure = kLinkClosed;
      while (std::optional<Decoder> message = results.channel.next()) {
        if (message->take<Status>() == Status::kOk) {
          (*message)(items.emplace_back());
        } else {
          results.failure = message->take<std::string>();
          results.channel.shut_down();  // This keeps the descriptor readable.
        }
      }
      if (!items.empty()) return items;
      if (results.failure) throw Error(*results.failure);
    }
    if (!(deadline.left() > Seconds(0))) return items;  // The negation makes a NaN end the wait too.
    results.channel.wait(POLLIN, deadline.left());
  }
}

EngineClient::EngineClient(Sockets sockets)
    : commands_(std::move(sockets.commands)),
      outputs_(std::move(sockets.outputs)),
      handoffs_(std::move(sockets.handoffs)),
      ready_(epoll_create1(EPOLL_CLOEXEC)) {
  for (const Results* results : {&outputs_, &handoffs_}) {
    epoll_event event{.events = EPOLLIN};
    require_system(
        ready_ && epoll_ctl(ready_.number(), EPOLL_CTL_ADD, results->channel.descriptor(), &event) == 0,
        "cannot watch the link to the engine");
  }
  info_ = call<EngineInfo>(Command::kInfo);
}

std::vector<RequestId> EngineClient::submit(const std::vector<Request>& requests) {
  return call<std::vector<RequestId>>(Command::kSubmit, requests);
}

void EngineClient::guide(RequestId request, const TokenMasks& masks) {
  // The engine's own check is made here, so that a mask needs no reply.
  check_masks(masks, info_.vocab_size, info_.num_speculative_tokens + 1);
  send(Command::kGuide, request, masks);
}

std::vector<Output> EngineClient::poll(Seconds timeout) { return receive<Output>(outputs_, timeout); }

std::vector<HandoffEvent> EngineClient::poll_handoffs(Seconds timeout) {
  return receive<HandoffEvent>(handoffs_, timeout);
}

AcceptedOrder EngineClient::fill(ByteView order) { return call<AcceptedOrder>(Command::kFill, order); }

EngineStats EngineClient::stats() { return call<EngineStats>(Command::kStats); }

EngineLoad EngineClient::load() { return call<EngineLoad>(Command::kLoad); }

CacheChanges EngineClient::cache_changes(uint64_t since) {
  return call<CacheChanges>(Command::kCacheChanges, since);
}

void EngineClient::close() {
  commands_.shut_down();
  outputs_.channel.shut_down();
  handoffs_.channel.shut_down();
}

bool EngineClient::wait_until_closed(Seconds timeout) {
  commands_.wait(POLLRDHUP, timeout);
  pollfd watched{.fd = commands_.descriptor(), .events = POLLRDHUP};
  return ::poll(&watched, 1, 0) > 0;
}

void EngineClient::flush_commands() {
  if (!commands_.flush_all(kCommandTimeout)) give_up("take a command");
}

void EngineClient::give_up(const char* awaited) {
  close();  // A late reply would be taken for the next command's.
  throw Error(text("the engine did not ", awaited, " within ", kCommandTimeout.count(), " s"));
}

}  // namespace shunter::front_link
