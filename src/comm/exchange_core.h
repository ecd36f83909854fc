#pragma once

#include "comm/blame.h"
#include "comm/node_memory.h"
#include "comm/proxy.h"

namespace shunter::comm {

/// One rank's buffers and proxy, and their health. `Exchange` queues stages on it.
class ExchangeCore {
 public:
  /// All ranks call it together.
  ExchangeCore(std::shared_ptr<GroupState> group, const ExchangeOptions& options);
  ~ExchangeCore();
  ExchangeCore(const ExchangeCore&) = delete;
  ExchangeCore& operator=(const ExchangeCore&) = delete;

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] Backend& backend() const { return *group_->backend; }
  [[nodiscard]] const std::vector<int32_t>& masked() const { return masked_; }

  /// Throws RankFailure if this rank has given up. Any thread may call it.
  void check_ranks();
  /// Throws InvalidInput for a fault that has not been thrown before.
  void check_input();
  /// With the device idle.
  void mask(std::span<const int> ranks);
  std::vector<TimelineEvent> timeline(StreamHandle stream);

 private:
  void begin_epoch();
  void alarm_abandoned_mates(std::span<const int> masking);
  Reports collect_reports();
  RankFailure investigate();

  std::shared_ptr<GroupState> group_;
  Plan plan_;
  NodeMemory heap_;
  NodeMemory wire_;
  std::shared_ptr<void> board_;
  std::shared_ptr<void> stamps_;
  HostTimeline timeline_;
  std::unique_ptr<Proxy> proxy_;  ///< Null if there is one node.

  Seconds startup_timeout_;
  uint32_t faults_thrown_ = 0;

  std::mutex failure_mutex_;  ///< For what follows.
  int32_t epoch_ = 0;
  std::vector<int32_t> masked_;
  std::optional<RankFailure> failure_;
};

}  // namespace shunter::comm
