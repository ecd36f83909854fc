#pragma once

#include <future>
#include <memory>
#include <thread>

#include "engine/mailbox.h"
#include "engine/scheduler.h"

namespace shunter {

/// The engine's thread. It owns the scheduler and the executor, and frees them itself: should the device
/// hang, the thread can be left behind without leaving it anything that dangles.
class Worker {
 public:
  /// The destructor waits for the thread no longer than `patience`.
  Worker(std::shared_ptr<Mailbox> mailbox, std::unique_ptr<Scheduler> scheduler,
         std::unique_ptr<Executor> executor, Seconds patience);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  [[nodiscard]] Mailbox& mailbox() const { return *mailbox_; }

 private:
  std::shared_ptr<Mailbox> mailbox_;
  Seconds patience_;
  std::future<void> ended_;
  std::thread thread_;
};

}  // namespace shunter
