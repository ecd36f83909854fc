#include "engine/front_link/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cmath>

namespace shunter::front_link {
namespace {

/// About 2,000 outputs, so a front process is soon back in its event loop.
constexpr size_t kReadBytes = 128 << 10;
/// A buffer that has grown beyond this for one long message is freed once it is empty.
constexpr size_t kKeptBytes = 4 << 20;
constexpr Seconds kLongestPoll{1e6};

}  // namespace

void Channel::flush() {
  if (unsent_bytes() == 0) return;
  const ssize_t count = send(descriptor(), &outgoing_[sent_], unsent_bytes(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return;
  if (count < 0) shut_down();  // The stream has a gap, so neither end may go on.
  sent_ = count < 0 ? outgoing_.size() : sent_ + count;
  if (sent_ >= unsent_bytes()) {
    outgoing_.erase(outgoing_.begin(), outgoing_.begin() + static_cast<ptrdiff_t>(std::exchange(sent_, 0)));
    if (outgoing_.empty() && outgoing_.capacity() > kKeptBytes) outgoing_ = Bytes();
  }
}

bool Channel::flush_all(Seconds timeout) {
  const Deadline deadline(timeout);
  for (flush(); unsent_bytes() > 0; flush()) {
    if (deadline.passed()) return false;
    wait(POLLOUT, deadline.left());
  }
  return true;
}

bool Channel::read() {
  if (taken_ > 0) {
    std::memmove(incoming_.data(), incoming_.data() + taken_, received_ - taken_);
    received_ -= std::exchange(taken_, 0);
    if (received_ == 0 && incoming_.size() > kKeptBytes) incoming_ = Bytes();
  }
  incoming_.resize(std::max(incoming_.size(), received_ + kReadBytes));
  const ssize_t count = recv(descriptor(), &incoming_[received_], kReadBytes, MSG_DONTWAIT);
  received_ += std::max<ssize_t>(count, 0);
  return count > 0 || (count < 0 && errno == EAGAIN);
}

std::optional<Decoder> Channel::next() {
  const ByteView unread = ByteView(incoming_).first(received_).subspan(taken_);
  if (unread.size() < sizeof(Length)) return std::nullopt;
  const auto length = Decoder(unread).take<Length>();
  if (unread.size() - sizeof(Length) < length) return std::nullopt;
  taken_ += sizeof(Length) + length;
  return Decoder(unread.subspan(sizeof(Length), length));
}

void Channel::wait(short event, Seconds timeout) const {
  pollfd watched{.fd = descriptor(), .events = event};
  poll(&watched, 1, static_cast<int>(std::ceil(std::clamp(timeout, Seconds(0), kLongestPoll).count() * 1e3)));
}

void Channel::shut_down() const { shutdown(descriptor(), SHUT_RDWR); }

}  // namespace shunter::front_link
