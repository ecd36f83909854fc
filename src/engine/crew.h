#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <thread>

#include "engine/nodes/muster.h"
#include "engine/step_runner.h"

namespace shunter {

/// The ranks of this process. Each is a thread that loads its part of the model and then carries out orders,
/// sleeping while it has none. A failure in one ends the engine.
class Crew {
 public:
  /// Called on a rank's thread, once for each order and in their order.
  using Listener = std::function<void(StepReport report)>;

  Crew(const Nodes& nodes, Muster& muster, Ending& ending, Listener listener,
       HandoffListener handoff_listener);
  /// End the engine first, so that no rank goes on waiting at start-up.
  ~Crew();
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  /// Returns once all ranks of this process are ready. `plan` is the first one's, whose figures it returns.
  std::pair<EngineInfo, Capacity> load(const EngineOptions& options, std::unique_ptr<ModelPlan> plan);
  /// Any thread may call it.
  void give(int rank, std::shared_ptr<const StepOrder> order);
  /// Any thread may call it. The rank's courier gets it at once, even in the middle of a step.
  void give(int rank, const HandoffCommand& command);

 private:
  struct Member {
    int rank = 0;
    std::atomic<double> loaded = 0;  // From 0 to 1.
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::shared_ptr<const StepOrder>> orders;
    bool dismissed = false;
    std::mutex courier_mutex;
    Courier* courier = nullptr;  // While the rank has one.
    std::jthread thread;
  };

  /// Without a `plan`, it makes one from `files`.
  void work(Member& member, const EngineOptions& options, std::unique_ptr<ModelPlan> plan,
            std::shared_ptr<const ModelFiles> files);
  void carry_out_orders(Member& member, StepRunner& runner);

  int first_rank_;
  Muster& muster_;
  Ending& ending_;
  Listener listener_;
  HandoffListener handoff_listener_;
  std::mutex mutex_;
  std::condition_variable one_is_ready_;
  int ready_ = 0;
  std::pair<EngineInfo, Capacity> figures_;
  std::vector<Member> members_;
};

/// `options` have been resolved. Throws InvalidInput if the model is broken or cannot take their layout.
std::unique_ptr<ModelPlan> plan_model(const EngineOptions& options, int rank,
                                      std::shared_ptr<const ModelFiles> files = nullptr);

}  // namespace shunter
