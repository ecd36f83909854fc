#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "engine/sequence.h"

namespace shunter {

struct Commands {
  std::vector<std::unique_ptr<Sequence>> arrivals;
  std::vector<RequestId> cancellations;
};

/// All that the engine's thread shares with its callers.
class Mailbox {
 public:
  /// A thread that is not heard from for `step_timeout` counts as stuck in the device's driver.
  Mailbox(const EngineStats& stats, int max_waiting, Seconds step_timeout)
      : max_waiting_(max_waiting), step_timeout_(step_timeout), stats_(stats) {}

  // For callers, as in Engine.
  std::vector<RequestId> submit(std::vector<std::unique_ptr<Sequence>> sequences);
  void cancel(RequestId request);
  std::vector<Output> poll(Seconds timeout);
  [[nodiscard]] EngineStats stats() const;
  void close();

  // For the engine's thread.
  /// Replaces `commands` with those that have come, sleeping until there are some if `idle`. False means
  /// stop.
  bool receive(Commands& commands, bool idle);
  /// Empties `outputs`.
  void publish(std::vector<Output>& outputs, const EngineStats& stats);
  void fail(const std::string& cause);

 private:
  void check_on_thread(std::unique_lock<std::mutex>& lock);
  void require_health() const;

  const int max_waiting_;
  const Seconds step_timeout_;
  mutable std::mutex mutex_;
  std::condition_variable commands_came_;
  std::condition_variable outputs_came_;
  Commands commands_;
  std::vector<Output> outputs_;
  EngineStats stats_;
  RequestId next_id_ = 0;
  std::optional<Deadline> next_word_;  // Unset while the thread sleeps.
  std::optional<std::string> failure_;
  bool closed_ = false;
};

}  // namespace shunter
