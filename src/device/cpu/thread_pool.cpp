#include "device/cpu/thread_pool.h"

#include <chrono>
#include <system_error>
#include <utility>

#include "base/check.h"
#include "base/deadline.h"

namespace shunter::cpu {
namespace {

using std::chrono::microseconds;

// A yield on a busy core gives away a whole time slice, so a wait first spins for as long as a task of a
// decode step takes. A helper then stays awake across the gap between two steps.
constexpr microseconds kSpin{30};
constexpr microseconds kStayAwake{500};

/// Returns whether `ready` came true before it was time to sleep.
template <typename Condition>
bool poll(const Condition& ready) {
  const Deadline spin(kSpin);
  const Deadline awake(kStayAwake);
  while (!ready()) {
    if (!spin.passed()) continue;
    if (awake.passed()) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] {
        while (await_tasks()) take_tasks(thread);
      });
    }
  } catch (const std::system_error& error) {
    stop();
    throw Error(text("could start only ", size(), " of ", threads, " CPU threads: ", error.what()));
  }
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(int64_t count, const Task& task) {
  if (count <= 1 || helpers_.empty()) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  task_ = &task;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  if (sleepers_ > 0) {
    // A helper that has counted itself holds the mutex until it really waits.
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  take_tasks(0);
  // What is left is arithmetic that another thread has begun, so this wait ends.
  while (!poll([this] { return unfinished_ == 0; })) std::this_thread::sleep_for(kSpin);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks(int thread) {
  for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    try {
      (*task_)(count_ - left, thread);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
    --unfinished_;
  }
}

bool ThreadPool::await_tasks() {
  if (poll([this] { return unclaimed_ > 0; })) return true;
  std::unique_lock lock(mutex_);
  ++sleepers_;
  // Any wake-up returns to polling: even if this job is already taken, the next is about to come.
  if (!stopping_ && unclaimed_ == 0) wake_.wait(lock);  // NOLINT(bugprone-spuriously-wake-up-functions)
  --sleepers_;
  return !stopping_;
}

}  // namespace shunter::cpu
