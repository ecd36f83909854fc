#pragma once

#include <string>
#include <vector>

#include "base/check.h"

// Lines for the operator. They go to stderr, unless a program has asked for them with `queue_log`.
namespace shunter {

enum class LogLevel : uint8_t { kInfo, kWarning };

struct LogLine {
  LogLevel level;
  std::string message;
};

void write_log(LogLine line);

template <typename... Parts>
void log_warning(const Parts&... parts) {
  write_log({LogLevel::kWarning, text(parts...)});
}

/// From here on, lines wait for `take_log`. It is a queue and not a callback, so that a thread of the engine
/// never waits for Python's GIL or for a slow reader.
void queue_log();
/// Returns once a line is queued.
void wait_for_log();
/// Empties the queue. If it had overflowed, the last line says how many were lost.
std::vector<LogLine> take_log();

}  // namespace shunter
