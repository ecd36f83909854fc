#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "engine/common/shutdown_state.h"

namespace shunter {

/// A thread that encodes and sends the engine loop's messages to one node, in order. The steps in flight
/// bound what waits here. A job that throws shuts the engine down, and the destructor drops those not yet
/// begun.
class Outbox {
 public:
  explicit Outbox(ShutdownState& shutdown);
  ~Outbox();
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;

  void post(std::function<void()> job);

 private:
  /// Returns an empty function if the thread must stop.
  std::function<void()> next_job();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace shunter
