#pragma once

#include <memory>

#include "engine/mailbox.h"
#include "engine/patience.h"
#include "engine/replicas.h"

namespace shunter {

/// The engine's thread. It owns the schedulers and the executor, and frees them itself.
class Worker {
 public:
  /// The destructor waits for the thread no longer than `patience`.
  Worker(std::shared_ptr<Mailbox> mailbox, std::unique_ptr<Replicas> replicas,
         std::unique_ptr<Executor> executor, Seconds patience);
  ~Worker() { mailbox_->close(); }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

 private:
  std::shared_ptr<Mailbox> mailbox_;
  PatientThread thread_;
};

}  // namespace shunter
