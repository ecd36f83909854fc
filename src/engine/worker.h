#pragma once

#include <future>
#include <memory>
#include <thread>

#include "engine/mailbox.h"
#include "engine/replicas.h"

namespace shunter {

/// The engine's thread. It owns the schedulers and the executor, and frees them itself: should the device
/// hang, the thread can be left behind without leaving it anything that dangles.
class Worker {
 public:
  /// The destructor waits for the thread no longer than `patience`.
  Worker(std::shared_ptr<Mailbox> mailbox, std::unique_ptr<Replicas> replicas,
         std::unique_ptr<Executor> executor, Seconds patience);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

 private:
  std::shared_ptr<Mailbox> mailbox_;
  Seconds patience_;
  std::future<void> ended_;
  std::thread thread_;
};

}  // namespace shunter
