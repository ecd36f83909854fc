#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/descriptor.h"
#include "engine/kv_cache/copy_job.h"
#include "engine/kv_transfer/transfer_command.h"
#include "engine/scheduler/sequence.h"

namespace shunter {

struct QueueLimits {
  int waiting_requests = 0;
  int64_t waiting_tokens = INT64_MAX;
  int64_t outputs =
      INT64_MAX;  // The engine waits once this many are not yet polled, or their bytes in logits.
};

struct PauseChange {
  RequestId request;
  bool paused;
};

/// A call of `Engine::reset_prefix_cache`.
struct CacheReset {
  bool keeps_host_tier = false;
  std::optional<bool> answer;  // The queue's lock guards it.
};

/// What has come for the engine loop since its last turn.
struct EngineInputs {
  std::vector<Sequence> arrivals;
  std::vector<RequestId> cancellations;
  std::vector<RequestId> reorders;
  std::vector<FinishedTransfer> finished_transfers;
  std::vector<Guidance> guidance;
  std::vector<PauseChange> pause_changes;
  std::vector<CopyProgress> copy_progress;
  std::vector<std::shared_ptr<CacheReset>> resets;

  [[nodiscard]] bool empty() const {
    return arrivals.empty() && cancellations.empty() && reorders.empty() && finished_transfers.empty() &&
           guidance.empty() && pause_changes.empty() && copy_progress.empty() && resets.empty();
  }
};

/// All that the engine loop shares with other threads: incoming requests and outgoing results.
class RequestQueue {
 public:
  explicit RequestQueue(const QueueLimits& limits);

  // These implement Engine's methods.
  std::vector<RequestId> submit(std::vector<Sequence> sequences);
  void cancel(RequestId request);
  void reorder(RequestId request);
  void guide(Guidance guidance);
  void set_paused(PauseChange change);
  bool reset_prefix_cache(bool keeps_host_tier);
  [[nodiscard]] int ready_descriptor() const { return ready_.number(); }
  std::vector<Output> poll(Seconds timeout);
  std::vector<HandoffEvent> poll_handoffs(Seconds timeout);
  [[nodiscard]] EngineStats stats() const;
  bool wait_until_closed(Seconds timeout);
  void close();

  // The TransferTracker calls these.
  void announce(HandoffEvent event);
  void finish_transfer(const FinishedTransfer& finished);

  /// The CopyTracker calls it.
  void report_copies(const CopyProgress& progress);

  /// Ends the engine loop's wait in `receive`, or else its next one.
  void wake_loop();

  // The engine loop calls these.
  /// If this is false, no step may start. The `poll` that makes room wakes the loop.
  [[nodiscard]] bool has_room_for_outputs() const;
  /// Replaces `inputs` with those that have come, waiting up to `timeout` for some. Returns false if the loop
  /// must stop.
  bool receive(EngineInputs& inputs, Seconds timeout);
  /// Passes `outputs` to the callers of `poll`, and leaves it empty.
  void publish(std::vector<Output>& outputs, const EngineStats& stats);
  void answer(CacheReset& reset, bool succeeded);
  void fail(const std::string& cause);

 private:
  /// Waits until `happened` is true, the engine has stopped, or `timeout` has passed.
  void await(std::condition_variable& change, std::unique_lock<std::mutex>& lock, Seconds timeout,
             const std::function<bool()>& happened);
  void wake_all();
  /// Makes `ready_` readable exactly while a poll would not wait.
  void update_readiness();
  [[nodiscard]] bool outputs_are_full() const;
  void require_health() const;

  const QueueLimits limits_;
  const Descriptor ready_;  // An eventfd.
  // Sequences subtract from it when they stop waiting, on any thread, and may outlive the queue.
  const std::shared_ptr<std::atomic<int64_t>> waiting_tokens_ = std::make_shared<std::atomic<int64_t>>(0);
  mutable std::mutex mutex_;
  std::condition_variable inputs_came_;
  std::condition_variable outputs_came_;
  std::condition_variable events_came_;
  EngineInputs inputs_;
  std::vector<Output> outputs_;
  int64_t output_bytes_ = 0;
  std::vector<HandoffEvent> events_;
  EngineStats stats_;
  RequestId next_id_ = 0;
  std::optional<std::string> failure_;
  bool closed_ = false;
  bool is_ready_ = false;
  bool loop_is_woken_ = false;
};

}  // namespace shunter
