#include "transfer/common/callbacks.h"

#include <cstdio>
#include <utility>

#include "base/check.h"
#include "transfer/common/clock.h"

namespace shunter::transfer {

void report_callback_failure() noexcept {
  try {
    throw;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shunter: a transfer callback threw: %s\n", error.what());
  } catch (...) {
    std::fputs("shunter: a transfer callback threw\n", stderr);
  }
}

void Watchers::add(const Flag& flag, std::function<void(uint32_t, uint32_t)> changed) {
  const std::lock_guard lock(mutex_);
  for (const Watcher& watcher : watchers_) {
    require<InvalidInput>(watcher.removed || watcher.flag.host != flag.host,
                          "the flag has a watcher already");
  }
  watchers_.push_back({.flag = flag, .seen = flag.load(), .changed = std::move(changed)});
}

void Watchers::remove(const Flag& flag) {
  const std::lock_guard lock(mutex_);
  for (Watcher& watcher : watchers_) watcher.removed |= watcher.flag.host == flag.host;
  if (!polling_) watchers_.remove_if([](const Watcher& watcher) { return watcher.removed; });
}

bool Watchers::poll() {
  const std::lock_guard lock(mutex_);
  bool any = false;
  polling_ = true;
  for (Watcher& watcher : watchers_) {
    const uint32_t now = watcher.flag.load();
    if (watcher.removed || now == watcher.seen) continue;
    call_back(watcher.changed, std::exchange(watcher.seen, now), now);
    any = true;
  }
  polling_ = false;
  if (any) watchers_.remove_if([](const Watcher& watcher) { return watcher.removed; });
  return any;
}

bool Inbox::put(Peer from, ByteView bytes) {
  const std::lock_guard lock(mutex_);
  if (messages_.size() == kCapacity) return false;
  messages_.push_back({from, Bytes(bytes.begin(), bytes.end())});
  changed_ = true;
  arrived_.notify_one();
  return true;
}

std::optional<Message> Inbox::take(Seconds timeout) {
  std::unique_lock lock(mutex_);
  if (!arrived_.wait_for(lock, ticks(timeout), [&] { return !handler_ && !messages_.empty(); })) return {};
  Message message = std::move(messages_.front());
  messages_.pop_front();
  return message;
}

void Inbox::set_handler(Handler handler) {
  auto replacement = handler ? std::make_shared<const Handler>(std::move(handler)) : nullptr;
  const std::lock_guard lock(mutex_);
  handler_.swap(replacement);
  changed_ = true;
  arrived_.notify_all();
}

bool Inbox::deliver() {
  if (!changed_) return false;
  changed_ = false;
  for (bool any = false;; any = true) {
    std::unique_lock lock(mutex_);
    if (!handler_ || messages_.empty()) return any;
    const std::shared_ptr<const Handler> handler = handler_;
    const Message message = std::move(messages_.front());
    messages_.pop_front();
    lock.unlock();
    call_back(*handler, message);
  }
}

}  // namespace shunter::transfer
