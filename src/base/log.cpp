#include "base/log.h"

#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <utility>

namespace shunter {
namespace {

constexpr size_t kMostQueuedLines = 1000;

struct LogQueue {
  std::mutex mutex;
  std::condition_variable filled;
  bool enabled = false;
  std::vector<LogLine> lines;
  int64_t dropped = 0;
};

/// It is never destroyed, because a thread may still be waiting on it when the process exits.
LogQueue& log_queue() {
  static auto* const queue = new LogQueue;
  return *queue;
}

}  // namespace

void write_log(LogLine line) {
  LogQueue& queue = log_queue();
  std::unique_lock lock(queue.mutex);
  if (!queue.enabled) {
    lock.unlock();
    // One call keeps the lines of several threads whole.
    std::fputs(text("shunter: ", line.message, '\n').c_str(), stderr);
  } else if (queue.lines.size() < kMostQueuedLines) {
    queue.lines.push_back(std::move(line));
    queue.filled.notify_one();
  } else {
    ++queue.dropped;
  }
}

void queue_log() {
  LogQueue& queue = log_queue();
  const std::scoped_lock lock(queue.mutex);
  queue.enabled = true;
}

void wait_for_log() {
  LogQueue& queue = log_queue();
  std::unique_lock lock(queue.mutex);
  queue.filled.wait(lock, [&] { return !queue.lines.empty(); });
}

std::vector<LogLine> take_log() {
  LogQueue& queue = log_queue();
  const std::scoped_lock lock(queue.mutex);
  if (const int64_t dropped = std::exchange(queue.dropped, 0))
    queue.lines.push_back({LogLevel::kWarning, text("dropped ", dropped, " lines that came too fast")});
  return std::exchange(queue.lines, {});
}

}  // namespace shunter
