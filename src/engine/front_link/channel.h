#pragma once

#include <optional>

#include "base/deadline.h"
#include "base/descriptor.h"
#include "engine/front_link/wire.h"

namespace shunter::front_link {

/// One end of a stream socket that carries length-prefixed messages. It is not thread-safe.
class Channel {
 public:
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}

  /// Adds a message to those that `flush` sends.
  void queue(const auto&... values) {
    const size_t start = outgoing_.size();
    Encoder{outgoing_}(Length{0}, values...);
    const Length length = outgoing_.size() - start - sizeof(Length);
    std::memcpy(&outgoing_[start], &length, sizeof(Length));
  }
  /// Sends what the socket takes without waiting. If the peer has gone, it drops the messages.
  void flush();
  /// Returns false if some are still unsent after `timeout`.
  bool flush_all(Seconds timeout);
  [[nodiscard]] size_t unsent_bytes() const { return outgoing_.size() - sent_; }

  /// Reads once, a bounded amount, without waiting. Returns false if the peer has gone.
  bool read();
  /// Returns the next whole message that has been read. It is valid until the next `read`.
  std::optional<Decoder> next();

  /// Waits for one of poll(2)'s events. Like `shut_down`, it may be called from any thread.
  void wait(short event, Seconds timeout) const;
  /// Both ends then read end-of-file.
  void shut_down() const;
  [[nodiscard]] int descriptor() const { return socket_.number(); }

 private:
  using Length = uint64_t;

  Descriptor socket_;
  Bytes outgoing_;
  size_t sent_ = 0;
  Bytes incoming_;  // The bytes from `taken_` to `received_` have been read, and not yet handed out.
  size_t taken_ = 0;
  size_t received_ = 0;
};

}  // namespace shunter::front_link
