#include "engine/nodes/link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cmath>
#include <thread>

namespace shunter {
namespace {

constexpr Seconds kWritePollInterval{0.05};

}  // namespace

Link::Link(Descriptor socket) : socket_(std::move(socket)) {
  const int on = 1;
  setsockopt(socket_.number(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

void Link::send(MessageType type, ByteView body, Seconds timeout) {
  const Deadline deadline(timeout);
  std::unique_lock lock(sending_, std::defer_lock);
  while (!lock.try_lock()) {
    require(!deadline.passed(), "took no message within ", timeout.count(), " s");
    std::this_thread::yield();
  }
  write(type, body, deadline);
}

void Link::try_send(MessageType type) {
  const std::unique_lock lock(sending_, std::try_to_lock);
  if (lock && is_ready(POLLOUT, Seconds(0))) write(type, {}, Deadline(Seconds(1)));
}

void Link::write(MessageType type, ByteView body, const Deadline& deadline) {
  require(body.size() <= UINT32_MAX, "cannot be sent ", body.size(), " bytes at once");
  Bytes frame = pack(Header{type, static_cast<uint32_t>(body.size())});
  frame.insert(frame.end(), body.begin(), body.end());
  for (ByteView rest = frame; !rest.empty();) {
    const ssize_t sent = ::send(socket_.number(), rest.data(), rest.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    require(sent >= 0 || errno == EAGAIN, "closed its connection");
    if (sent > 0) {
      rest = rest.subspan(sent);
    } else if (!is_ready(POLLOUT, kWritePollInterval)) {
      require(!deadline.passed(), "took no message within ", deadline.budget().count(), " s");
    }
  }
}

std::optional<Message> Link::receive(Seconds timeout, size_t max_bytes) {
  if (!body_) {
    if (!read(std::as_writable_bytes(std::span(&header_, 1)), timeout)) return std::nullopt;
    require(header_.type >= MessageType::kHello && header_.type <= MessageType::kCopyReport &&
                header_.bytes <= max_bytes,
            "does not speak Shunter's protocol");
    body_.emplace(header_.bytes);
  }
  if (!read(*body_, timeout)) return std::nullopt;
  return Message{header_.type, *std::exchange(body_, std::nullopt)};
}

bool Link::read(std::span<std::byte> to, Seconds timeout) {
  while (received_ < to.size()) {
    if (!is_ready(POLLIN, timeout)) return false;
    const ssize_t count = recv(socket_.number(), to.data() + received_, to.size() - received_, MSG_DONTWAIT);
    require(count > 0 || (count < 0 && errno == EAGAIN), "closed its connection");
    received_ += std::max<ssize_t>(count, 0);
  }
  received_ = 0;
  return true;
}

bool Link::is_ready(short event, Seconds timeout) const {
  pollfd watched{.fd = socket_.number(), .events = event};
  return poll(&watched, 1, static_cast<int>(std::ceil(timeout.count() * 1e3))) > 0;
}

void Link::shutdown_write() { shutdown(socket_.number(), SHUT_WR); }

void send_best_effort(Link& link, MessageType type, ByteView body) try {
  link.send(type, body, kHandshakeTimeout);
} catch (const Error&) {  // The caller reads next, or closes the link.
}

}  // namespace shunter
