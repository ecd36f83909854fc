#include "engine/executor/outbox.h"

namespace shunter {

Outbox::Outbox(ShutdownState& shutdown)
    : thread_([this, &shutdown] {
        try {
          while (const std::function<void()> job = next_job()) job();
        } catch (const std::exception&) {
          shutdown.fail(std::current_exception());
        }
      }) {}

Outbox::~Outbox() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_one();
}

void Outbox::post(std::function<void()> job) {
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  changed_.notify_one();
}

std::function<void()> Outbox::next_job() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
  if (stopping_) return {};
  std::function<void()> job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

}  // namespace shunter
