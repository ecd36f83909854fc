#pragma once

#include "engine/executor/copy_tracker.h"
#include "engine/executor/executor.h"
#include "engine/executor/outbox.h"
#include "engine/executor/output_aggregator.h"
#include "engine/executor/transfer_tracker.h"
#include "engine/worker/worker_pool.h"

namespace shunter {

/// Runs steps on all ranks of all nodes. Every rank gets a SchedulerOutput for every step, so they stay in
/// lockstep whether they prefill, decode or have no request, and all sleep while there is no step.
///
/// Only node 0 launches steps. On the other nodes this class passes messages between node 0 and the workers.
class DistributedExecutor final : public Executor {
 public:
  /// Returns once every rank is ready.
  static std::unique_ptr<DistributedExecutor> start(const EngineSettings& settings,
                                                    std::shared_ptr<RequestQueue> queue,
                                                    const Progress& on_progress);

  DistributedExecutor(const EngineSettings& settings, Links links, const ModelPlan& model,
                      std::shared_ptr<RequestQueue> queue);
  ~DistributedExecutor() override {
    outboxes_.clear();
    nodes_.close();
  }

  [[nodiscard]] const EngineInfo& info() const { return ranks_.info; }
  [[nodiscard]] const Capacity& capacity() const { return ranks_.capacity; }
  [[nodiscard]] const HostTierShape& host_tier() const { return ranks_.host_tier; }
  [[nodiscard]] std::shared_ptr<const OutputAggregator> aggregator() const { return aggregator_; }
  ShutdownState& shutdown() { return shutdown_; }

  [[nodiscard]] int depth() const override { return depth_; }
  void launch(std::span<const StepPlan* const> plans) override;
  void send_masks(std::vector<LateMasks> masks) override;
  [[nodiscard]] bool oldest_is_done() const override { return aggregator_->oldest_is_complete(); }
  StepResult collect() override;
  void run_transfer_command(const TransferCommand& transfer_command) override;
  void run_copies(const CopyCommand& command) override;
  void abort(const std::exception_ptr& cause) override { shutdown_.fail(cause); }

 private:
  void on_message(const Message& message);
  /// The ranks of `dp_rank` that run in this process.
  [[nodiscard]] std::vector<int> own_ranks(int dp_rank) const;
  /// The nodes other than node 0 that run ranks of `dp_rank`.
  [[nodiscard]] std::vector<int> other_nodes(int dp_rank) const;
  void send_to_own_ranks(int dp_rank, const std::shared_ptr<const SchedulerOutput>& scheduled);
  void send_to_own_ranks(const LateMasks& late);
  void send_to_own_ranks(const ConnectorCommand& command);
  void send_to_own_ranks(const CopyCommand& command);
  void add_output(RunnerOutput output);

  Layout layout_;
  int depth_;
  Seconds step_timeout_;
  WorkerPool::RankInfo ranks_;
  ShutdownState shutdown_;
  Nodes nodes_;
  Bootstrap bootstrap_;
  std::shared_ptr<OutputAggregator> aggregator_;
  std::shared_ptr<RequestQueue> queue_;
  TransferTracker tracker_;
  CopyTracker copy_tracker_;
  WorkerPool workers_;
  std::deque<Outbox> outboxes_;  // Node 0 has one for each node. Its own only copies late masks.
};

}  // namespace shunter
