#pragma once

#include "engine/crew.h"
#include "engine/reports.h"

namespace shunter {

/// Runs steps on all ranks of all nodes. Every rank gets an order for every step, so they stay in step
/// whether they prefill, decode or have no request, and all sleep while there is no step.
///
/// Only node 0 launches. On the others, this passes its orders to their ranks, and their reports back.
class Cluster final : public Executor {
 public:
  /// Returns once every rank is ready. `options` have been resolved.
  static std::unique_ptr<Cluster> start(const EngineOptions& options);

  Cluster(const EngineOptions& options, Links links, const ModelPlan& model);
  ~Cluster() override { nodes_.close(); }

  [[nodiscard]] const EngineInfo& info() const { return info_; }
  [[nodiscard]] const Capacity& capacity() const { return capacity_; }
  [[nodiscard]] std::shared_ptr<const Reports> reports() const { return reports_; }
  Ending& ending() { return ending_; }

  [[nodiscard]] int depth() const override { return depth_; }
  void launch(std::span<const StepPlan* const> plans) override;
  [[nodiscard]] bool oldest_is_done() const override { return reports_->oldest_is_complete(); }
  StepResult collect() override;
  void abandon(const std::exception_ptr& cause) override { ending_.fail(cause); }

 private:
  void hear(const Message& message);
  void give_to_own_ranks(int replica, StepOrder order);
  static void require_agreement(const StepReport& first, const StepReport& other);

  Layout layout_;
  int depth_;
  Seconds step_timeout_;
  EngineInfo info_;
  Capacity capacity_;
  Ending ending_;
  Nodes nodes_;
  Muster muster_;
  std::shared_ptr<Reports> reports_;
  Crew crew_;
};

}  // namespace shunter
