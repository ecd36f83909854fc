#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>

#include "shunter/transfer_types.h"

// The caller's flag watchers and message handler. They have locks of their own, because they run without the
// engine's.
namespace shunter::transfer {

void report_callback_failure() noexcept;

/// An exception must not end the polling thread, on which every other operation depends.
template <typename Function, typename... Arguments>
void call_back(const Function& function, const Arguments&... arguments) noexcept {
  try {
    if (function) function(arguments...);
  } catch (...) {
    report_callback_failure();
  }
}

class Watchers {
 public:
  void add(const Flag& flag, std::function<void(uint32_t, uint32_t)> changed);
  void remove(const Flag& flag);
  /// Returns whether any flag had changed.
  bool poll();

 private:
  struct Watcher {
    Flag flag;
    uint32_t seen = 0;
    std::function<void(uint32_t, uint32_t)> changed;
    bool removed = false;
  };

  std::recursive_mutex mutex_;  ///< This is held during callbacks, which may add and remove watchers.
  std::list<Watcher> watchers_;
  bool polling_ = false;
};

class Inbox {
 public:
  static constexpr size_t kCapacity = 1024;
  using Handler = std::function<void(const Message&)>;

  /// Returns false if the inbox is full.
  bool put(Peer from, ByteView bytes);
  std::optional<Message> take(Seconds timeout);
  void set_handler(Handler handler);
  /// Gives the waiting messages to the handler. Returns whether it did.
  bool deliver();

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Message> messages_;
  std::shared_ptr<const Handler> handler_;
  std::atomic<bool> changed_ = false;
};

}  // namespace shunter::transfer
