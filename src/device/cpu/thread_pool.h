#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shunter::cpu {

/// Shares numbered tasks between the calling thread and its helpers. A job waits for its tasks and not for
/// the helpers, so one that gets no core delays nothing. Idle helpers fall asleep within a millisecond.
class ThreadPool {
 public:
  /// `thread` is below `size()`, and no two tasks that run at once have the same.
  using Task = std::function<void(int64_t index, int thread)>;

  /// `threads` counts the caller.
  explicit ThreadPool(int threads);
  ~ThreadPool() { stop(); }
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  [[nodiscard]] int size() const { return static_cast<int>(helpers_.size()) + 1; }

  /// Runs `task` for each index below `count`, starting them in order. If any throw, one's exception is
  /// thrown here once none is running. One job at a time: a task must not call this.
  void run(int64_t count, const Task& task);

 private:
  static constexpr size_t kCacheLine = 64;

  void take_tasks(int thread);
  /// Waits for a job, and returns false once the pool is stopping.
  bool await_tasks();
  void stop();

  // A thread reads these two only while it holds a task, and the job cannot change until that is finished.
  const Task* task_ = nullptr;
  int64_t count_ = 0;
  alignas(kCacheLine) std::atomic<int64_t> unclaimed_ = 0;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_ = 0;
  alignas(kCacheLine) std::atomic<int> sleepers_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> helpers_;
};

}  // namespace shunter::cpu
