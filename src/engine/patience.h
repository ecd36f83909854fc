#pragma once

#include <future>
#include <thread>

#include "base/deadline.h"

namespace shunter {

/// How long an engine that is ending waits for its ranks.
inline constexpr Seconds kShutdownPatience{30};

/// A thread whose destructor waits for it only so long. Should a device or a file system hang, the thread is
/// left behind, so it must own all that it uses.
class PatientThread {
 public:
  template <typename Work>
  PatientThread(Seconds patience, Work work) : patience_(patience) {
    std::packaged_task<void()> task(std::move(work));
    ended_ = task.get_future();
    thread_ = std::thread(std::move(task));
  }
  ~PatientThread() {
    ended_.wait_for(patience_) == std::future_status::ready ? thread_.join() : thread_.detach();
  }
  PatientThread(const PatientThread&) = delete;
  PatientThread& operator=(const PatientThread&) = delete;

 private:
  Seconds patience_;
  std::future<void> ended_;
  std::thread thread_;
};

}  // namespace shunter
