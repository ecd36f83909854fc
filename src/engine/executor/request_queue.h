#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "engine/kv_transfer/transfer_command.h"
#include "engine/scheduler/sequence.h"

namespace shunter {

/// What has come for the engine loop since its last turn.
struct EngineInputs {
  std::vector<Sequence> arrivals;
  std::vector<RequestId> cancellations;
  std::vector<RequestId> reorders;
  std::vector<FinishedTransfer> finished_transfers;
  std::vector<Guidance> guidance;

  [[nodiscard]] bool empty() const {
    return arrivals.empty() && cancellations.empty() && reorders.empty() && finished_transfers.empty() &&
           guidance.empty();
  }
};

/// All that the engine loop shares with other threads: incoming requests and outgoing results.
class RequestQueue {
 public:
  RequestQueue(EngineStats stats, int max_waiting) : max_waiting_(max_waiting), stats_(std::move(stats)) {}

  // These implement Engine's methods.
  std::vector<RequestId> submit(std::vector<Sequence> sequences);
  void cancel(RequestId request);
  void reorder(RequestId request);
  void guide(Guidance guidance);
  std::vector<Output> poll(Seconds timeout);
  std::vector<HandoffEvent> poll_handoffs(Seconds timeout);
  [[nodiscard]] EngineStats stats() const;
  bool wait_until_closed(Seconds timeout);
  void close();

  // The TransferTracker calls these.
  void announce(HandoffEvent event);
  void finish_transfer(const FinishedTransfer& finished);

  // The engine loop calls these.
  /// Replaces `inputs` with those that have come, waiting up to `timeout` for some. Returns false if the loop
  /// must stop.
  bool receive(EngineInputs& inputs, Seconds timeout);
  /// Passes `outputs` to the callers of `poll`, and leaves it empty.
  void publish(std::vector<Output>& outputs, const EngineStats& stats);
  void fail(const std::string& cause);

 private:
  /// Waits until `happened` is true, the engine has stopped, or `timeout` has passed.
  void await(std::condition_variable& change, std::unique_lock<std::mutex>& lock, Seconds timeout,
             const std::function<bool()>& happened);
  void wake_all();
  void require_health() const;

  const int max_waiting_;
  mutable std::mutex mutex_;
  std::condition_variable inputs_came_;
  std::condition_variable outputs_came_;
  std::condition_variable events_came_;
  EngineInputs inputs_;
  std::vector<Output> outputs_;
  std::vector<HandoffEvent> events_;
  EngineStats stats_;
  RequestId next_id_ = 0;
  std::optional<std::string> failure_;
  bool closed_ = false;
};

}  // namespace shunter
