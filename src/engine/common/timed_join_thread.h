#pragma once

#include <future>
#include <thread>

#include "base/deadline.h"

namespace shunter {

/// How long an engine that is shutting down waits for its ranks.
inline constexpr Seconds kShutdownTimeout{30};

/// A thread whose destructor waits for it no longer than a timeout. Should a device or a file system hang,
/// the thread is left behind, so it must own all that it uses.
class TimedJoinThread {
 public:
  template <typename Work>
  TimedJoinThread(Seconds timeout, Work work) : timeout_(timeout) {
    std::packaged_task<void()> task(std::move(work));
    ended_ = task.get_future();
    thread_ = std::thread(std::move(task));
  }
  ~TimedJoinThread() {
    ended_.wait_for(timeout_) == std::future_status::ready ? thread_.join() : thread_.detach();
  }
  TimedJoinThread(const TimedJoinThread&) = delete;
  TimedJoinThread& operator=(const TimedJoinThread&) = delete;

 private:
  Seconds timeout_;
  std::future<void> ended_;
  std::thread thread_;
};

}  // namespace shunter
